//! File operations that survive a kill or a full disk.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

pub use super::raw::begin_writeback;

/// `path` has either its old content or all of the new, whenever this is interrupted.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    Replacement::write(path, "", content)?.publish()
}

/// A file's new content, beside the file. It is removed unless it is published.
pub struct Replacement {
    draft: PathBuf,
    path: PathBuf,
}

impl Replacement {
    /// A failure here has changed nothing. Each of several writers has a name of its own.
    pub fn write(path: &Path, writer: &str, content: &[u8]) -> io::Result<Self> {
        let (replacement, file) = Self::create(path, writer, content)?;
        file.sync_all().map(|()| replacement)
    }

    /// For a message, which need not outlast a crash.
    pub fn post(path: &Path, writer: &str, content: &[u8]) -> io::Result<()> {
        let (replacement, file) = Self::create(path, writer, content)?;
        drop(file);
        fs::rename(&replacement.draft, path)
    }

    fn create(path: &Path, writer: &str, content: &[u8]) -> io::Result<(Self, File)> {
        let draft = path
            .with_added_extension(writer)
            .with_added_extension("new");
        let _ = fs::remove_file(&draft);
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        let path = path.to_owned();
        let replacement = Self { draft, path };
        file.write_all(content).map(|()| (replacement, file))
    }

    /// After a failure, the file may have either content.
    pub fn publish(self) -> io::Result<()> {
        fs::rename(&self.draft, &self.path)?;
        sync_parent(&self.path)
    }

    /// Fails if the file exists, unless its file system has no links.
    pub fn publish_new(self) -> io::Result<()> {
        match fs::hard_link(&self.draft, &self.path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => self.publish(),
            linked => linked.and_then(|()| sync_parent(&self.path)),
        }
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}

/// By trying, as only that takes quotas and inodes into account.
pub fn check_room(directory: &Path, bytes: u64) -> io::Result<()> {
    let path = directory.join("room.new");
    let _ = fs::remove_file(&path);
    let mut file = File::create_new(&path)?;
    fs::remove_file(&path)?;
    io::copy(&mut io::repeat(0xff).take(bytes), &mut file).map(drop)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Makes a directory for its owner alone, and returns whether it was missing. Missing parents
/// get `parent_mode`.
pub fn make_directory(path: &Path, parent_mode: u32) -> io::Result<bool> {
    let create = || match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && path.is_dir() => Ok(false),
        result => result.map(|()| true),
    };
    match (create(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            if make_directory(parent, parent_mode)? {
                fs::set_permissions(parent, Permissions::from_mode(parent_mode))?;
            }
            create()
        }
        (result, _) => result,
    }
}

/// Whether this process could write in `directory`, after making it if need be.
pub fn check_writable(directory: &Path) -> io::Result<()> {
    use nix::unistd::{AccessFlags, eaccess};
    let nearest = directory
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(directory);
    if !nearest.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK)?)
}

pub fn open_device(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// A file that exists in memory only.
pub fn memory_file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content)?;
    Ok(file)
}

/// An XDG variable, which counts only if it is absolute.
pub fn directory_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

/// Nothing, if the folder cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
