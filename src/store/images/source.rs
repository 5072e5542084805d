//! Turns a disk's `source` into an image that has passed every check.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::image::{Head, Image};
use super::progress::{Meter, amount};
use super::sink::{Sink, refusal};
use super::{Job, cannot, download, header, qemu_img};
use crate::api::Failure;
use crate::spec::{DiskFormat, Location, Source};

const PIECE: usize = 256 << 10;

/// Opens a local source, if its header is acceptable.
pub fn inspect(path: &Path) -> Result<Image, Failure> {
    let head = Head::read(path)
        .map_err(|failure| Failure::host(format!("its source is not ready: {failure}")))?;
    let format = header::source_format(&head.bytes)
        .map_err(|reason| refusal(&path.display().to_string(), &reason))?;
    let image = Image::open(path, format)?;
    if image.is_being_written() {
        return Err(Failure::host(format!(
            "the source {} is the disk of a running VM; stop that VM first",
            path.display()
        )));
    }
    Ok(image)
}

/// A local source in its place, or a remote one as the file `download`.
pub fn obtain(source: &Source, download: &Path, job: &Job) -> Result<Image, Failure> {
    match &source.location {
        Location::Path(path) => {
            let image = inspect(path)?;
            if source.sha256.is_some() {
                read(source, None, job)?;
            }
            require_whole(source, image, job)
        }
        Location::Url(_) => fetch(source, download, job),
    }
}

/// Writes the source to `target` in `format`. May leave a file at `spare`.
pub fn copy(
    source: &Source,
    target: &Path,
    format: DiskFormat,
    spare: &Path,
    job: &Job,
) -> Result<(), Failure> {
    let image = match &source.location {
        Location::Path(path) if inspect(path)?.format != format => obtain(source, spare, job)?,
        _ => fetch(source, spare, job)?,
    };
    if image.format == format && image.path == spare {
        fs::rename(spare, target).map_err(|error| cannot("create", target, &error))
    } else {
        qemu_img::convert(&image, target, format, job)
    }
}

fn fetch(source: &Source, target: &Path, job: &Job) -> Result<Image, Failure> {
    let format = read(source, Some(target), job)?;
    require_whole(source, Image::open(target, format)?, job)
}

fn require_whole(source: &Source, image: Image, job: &Job) -> Result<Image, Failure> {
    if image.format == DiskFormat::Qcow2
        && let Some(damage) = qemu_img::damage(&image.path, job)?
    {
        let reason = format!("is damaged or incomplete ({damage}); fetch it again");
        return Err(refusal(&name(source), &reason));
    }
    Ok(image)
}

fn name(source: &Source) -> String {
    match &source.location {
        Location::Path(path) => path.display().to_string(),
        Location::Url(url) => url.to_string(),
    }
}

/// Reads all of the source, checks its sum, and keeps it in `output`.
fn read(source: &Source, output: Option<&Path>, job: &Job) -> Result<DiskFormat, Failure> {
    let name = name(source);
    let mut sink = Sink::new(&name, source.sha256.as_deref(), output)?;
    match &source.location {
        Location::Path(path) => {
            let verb = output.map_or("verifying", |_| "copying");
            read_file(path, &mut sink, Meter::start(job, format!("{verb} {name}")))?;
        }
        Location::Url(url) => {
            let request = download::Request::new(url.expose(), &name, source.sha256.is_some());
            download::run(&request, &mut sink, job)?;
        }
    }
    sink.finish()
}

fn read_file(path: &Path, sink: &mut Sink, mut meter: Meter) -> Result<(), Failure> {
    let failed = |error| cannot("read", path, &error);
    let total = Head::read(path)?.file_length;
    let file = File::open(path).map_err(failed)?;
    let mut piece = vec![0; PIECE];
    loop {
        let position = sink.length();
        meter.tick(|| amount(position, Some(total)))?;
        match lseek(&file, position.cast_signed(), Whence::SeekData) {
            Ok(data) => sink.skip_zeros_to(data.cast_unsigned()),
            Err(Errno::ENXIO) => sink.skip_zeros_to(total),
            // Not everything can tell where its holes are.
            Err(_) => {}
        }
        match file.read_at(&mut piece, sink.length()).map_err(failed)? {
            0 => return Ok(()),
            count => sink.write(&piece[..count])?,
        }
    }
}
