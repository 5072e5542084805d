//! An image file or block device that exists.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::header::{self, Qcow2};
use super::{Job, cannot, qemu_img};
use crate::api::Failure;
use crate::spec::{Bytes, DiskFormat};
use crate::sys::locks::{QEMU_USES, QEMU_WRITES, is_locked, try_lock};

pub struct Image {
    pub path: PathBuf,
    pub format: DiskFormat,
    /// As the guest sees it.
    pub size: u64,
    pub is_device: bool,
    pub looks_like_qcow2: bool,
}

impl Image {
    pub fn open(path: &Path, format: DiskFormat) -> Result<Self, Failure> {
        let head = Head::read(path)?;
        let qcow2 = Qcow2::parse(&head.bytes);
        let size = match (format, &qcow2) {
            (DiskFormat::Raw, _) => head.file_length,
            (DiskFormat::Qcow2, Some(qcow2)) => qcow2.size,
            (DiskFormat::Qcow2, None) => {
                return Err(Failure::bad_input(
                    "it is not a qcow2 image; if it is a raw one, set `format: raw`",
                ));
            }
        };
        Ok(Self {
            path: path.to_owned(),
            format,
            size,
            is_device: head.is_device,
            looks_like_qcow2: qcow2.is_some(),
        })
    }

    pub fn grow(&self, size: Bytes, job: &Job) -> Result<(), Failure> {
        let failed = |error| cannot("grow", &self.path, &error);
        let file = File::options().write(true).open(&self.path);
        let file = file.map_err(failed)?;
        // Any other error is a file system without locks, where QEMU has none either.
        if let Ok(false) = try_lock(&file, QEMU_USES) {
            return Err(Failure::host(format!(
                "it cannot grow to {size} while another process uses it; stop that VM first"
            )));
        }
        match self.format {
            DiskFormat::Raw => {
                // Measured again under the lock, as `set_len` would also shrink.
                if file.metadata().map_err(failed)?.len() < size.0 {
                    file.set_len(size.0).map_err(failed)?;
                }
                file.sync_all().map_err(failed)
            }
            DiskFormat::Qcow2 => {
                // qemu-img takes the locks itself, and refuses to shrink.
                drop(file);
                qemu_img::resize(&self.path, size, job)
            }
        }
    }

    pub fn is_being_written(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| is_locked(file, QEMU_WRITES))
    }
}

pub fn create(path: &Path, format: DiskFormat, size: Bytes, job: &Job) -> Result<(), Failure> {
    match format {
        DiskFormat::Raw => File::create_new(path)
            .and_then(|file| file.set_len(size.0))
            .map_err(|error| cannot("create", path, &error)),
        DiskFormat::Qcow2 => qemu_img::create(path, size, None, job),
    }
}

pub struct Head {
    pub bytes: Vec<u8>,
    pub file_length: u64,
    is_device: bool,
}

impl Head {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        Self::try_read(path).map_err(|error| cannot("read", path, &error))
    }

    fn try_read(path: &Path) -> io::Result<Self> {
        // Asked first, as opening a FIFO would block.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("not a regular file or a block device"));
        }
        let mut file = File::open(path)?;
        let mut bytes = Vec::with_capacity(header::LENGTH);
        (&file)
            .take(header::LENGTH as u64)
            .read_to_end(&mut bytes)?;
        Ok(Self {
            bytes,
            // A device's metadata has no length.
            file_length: file.seek(SeekFrom::End(0))?,
            is_device: kind.is_block_device(),
        })
    }
}

/// Holds a file as a QEMU does that writes to it.
#[cfg(test)]
pub fn hold_like_qemu(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    assert!(try_lock(&file, QEMU_WRITES).unwrap());
    file
}
