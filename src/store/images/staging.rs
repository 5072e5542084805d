//! The hidden folder in which a new disk is built.
//!
//! Its name follows from the disk's, so what a killed runner left is found and removed by the next
//! one, and its lock lets only one runner build the disk.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;

use super::failures::cannot;
use super::job::{Job, Meter, TICK};
use crate::api::Failure;

const LOCK: &str = "lock";
const DRAFT: &str = "draft";
/// Leaves room for the affixes in a name of 255 bytes. Disks that then share a folder take turns.
const LONGEST_STEM: usize = 240;

pub struct Staging {
    disk: PathBuf,
    folder: PathBuf,
    lock: File,
}

impl Staging {
    /// Waits while another runner builds this disk.
    pub fn claim(disk: &Path, job: &Job) -> Result<Self, Failure> {
        Self::claim_for(disk, &format!("make {}", disk.display()), job)
    }

    /// For any file. `work` is what another runner that holds it is said to do.
    pub fn claim_for(disk: &Path, work: &str, job: &Job) -> Result<Self, Failure> {
        let folder = folder_for(disk);
        let mut meter = None;
        let lock = loop {
            if let Some(lock) = try_lock(&folder).map_err(|error| cannot("use", &folder, &error))? {
                break lock;
            }
            let task = || format!("waiting for another runner to {work}");
            meter
                .get_or_insert_with(|| Meter::start(job, "wait", task()))
                .tick(0, None)?;
            std::thread::sleep(TICK);
        };
        let staging = Self {
            disk: disk.to_owned(),
            folder,
            lock,
        };
        staging.clear();
        Ok(staging)
    }

    /// Removes the folder, unless a runner holds it.
    pub fn clear_abandoned(disk: &Path) {
        let (disk, folder) = (disk.to_owned(), folder_for(disk));
        if let Ok(Some(lock)) = try_lock_existing(&folder) {
            drop(Self { disk, folder, lock });
        }
    }

    pub fn target(&self) -> &Path {
        &self.disk
    }

    /// How many bytes a claim would free, which a killed runner has left.
    pub fn leftover(disk: &Path) -> u64 {
        (folder_for(disk).join(DRAFT).metadata()).map_or(0, |about| about.blocks() * 512)
    }

    /// The file that becomes the disk.
    pub fn draft(&self) -> PathBuf {
        self.folder.join(DRAFT)
    }

    pub fn spare(&self) -> PathBuf {
        self.folder.join("download")
    }

    /// Gives the draft the disk's name, unless something else has taken that.
    pub fn publish(&self) -> Result<(), Failure> {
        self.try_publish()
            .map_err(|error| cannot("create", &self.disk, &error))
    }

    /// Puts a draft that is synced in the place of the disk, if there is one.
    pub fn replace(&self) -> io::Result<()> {
        fs::rename(self.draft(), &self.disk)?;
        File::open(folder_of(&self.disk))?.sync_all()
    }

    fn try_publish(&self) -> io::Result<()> {
        let draft = File::open(self.draft())?;
        // Refused only by file systems that have no modes.
        let _ = draft.set_permissions(Permissions::from_mode(0o600));
        draft.sync_all()?;
        // Unlike a rename, a link never replaces, also on NFS. FAT and some FUSE have no links.
        if let Err(error) = fs::hard_link(self.draft(), &self.disk) {
            if self.disk.symlink_metadata().is_ok() {
                return Err(error);
            }
            fs::rename(self.draft(), &self.disk)?;
        }
        File::open(folder_of(&self.disk))?.sync_all()
    }

    /// Unlinks, never truncates: after a crash the draft may be a second name of a finished disk.
    fn clear(&self) {
        let _ = fs::remove_file(self.draft());
        let _ = fs::remove_file(self.spare());
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Somebody has removed the folder, and one of that name is another runner's.
        if self.lock.metadata().is_ok_and(|about| about.nlink() == 0) {
            return;
        }
        self.clear();
        let _ = fs::remove_file(self.folder.join(LOCK));
        let _ = fs::remove_dir(&self.folder);
    }
}

/// The hidden one.
pub fn folder_for(disk: &Path) -> PathBuf {
    let name = disk.file_name().unwrap_or_default().as_bytes();
    let name = [b".", &name[..name.len().min(LONGEST_STEM)], b".partial"].concat();
    folder_of(disk).join(OsStr::from_bytes(&name))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

/// `None` while another runner holds the folder, or is just removing it.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    match try_lock_existing(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result,
    }
}

fn try_lock_existing(folder: &Path) -> io::Result<Option<File>> {
    let found = folder.symlink_metadata()?;
    // In a place like /tmp, anyone could have put it there. Elsewhere the owner proves nothing, as
    // NFS may map it.
    let shared = folder_of(folder).metadata()?.mode() & Mode::S_ISVTX.bits() != 0;
    if !found.is_dir() || (shared && found.uid() != nix::unistd::geteuid().as_raw()) {
        return Err(io::Error::other("it is not this user's folder; remove it"));
    }
    let path = folder.join(LOCK);
    let lock = File::options().append(true).create(true).open(&path)?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    // The last holder unlinks the file before it lets go.
    Ok((path.metadata()?.ino() == lock.metadata()?.ino()).then_some(lock))
}
