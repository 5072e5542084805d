//! What a disk needs before QEMU opens it, and the steps that bring it there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::failures::cannot;
use super::header::SECTOR;
use super::image::{Image, create_file};
use super::inspection::inspect;
use super::job::Job;
use super::source::Order;
use super::staging::Staging;
use super::{qemu_img, sectors};
use crate::api::Failure;
use crate::spec::{Bytes, Disk, DiskFormat, DiskKind, Location};
use crate::sys::locks::{QEMU_USES, try_lock};

/// Whether [`prepare`] would change anything.
pub fn has_work(disk: &Disk) -> bool {
    if !disk.path.exists() {
        return can_be_made(disk);
    }
    disk.size.is_some()
        && Image::open(&disk.path, disk.format).is_ok_and(|image| growth(disk, &image).is_some())
}

/// As the guest sees it; 0 if it cannot be read.
pub fn size_of(path: &Path, format: DiskFormat) -> u64 {
    Image::open(path, format).map_or(0, |image| image.size.next_multiple_of(SECTOR as u64))
}

/// What QEMU is to make of a disk in use: `size`, or all that a raw file or device has by now.
/// Less than that would cut the file.
pub fn live_size(disk: &Disk, size: Option<Bytes>, alignment: u64) -> Result<u64, Failure> {
    let size = size.map_or(0, |size| size.0);
    let image = Image::open(&disk.path, DiskFormat::Raw).map_err(|it| about(disk, it))?;
    match (disk.format, image.foreign) {
        (DiskFormat::Qcow2, _) => Ok(size),
        _ if image.is_device => Ok(image.length),
        (_, Some(foreign)) if size > image.length => {
            let (name, size) = (foreign.name(), Bytes(size));
            let text = format!("it looks like {name}, so it does not grow to {size}");
            Err(Failure::bad_input(describe(disk, &text)))
        }
        _ => Ok(size
            .max(image.length)
            .next_multiple_of(alignment.max(SECTOR as u64))),
    }
}

/// Makes a missing file from `source` and `size`, or grows a smaller one. Returns whether it has
/// made the file.
pub fn prepare(disk: &Disk, job: &Job) -> Result<bool, Failure> {
    make_or_grow(disk, job).map_err(|failure| about(disk, failure))
}

/// Makes a qcow2 file that reads as the disk would after [`prepare`], and takes all writes.
/// Changes nothing outside `scratch`, where it may also leave a download that backs the file.
pub fn overlay(disk: &Disk, scratch: &Path, job: &Job) -> Result<PathBuf, Failure> {
    make_overlay(disk, scratch, job).map_err(|failure| about(disk, failure))
}

fn make_or_grow(disk: &Disk, job: &Job) -> Result<bool, Failure> {
    if !exists(disk)? {
        require_recipe(disk)?;
        let staging = Staging::claim(&disk.path, job)?;
        // Another runner may have made it while this one waited.
        if !exists(disk)? {
            return make(disk, &staging, job).map(|()| true);
        }
    }
    let image = Image::open(&disk.path, disk.format)?;
    if let Some(size) = growth(disk, &image) {
        grow(&image, size, job)?;
        let (path, from) = (disk.path.display(), Bytes(image.size));
        tracing::info!("grew {path} from {from} to {size}");
    }
    Ok(false)
}

fn make(disk: &Disk, staging: &Staging, job: &Job) -> Result<(), Failure> {
    let draft = staging.draft();
    match (&disk.source, disk.format) {
        (Some(source), format) => {
            let order = Order {
                source,
                size: disk.size,
                spare: staging.spare(),
                converted: draft.clone(),
                format: Some(format),
                job,
            };
            let image = order.obtain()?;
            warn_of_unseen(disk, &image);
            fs::rename(&image.path, &draft).map_err(|error| cannot("create", &draft, &error))?;
        }
        (None, DiskFormat::Qcow2) => qemu_img::create(&draft, size_for(disk, 0), None, job)?,
        (None, DiskFormat::Raw) => drop(create_file(&draft)?),
    }
    let image = Image::open_ours(&draft, disk.format)?;
    let size = size_for(disk, image.size);
    if size.0 > image.size {
        grow(&image, size, job)?;
    }
    job.go_on()?;
    job.account.map_or(Ok(()), |owner| owner.give(&draft))?;
    staging.publish()?;
    let format = disk.format.name();
    tracing::info!("made {} ({format}, {size})", disk.path.display());
    Ok(())
}

fn grow(image: &Image, size: Bytes, job: &Job) -> Result<(), Failure> {
    let failed = |error| cannot("grow", &image.path, &error);
    let file = File::options().write(true).open(&image.path);
    let file = file.map_err(failed)?;
    // Any other error is a file system without locks, where QEMU has none either.
    if let Ok(false) = try_lock(&file, QEMU_USES) {
        return Err(Failure::host(format!(
            "it cannot grow to {size} while another process uses it; stop that VM first"
        )));
    }
    if image.format == DiskFormat::Qcow2 {
        drop(file);
        return qemu_img::resize(image, size, job);
    }
    // Measured again under the lock, as `set_len` would also shrink.
    if file.metadata().map_err(failed)?.len() < size.0 {
        file.set_len(size.0).map_err(failed)?;
    }
    file.sync_all().map_err(failed)
}

fn make_overlay(disk: &Disk, scratch: &Path, job: &Job) -> Result<PathBuf, Failure> {
    let (base, size) = if exists(disk)? {
        let image = Image::open(&disk.path, disk.format)?;
        let size = match image.foreign {
            Some(_) => Bytes(image.size),
            None => size_for(disk, image.size),
        };
        (Some(image), size)
    } else {
        require_recipe(disk)?;
        let order = disk.source.as_ref().map(|source| Order {
            source,
            size: disk.size,
            spare: scratch.join("download"),
            converted: scratch.join("converted"),
            format: None,
            job,
        });
        let image = order.as_ref().map(Order::obtain).transpose()?;
        image.iter().for_each(|image| warn_of_unseen(disk, image));
        let size = size_for(disk, image.as_ref().map_or(0, |image| image.size));
        (image, size)
    };
    let overlay = scratch.join("overlay.qcow2");
    let base = base.as_ref().map(|it| (it.path.as_path(), it.format));
    qemu_img::create(&overlay, size, base, job)?;
    Ok(overlay)
}

/// The survey sees only into a local source that is raw or qcow2.
fn warn_of_unseen(disk: &Disk, image: &Image) {
    let was_seen = || match disk.source.as_ref().map(|source| &source.location) {
        Some(Location::Path(path)) => inspect(path, true).is_ok_and(|it| it.plain().is_some()),
        _ => false,
    };
    if let Some(text) = sectors::warning(disk, image, &[])
        && !was_seen()
    {
        tracing::warn!("{}", describe(disk, &text));
    }
}

pub fn exists(disk: &Disk) -> Result<bool, Failure> {
    match disk.path.try_exists() {
        // It may point into a volume that is not mounted yet.
        Ok(false) if disk.path.is_symlink() => Err(Failure::host(
            "it is a link to something that does not exist; mend or remove the link",
        )),
        Ok(exists) => Ok(exists),
        Err(error) => Err(cannot("reach", &disk.path, &error)),
    }
}

pub fn can_be_made(disk: &Disk) -> bool {
    disk.size.is_some() || disk.source.is_some()
}

pub fn require_recipe(disk: &Disk) -> Result<(), Failure> {
    if can_be_made(disk) {
        return Ok(());
    }
    let remedy = match disk.kind {
        DiskKind::File => "correct the path, or add `size` or `source` to have it made",
        DiskKind::HostDevice => "attach the device, or correct the path",
        DiskKind::Claim(_) => "attach the claim's volume to the container at this path",
    };
    Err(Failure::host(format!("it does not exist; {remedy}")))
}

/// The size that an existing disk has to grow to. Zeros at its end could ruin a file of another kind.
pub fn growth(disk: &Disk, image: &Image) -> Option<Bytes> {
    let can_grow = !image.is_device && !disk.read_only && image.foreign.is_none();
    disk.size.filter(|size| can_grow && size.0 > image.size)
}

pub fn size_for(disk: &Disk, content: u64) -> Bytes {
    Bytes(disk.size.map_or(content, |size| size.0.max(content)))
}

pub fn describe(disk: &Disk, text: &str) -> String {
    format!("disk {} ({}): {text}", disk.path.display(), disk.field)
}

pub fn about(disk: &Disk, failure: Failure) -> Failure {
    Failure::new(failure.exit, describe(disk, &failure.message))
}
