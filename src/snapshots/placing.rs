//! Puts one image of a snapshot in a disk's place.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::api::Failure;
use crate::host::{Settings, disk};
use crate::spec::{Bytes, Disk, DiskFormat};
use crate::store::disk_list::{self, Birth, DiskList};
use crate::store::images::{self, Image, Job, Staging, qemu_img, room};
use crate::sys::account::Account;
use crate::sys::files::check_writable;
use crate::sys::locks::{QEMU_USES, is_locked, try_lock, unlock};

/// How many bytes of each volume are spoken for.
#[derive(Default)]
pub(super) struct Budget(BTreeMap<u64, i128>);

impl Budget {
    /// Takes room for `needed` bytes, after `freed` ones have gone. Fails with what there is.
    pub fn take(&mut self, place: &Path, needed: u64, freed: u64) -> Result<(), Failure> {
        let Some((free, volume)) = room::free(place) else {
            return Ok(());
        };
        let taken = self.0.entry(volume).or_default();
        let left = i128::from(free) + i128::from(freed) - *taken;
        if left < needed.into() {
            let mebibytes = |bytes: u64| Bytes(bytes.next_multiple_of(Bytes::MIB));
            return Err(Failure::host(format!(
                "there is too little room for {}: it takes {}, and {} is free; make room on that volume",
                place.display(),
                mebibytes(needed),
                Bytes(u64::try_from(left).unwrap_or_default())
            )));
        }
        *taken += i128::from(needed) - i128::from(freed);
        Ok(())
    }
}

pub(super) struct Placement<'a> {
    disk: &'a Disk,
    image: Image,
    /// The disk's, without links.
    pub path: PathBuf,
    /// What is there now, open for writing.
    old: Option<(File, Metadata)>,
    /// Otherwise it is built beside the disk, which stays whole until a rename.
    is_in_place: bool,
    staging: Option<Staging>,
}

impl<'a> Placement<'a> {
    /// Changes nothing.
    pub fn check(
        disk: &'a Disk,
        image: &Path,
        budget: &mut Budget,
        job: &Job,
    ) -> Result<Self, Failure> {
        Self::look(disk, image, budget, job).map_err(|failure| images::about(disk, failure))
    }

    fn look(disk: &'a Disk, image: &Path, budget: &mut Budget, job: &Job) -> Result<Self, Failure> {
        let image = Image::open(image, DiskFormat::Qcow2)?;
        let needed = qemu_img::measure(&image, job)?;
        let exists = images::exists(disk)?;
        let path = match (exists, disk.path.parent().zip(disk.path.file_name())) {
            (false, Some((folder, name))) => folder.canonicalize().map(|it| it.join(name)),
            _ => disk.path.canonicalize(),
        };
        let path = path.map_err(|error| {
            Failure::host(format!("cannot reach its folder: {error}; create it"))
        })?;
        let old = exists.then(|| open_old(&path)).transpose()?;
        let can_stage =
            path.parent().is_some_and(|it| check_writable(it).is_ok()) && !is_mounted(&path);
        let is_in_place = match &old {
            Some((_, about)) if about.file_type().is_block_device() => {
                let least = if disk.format == DiskFormat::Raw {
                    image.size
                } else {
                    needed
                };
                let length = Image::open(&path, DiskFormat::Raw)?.length;
                if length < least {
                    let (length, least) = (Bytes(length), Bytes(least));
                    return Err(Failure::host(format!(
                        "it has {length}, and needs {least}; use a larger device"
                    )));
                }
                true
            }
            None if path.starts_with("/dev") && !path.starts_with("/dev/shm") => {
                return Err(Failure::host(
                    "it does not exist; attach the device, or correct the path",
                ));
            }
            None if !can_stage => {
                return Err(Failure::host(
                    "its folder is not writable; give this user access to it",
                ));
            }
            None => budget
                .take(&path, needed, Staging::leftover(&path))
                .map(|()| false)?,
            Some(_)
                if can_stage && budget.take(&path, needed, Staging::leftover(&path)).is_ok() =>
            {
                false
            }
            Some((_, about)) => budget
                .take(&path, needed, about.blocks() * 512)
                .map(|()| true)?,
        };
        if disk.format == DiskFormat::Raw && !is_in_place {
            room::check_length(path.parent().unwrap_or(&path), Bytes(image.size))?;
        }
        Ok(Self {
            disk,
            image,
            path,
            old,
            is_in_place,
            staging: None,
        })
    }

    pub fn overwrites(&self) -> bool {
        self.old.is_some()
    }

    /// Does all that leaves the disk as it is, and keeps other VMs off it from now on.
    pub fn stage(&mut self, account: Option<&Account>, job: &Job) -> Result<(), Failure> {
        if let Some((file, _)) = &self.old
            && let Ok(false) = try_lock(file, QEMU_USES)
        {
            return Err(images::about(self.disk, Failure::host(IN_USE)));
        }
        if self.is_in_place {
            return Ok(());
        }
        let draft = self
            .staging
            .insert(Staging::claim(&self.path, job)?)
            .draft();
        qemu_img::convert(&self.image, &draft, self.disk.format, job)
            .map_err(|it| images::about(self.disk, it))?;
        let finish = || {
            let file = File::open(&draft)?;
            // Where that is refused, the file is at least this user's.
            if let Some((_, old)) = &self.old {
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
                let _ = file.set_permissions(old.permissions());
            }
            file.sync_all()
        };
        account
            .filter(|_| self.old.is_none())
            .map_or(Ok(()), |it| it.give(&draft))?;
        finish().map_err(|error| self.unwritable(&error))
    }

    pub fn is_in_place(&self) -> bool {
        self.is_in_place
    }

    /// A file that is new, or takes the place of one that the runner made, is the runner's.
    pub fn commit(self, settings: &Settings, job: &Job) -> Result<(), Failure> {
        let disk = self.disk;
        let made = DiskList::read(&settings.data_dir).unwrap_or_default().made;
        let is_ours = (self.old.as_ref())
            .is_none_or(|(_, old)| made.get(&disk.path) == Some(&Birth::of(old)));
        self.put_in_place(job)?;
        if is_ours {
            disk_list::note_made(&disk.path, settings);
        }
        Ok(())
    }

    fn put_in_place(mut self, job: &Job) -> Result<(), Failure> {
        let committed = match (self.staging.take(), &self.old) {
            (Some(staging), Some(_)) => staging.replace(),
            (Some(staging), None) => return staging.publish(),
            (None, Some((file, _))) => {
                // qemu-img takes the same lock.
                unlock(file, QEMU_USES);
                let copied = qemu_img::copy(&self.image, &self.path, self.disk.format, job);
                copied.map_err(|it| images::about(self.disk, it))?;
                file.sync_all()
            }
            (None, None) => Err(io::ErrorKind::NotFound.into()),
        };
        committed.map_err(|error| self.unwritable(&error))
    }

    fn unwritable(&self, error: &io::Error) -> Failure {
        images::about(
            self.disk,
            Failure::host(format!("cannot write it: {error}; check its volume")),
        )
    }
}

const IN_USE: &str =
    "it is in use by another VM or program, or mounted; stop or unmount that first";

fn open_old(path: &Path) -> Result<(File, Metadata), Failure> {
    let is_device = Image::open(path, DiskFormat::Raw)?.is_device;
    let flags = if is_device { nix::libc::O_EXCL } else { 0 };
    let opened = File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(path);
    match opened.and_then(|file| file.metadata().map(|about| (file, about))) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(Failure::host(IN_USE)),
        Err(error) => Err(Failure::host(format!(
            "it does not open for writing: {error}; give this user access to it"
        ))),
        Ok((file, _)) if is_locked(&file, QEMU_USES) => Err(Failure::host(IN_USE)),
        Ok((_, about)) if is_device && disk::is_read_only(&disk::device_folder(about.rdev())) => {
            Err(Failure::host(
                "it is a read-only device; run `blockdev --setrw` on it",
            ))
        }
        Ok(old) => Ok(old),
    }
}

/// As a container may get its disk. No rename can replace it.
fn is_mounted(path: &Path) -> bool {
    let about = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    about.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
