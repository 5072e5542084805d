//! Makes and grows image files, and the throw-away overlays of `--ephemeral`.
//!
//! All of it blocks. A new disk is built in a hidden folder beside its place, and gets its name
//! only when it is complete and synced.

mod download;
mod header;
mod http;
mod image;
mod progress;
mod proxy;
mod qemu_img;
mod sink;
mod source;
mod staging;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::unistd::{AccessFlags, access};

use self::image::Image;
use self::staging::Staging;
use crate::api::Failure;
use crate::api::status::Progress;
use crate::spec::{Bytes, Disk, DiskFormat, DiskKind, Location};
use crate::sys::account::Account;

pub struct Job<'a> {
    pub cancelled: &'a AtomicBool,
    /// Gets a line about twice a second while work goes on, even if that is stalled.
    pub progress: &'a dyn Fn(Progress, &str),
}

impl Job<'_> {
    fn go_on(&self) -> Result<(), Failure> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err(Failure::failed("stopped before the disk was ready"));
        }
        Ok(())
    }
}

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

/// Makes a missing file from `source` and `size`, or grows a smaller one. A new file is `owner`'s.
pub fn prepare(disk: &Disk, owner: Option<&Account>, job: &Job) -> Result<(), Failure> {
    make_or_grow(disk, owner, job).map_err(|failure| about(disk, failure))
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
    if disk.format == DiskFormat::Raw && image.looks_like_qcow2 {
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

fn make_or_grow(disk: &Disk, owner: Option<&Account>, job: &Job) -> Result<(), Failure> {
    if !exists(disk)? {
        require_recipe(disk)?;
        let staging = Staging::claim(&disk.path, job)?;
        // Another runner may have made it while this one waited.
        if !exists(disk)? {
            return make(disk, owner, &staging, job);
        }
    }
    let image = Image::open(&disk.path, disk.format)?;
    if let Some(size) = growth(disk, &image) {
        image.grow(size, job)?;
        let (path, from) = (disk.path.display(), Bytes(image.size));
        tracing::info!("grew {path} from {from} to {size}");
    }
    Ok(())
}

fn make(disk: &Disk, owner: Option<&Account>, staging: &Staging, job: &Job) -> Result<(), Failure> {
    let draft = staging.draft();
    match &disk.source {
        Some(source) => source::copy(source, &draft, disk.format, &staging.spare(), job)?,
        None => image::create(&draft, disk.format, disk.size.unwrap_or(Bytes(0)), job)?,
    }
    let image = Image::open(&draft, disk.format)?;
    let size = size_for(disk, image.size);
    if size.0 > image.size {
        image.grow(size, job)?;
    }
    job.go_on()?;
    owner.map_or(Ok(()), |owner| owner.give(&draft))?;
    staging.publish()?;
    let format = disk.format.name();
    tracing::info!("made {} ({format}, {size})", disk.path.display());
    Ok(())
}

fn make_overlay(disk: &Disk, scratch: &Path, job: &Job) -> Result<PathBuf, Failure> {
    let base = if exists(disk)? {
        Some(Image::open(&disk.path, disk.format)?)
    } else {
        require_recipe(disk)?;
        let download = scratch.join("download");
        let source = disk.source.as_ref();
        source
            .map(|source| source::obtain(source, &download, job))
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

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

fn describe(disk: &Disk, text: &str) -> String {
    format!("disk {} ({}): {text}", disk.path.display(), disk.field)
}

fn about(disk: &Disk, failure: Failure) -> Failure {
    Failure::new(failure.exit, describe(disk, &failure.message))
}

fn cannot(verb: &str, path: &Path, error: &io::Error) -> Failure {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "; the image is too large for that volume: free some space, or use a larger one"
        }
        ErrorKind::PermissionDenied => "; give this user access to it",
        ErrorKind::NotFound => "; put it there, or correct the path",
        _ => "",
    };
    Failure::host(format!("cannot {verb} {}: {error}{remedy}", path.display()))
}
