//! What a disk needs before QEMU opens it, and the steps that bring it there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::failures::cannot;
use super::header::Qcow2;
use super::image::{Image, create_file};
use super::job::Job;
use super::staging::{Staging, folder_of};
use super::{qemu_img, source};
use crate::api::Failure;
use crate::spec::{Bytes, Disk, DiskFormat, DiskKind, Location};
use crate::sys::locks::{QEMU_USES, try_lock};

/// Whether the disk exists or can be made. Touches nothing, and returns warnings.
pub fn check(disk: &Disk, ephemeral: bool) -> Result<Vec<String>, Failure> {
    let warnings = match exists(disk) {
        Ok(true) => check_existing(disk, ephemeral),
        Ok(false) => check_missing(disk, ephemeral).map(|()| Vec::new()),
        Err(failure) => Err(failure),
    };
    let warnings = warnings.map_err(|failure| about(disk, failure))?;
    Ok(warnings.iter().map(|text| describe(disk, text)).collect())
}

/// Whether [`prepare`] would change anything.
pub fn has_work(disk: &Disk) -> bool {
    if !disk.path.exists() {
        return can_be_made(disk);
    }
    disk.size.is_some()
        && Image::open(&disk.path, disk.format).is_ok_and(|image| growth(disk, &image).is_some())
}

/// Makes a missing file from `source` and `size`, or grows a smaller one.
pub fn prepare(disk: &Disk, job: &Job) -> Result<(), Failure> {
    make_or_grow(disk, job).map_err(|failure| about(disk, failure))
}

/// Makes a qcow2 file that reads as the disk would after [`prepare`], and takes all writes.
/// Changes nothing outside `scratch`, where it may also leave a download that backs the file.
pub fn overlay(disk: &Disk, scratch: &Path, job: &Job) -> Result<PathBuf, Failure> {
    make_overlay(disk, scratch, job).map_err(|failure| about(disk, failure))
}

fn check_existing(disk: &Disk, ephemeral: bool) -> Result<Vec<String>, Failure> {
    let image = Image::open(&disk.path, disk.format)?;
    let needs_qemu_img = if ephemeral {
        !disk.read_only
    } else {
        disk.format == DiskFormat::Qcow2 && growth(disk, &image).is_some()
    };
    if needs_qemu_img {
        qemu_img::require()?;
    }
    let mut warnings = Vec::new();
    if disk.format == DiskFormat::Raw && Qcow2::parse(&image.head).is_some() {
        warnings.push(
            "it is used as a raw disk but starts with a qcow2 header; if it is a qcow2 image, \
             set `format: qcow2`"
                .to_owned(),
        );
    }
    if let Some(size) = disk.size.filter(|size| size.0 > image.size)
        && growth(disk, &image).is_none()
    {
        let reason = if disk.read_only {
            "read-only"
        } else {
            "a device"
        };
        warnings.push(format!("it is {reason}, so it does not grow to {size}"));
    }
    Ok(warnings)
}

fn check_missing(disk: &Disk, ephemeral: bool) -> Result<(), Failure> {
    require_recipe(disk)?;
    if !ephemeral {
        let folder = folder_of(&disk.path);
        access(folder, AccessFlags::W_OK | AccessFlags::X_OK).map_err(|errno| {
            Failure::host(format!(
                "it cannot be made in {}: {}; create that folder, writable for this user",
                folder.display(),
                errno.desc()
            ))
        })?;
    }
    let source_format = match disk.source.as_ref().map(|source| &source.location) {
        Some(Location::Path(path)) => Some(source::inspect(path)?.format),
        _ => None,
    };
    if ephemeral || [Some(disk.format), source_format].contains(&Some(DiskFormat::Qcow2)) {
        qemu_img::require()?;
    }
    Ok(())
}

fn make_or_grow(disk: &Disk, job: &Job) -> Result<(), Failure> {
    if !exists(disk)? {
        require_recipe(disk)?;
        let staging = Staging::claim(&disk.path, job)?;
        // Another runner may have made it while this one waited.
        if !exists(disk)? {
            return make(disk, &staging, job);
        }
    }
    let image = Image::open(&disk.path, disk.format)?;
    if let Some(size) = growth(disk, &image) {
        grow(&image, size, job)?;
        let (path, from) = (disk.path.display(), Bytes(image.size));
        tracing::info!("grew {path} from {from} to {size}");
    }
    Ok(())
}

fn make(disk: &Disk, staging: &Staging, job: &Job) -> Result<(), Failure> {
    let draft = staging.draft();
    match (&disk.source, disk.format) {
        (Some(source), format) => {
            let image = source::obtain(source, &staging.spare(), Some(format), job)?;
            if image.is_ours && image.format == format {
                fs::rename(&image.path, &draft)
                    .map_err(|error| cannot("create", &draft, &error))?;
            } else {
                qemu_img::convert(&image, &draft, format, job)?;
            }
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
    let base = if exists(disk)? {
        Some(Image::open(&disk.path, disk.format)?)
    } else {
        require_recipe(disk)?;
        let download = scratch.join("download");
        let source = disk.source.as_ref();
        source
            .map(|source| source::obtain(source, &download, None, job))
            .transpose()?
    };
    let size = size_for(disk, base.as_ref().map_or(0, |base| base.size));
    let overlay = scratch.join("overlay.qcow2");
    qemu_img::create(&overlay, size, base.as_ref(), job)?;
    Ok(overlay)
}

fn exists(disk: &Disk) -> Result<bool, Failure> {
    match disk.path.try_exists() {
        // It may point into a volume that is not mounted yet.
        Ok(false) if disk.path.is_symlink() => Err(Failure::host(
            "it is a link to something that does not exist; mend or remove the link",
        )),
        Ok(exists) => Ok(exists),
        Err(error) => Err(cannot("reach", &disk.path, &error)),
    }
}

fn can_be_made(disk: &Disk) -> bool {
    disk.size.is_some() || disk.source.is_some()
}

fn require_recipe(disk: &Disk) -> Result<(), Failure> {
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

/// The size that an existing disk has to grow to.
fn growth(disk: &Disk, image: &Image) -> Option<Bytes> {
    disk.size
        .filter(|size| size.0 > image.size && !image.is_device && !disk.read_only)
}

fn size_for(disk: &Disk, content: u64) -> Bytes {
    Bytes(disk.size.map_or(content, |size| size.0.max(content)))
}

fn describe(disk: &Disk, text: &str) -> String {
    format!("disk {} ({}): {text}", disk.path.display(), disk.field)
}

fn about(disk: &Disk, failure: Failure) -> Failure {
    Failure::new(failure.exit, describe(disk, &failure.message))
}
