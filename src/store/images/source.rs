//! Turns a disk's `source` into an image that has passed every check.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::failures::{cannot, refusal};
use super::header::Evidence;
use super::image::Image;
use super::job::{Job, Meter};
use super::sink::Sink;
use super::{download, header, qemu_img};
use crate::api::Failure;
use crate::spec::{DiskFormat, Location, Source};
use crate::sys::account::as_qemu;
use crate::sys::locks::{QEMU_WRITES, is_locked};

const PIECE: usize = 256 << 10;

/// Opens a local source, if all that can be checked at once is acceptable.
pub fn inspect(path: &Path, has_checksum: bool) -> Result<Image, Failure> {
    let name = path.display().to_string();
    let raw = Image::open(path, DiskFormat::Raw)
        .map_err(|failure| Failure::host(format!("its source is not ready: {failure}")))?;
    let format = header::source_format(&raw.head).map_err(|reason| refusal(&name, &reason))?;
    if is_locked(&raw.file, QEMU_WRITES) {
        return Err(Failure::host(format!(
            "the source {name} is the disk of a running VM; stop that VM first"
        )));
    }
    if format == DiskFormat::Raw {
        let evidence = Evidence {
            length: raw.length,
            served_as_page: false,
            has_checksum,
        };
        header::vet_raw(&raw.head, evidence).map_err(|reason| refusal(&name, &reason))?;
    }
    require_whole(raw.read_as(format)?, &name)
}

fn require_whole(image: Image, name: &str) -> Result<Image, Failure> {
    let is_short = image
        .qcow2()
        .map(|it| it.is_cut_short(&image.file, image.length));
    match is_short {
        Some(Ok(true)) => Err(damaged(name, "the file ends before its content")),
        Some(Err(error)) => Err(cannot("read", &image.path, &error)),
        _ => Ok(image),
    }
}

fn damaged(name: &str, how: &str) -> Failure {
    refusal(
        name,
        &format!("is damaged or incomplete ({how}); fetch it again"),
    )
}

/// The source as the file `spare`, or in its own place if qemu-img and QEMU can read it there.
/// One that has the format `copied` is always copied.
pub fn obtain(
    source: &Source,
    spare: &Path,
    copied: Option<DiskFormat>,
    job: &Job,
) -> Result<Image, Failure> {
    let (name, local) = match &source.location {
        Location::Path(path) => (
            path.display().to_string(),
            Some(inspect(path, source.sha256.is_some())?),
        ),
        Location::Url(url) => (url.to_string(), None),
    };
    let in_place = local.filter(|image| {
        Some(image.format) != copied && as_qemu(job.account, || File::open(&image.path)).is_ok()
    });
    let image = match in_place {
        Some(image) if source.sha256.is_none() => image,
        Some(image) => read(source, &name, None, job).map(|_| image)?,
        None => {
            let format = read(source, &name, Some(spare), job)?;
            require_whole(Image::open_ours(spare, format)?, &name)?
        }
    };
    if image.format == DiskFormat::Qcow2
        && let Some(damage) = qemu_img::damage(&image, job)?
    {
        return Err(damaged(&name, &damage));
    }
    Ok(image)
}

/// Reads all of the source, checks its sum, and keeps it in `output`.
fn read(
    source: &Source,
    name: &str,
    output: Option<&Path>,
    job: &Job,
) -> Result<DiskFormat, Failure> {
    let mut sink = Sink::new(name, source.sha256.as_deref(), output)?;
    match &source.location {
        Location::Path(path) => {
            let kind = output.map_or("verify", |_| "copy");
            let meter = Meter::start(job, kind, format!("{kind}ing {name}"));
            read_file(path, &mut sink, meter)?;
        }
        Location::Url(url) => {
            let request = download::Request::new(url.expose(), source.sha256.is_some());
            download::run(&request, &mut sink, job)?;
        }
    }
    sink.finish()
}

fn read_file(path: &Path, sink: &mut Sink, mut meter: Meter) -> Result<(), Failure> {
    let failed = |error| cannot("read", path, &error);
    let Image {
        file,
        length: total,
        ..
    } = Image::open(path, DiskFormat::Raw)?;
    let mut piece = vec![0; PIECE];
    loop {
        meter.tick(sink.length(), Some(total))?;
        match lseek(&file, sink.length().cast_signed(), Whence::SeekData) {
            Ok(data) => sink.skip_zeros_to(data.cast_unsigned()),
            Err(Errno::ENXIO) => sink.skip_zeros_to(total),
            // Not everything can tell where its holes are.
            Err(_) => {}
        }
        match file.read_at(&mut piece, sink.length()).map_err(failed)? {
            0 if sink.length() == total => return Ok(()),
            0 => {
                return Err(Failure::host(format!(
                    "the source {} changed while it was read; start again once it is complete",
                    sink.name
                )));
            }
            count => sink.write(&piece[..count])?,
        }
    }
}
