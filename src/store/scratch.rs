//! The temporary directories of `--ephemeral`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::api::Failure;
use crate::sys::account::Account;
use crate::sys::files::{check_writable, directory_variable, entries, make_directory};

const PREFIX: &str = "vmrunner-ephemeral-";
/// Made once the directory is locked, so that one without it is never taken for abandoned.
const DISKS: &str = "disks";

/// Removed when it is dropped. What a killed runner left is removed by the next.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// On disk rather than in memory, as it takes all that the guest writes.
    pub fn new_path() -> PathBuf {
        let on_disk = Some(PathBuf::from("/var/tmp")).filter(|path| check_writable(path).is_ok());
        let base = directory_variable("TMPDIR")
            .or(on_disk)
            .unwrap_or_else(|| "/tmp".into());
        base.join(format!("{PREFIX}{}", uuid::Uuid::new_v4().simple()))
    }

    pub fn create(path: &Path) -> Result<Self, Failure> {
        if let Some(base) = path.parent() {
            remove_abandoned(base);
        }
        let create = || {
            make_passable(path)?;
            let scratch = Self {
                path: path.to_owned(),
                _lock: File::open(path)?,
            };
            scratch._lock.lock()?;
            make_passable(&path.join(DISKS))?;
            Ok(scratch)
        };
        create().map_err(|error| unusable(path, &error))
    }

    /// A fresh folder for the overlay of one disk.
    pub fn disk_folder(&self, index: usize) -> Result<PathBuf, Failure> {
        let folder = self.path.join(DISKS).join(index.to_string());
        make_passable(&folder).map_err(|error| unusable(&folder, &error))?;
        Ok(folder)
    }

    /// Only the files: the folders stay ours, so that nobody can put a link in them.
    pub fn give_to(&self, account: &Account) -> Result<(), Failure> {
        let mut files = entries(&self.path.join(DISKS)).flat_map(|folder| entries(&folder));
        files.try_for_each(|file| account.give(&file))
    }

    /// Once QEMU has them open, not even a kill can leave the large files behind.
    pub fn unlink_disks(&self) {
        for folder in entries(&self.path.join(DISKS)) {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// For the overlay of a disk that is added to the running VM. Removed when it is dropped.
pub struct DiskFolder {
    pub path: PathBuf,
}

impl DiskFolder {
    pub fn create(scratch: &Path) -> Result<Self, Failure> {
        let path = scratch.join(DISKS).join(uuid::Uuid::new_v4().to_string());
        make_passable(&path).map_err(|error| unusable(&path, &error))?;
        Ok(Self { path })
    }

    pub fn give_to(&self, account: &Account) -> Result<(), Failure> {
        entries(&self.path).try_for_each(|file| account.give(&file))
    }
}

impl Drop for DiskFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// The user of `--run-as` must get through to what is given to it. All that is inside is private.
fn make_passable(folder: &Path) -> io::Result<()> {
    make_directory(folder, 0o711)?;
    // Refused only by file systems that have no modes.
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o711));
    Ok(())
}

fn remove_abandoned(base: &Path) {
    let is_ours = |path: &PathBuf| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| name.starts_with(PREFIX))
            && fs::symlink_metadata(path)
                .is_ok_and(|m| m.is_dir() && m.uid() == nix::unistd::geteuid().as_raw())
            && path.join(DISKS).exists()
    };
    for path in entries(base).filter(is_ours) {
        if File::open(&path).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

fn unusable(path: &Path, error: &io::Error) -> Failure {
    Failure::host(format!(
        "cannot make {}: {error}; point TMPDIR at a folder with room",
        path.display()
    ))
}
