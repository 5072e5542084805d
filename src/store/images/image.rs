//! An image file or block device that exists.

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::failures::cannot;
use super::header::{Foreign, SECTOR};
use super::layout;
use super::qcow2::{Qcow2, read_up_to};
use crate::api::Failure;
use crate::spec::DiskFormat;

pub struct Image {
    pub path: PathBuf,
    pub file: File,
    pub id: FileId,
    pub format: DiskFormat,
    /// What it looks like, if it is taken as raw.
    pub foreign: Option<Foreign>,
    /// As the guest sees it.
    pub size: u64,
    /// As the host sees it.
    pub length: u64,
    pub head: Vec<u8>,
    pub is_device: bool,
    /// This job made it, in a private folder. No other file may change its owner.
    pub is_ours: bool,
}

impl Image {
    pub fn open(path: &Path, format: DiskFormat) -> Result<Self, Failure> {
        let image = Self::open_raw(path).map_err(|error| cannot("read", path, &error))?;
        image.read_as(format)
    }

    /// For one that was opened as raw.
    pub fn read_as(mut self, format: DiskFormat) -> Result<Self, Failure> {
        if format == DiskFormat::Raw {
            return Ok(self);
        }
        let problem = match (Qcow2::parse(&self.head), self.foreign) {
            (Some(qcow2), _) => {
                (self.format, self.size, self.foreign) = (format, qcow2.size, None);
                return Ok(self);
            }
            (None, Some(Foreign::Qcow2)) => {
                "its qcow2 header is damaged or cut short; restore the file".to_owned()
            }
            (None, Some(other)) => format!(
                "it is not a qcow2 image, as `format` or its name says, but {}; {}",
                other.name(),
                other.remedy()
            ),
            (None, None) => "it is not a qcow2 image; if it is a raw one, set `format: raw`".into(),
        };
        Err(Failure::host(problem))
    }

    pub fn qcow2(&self) -> Option<Qcow2> {
        Qcow2::parse(&self.head).filter(|_| self.format == DiskFormat::Qcow2)
    }

    pub fn open_ours(path: &Path, format: DiskFormat) -> Result<Self, Failure> {
        let mut image = Self::open(path, format)?;
        image.is_ours = true;
        Ok(image)
    }

    pub fn open_raw(path: &Path) -> io::Result<Self> {
        // Asked first, as opening a FIFO would block.
        let about = path.metadata()?;
        let kind = about.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("not a regular file or a block device"));
        }
        let mut file = File::open(path)?;
        // A device's metadata has no length.
        let length = file.seek(SeekFrom::End(0))?;
        let head = read_up_to(&file, 0, layout::HEAD as u64)?;
        let sector = SECTOR as u64;
        // A bad last sector is no reason not to start.
        let last = read_up_to(&file, length.saturating_sub(sector), sector).unwrap_or_default();
        Ok(Self {
            path: path.to_owned(),
            file,
            id: FileId::of(&about),
            format: DiskFormat::Raw,
            foreign: Foreign::of(&head, &last, length),
            size: length,
            length,
            head,
            is_device: kind.is_block_device(),
            is_ours: false,
        })
    }
}

/// The same under every name of a file.
#[derive(PartialEq, Eq)]
pub enum FileId {
    Device(u64),
    Inode(u64, u64),
    Missing(PathBuf),
}

impl FileId {
    pub fn at(path: &Path) -> Self {
        let place = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        match path.metadata() {
            Ok(about) => Self::of(&about),
            Err(_) => Self::Missing(place().unwrap_or_else(|| path.to_owned())),
        }
    }

    fn of(about: &Metadata) -> Self {
        match about.file_type().is_block_device() {
            true => Self::Device(about.rdev()),
            false => Self::Inode(about.dev(), about.ino()),
        }
    }
}

/// Empty and private. It never takes the place of another file.
pub fn create_file(path: &Path) -> Result<File, Failure> {
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600).open(path);
    file.map_err(|error| cannot("create", path, &error))
}
