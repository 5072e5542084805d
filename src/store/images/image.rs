//! An image file or block device that exists.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::failures::cannot;
use super::header::{self, Qcow2};
use crate::api::Failure;
use crate::spec::DiskFormat;

pub struct Image {
    pub path: PathBuf,
    pub format: DiskFormat,
    /// As the guest sees it.
    pub size: u64,
    pub head: Vec<u8>,
    pub is_device: bool,
    /// This job made it, in a private folder. No other file may change its owner.
    pub is_ours: bool,
}

impl Image {
    pub fn open(path: &Path, format: DiskFormat) -> Result<Self, Failure> {
        let mut image = Self::open_raw(path).map_err(|error| cannot("read", path, &error))?;
        if format == DiskFormat::Qcow2 {
            let qcow2 = Qcow2::parse(&image.head).ok_or_else(|| {
                Failure::bad_input("it is not a qcow2 image; if it is a raw one, set `format: raw`")
            })?;
            (image.format, image.size) = (format, qcow2.size);
        }
        Ok(image)
    }

    pub fn open_ours(path: &Path, format: DiskFormat) -> Result<Self, Failure> {
        let mut image = Self::open(path, format)?;
        image.is_ours = true;
        Ok(image)
    }

    fn open_raw(path: &Path) -> io::Result<Self> {
        // Asked first, as opening a FIFO would block.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("not a regular file or a block device"));
        }
        let (mut file, mut head) = (File::open(path)?, Vec::new());
        (&file).take(header::LENGTH as u64).read_to_end(&mut head)?;
        Ok(Self {
            path: path.to_owned(),
            format: DiskFormat::Raw,
            // A device's metadata has no length.
            size: file.seek(SeekFrom::End(0))?,
            head,
            is_device: kind.is_block_device(),
            is_ours: false,
        })
    }
}

/// Empty and private. It never takes the place of another file.
pub fn create_file(path: &Path) -> Result<File, Failure> {
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600).open(path);
    file.map_err(|error| cannot("create", path, &error))
}
