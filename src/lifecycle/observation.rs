//! What the lifecycle has others look at, and what they see.

use std::path::{Path, PathBuf};

use crate::machine::disk::Attached;

/// A file that a running VM depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kept {
    /// A file of the data directory that is held open.
    OpenData(PathBuf),
    /// One that is written by replacing it.
    Data(PathBuf),
    ControlSocket(PathBuf),
    Disk(Attached),
}

impl Kept {
    pub fn path(&self) -> &Path {
        match self {
            Self::OpenData(path) | Self::Data(path) | Self::ControlSocket(path) => path,
            Self::Disk(disk) => &disk.path,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// With its device and inode.
    There(u64, u64),
    Gone,
    /// An error that says neither.
    Unclear,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BusyQueue {
    pub node: String,
    pub index: u64,
    /// Changes with each request that completes.
    pub completed: u64,
}

/// One that the guest can read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disc {
    /// The drive's id.
    pub drive: String,
    pub file: String,
}

/// The latest output of the guest's serial port looks like a panic of its kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PanicSign {
    pub cause: String,
    /// The kernel has said its last words.
    pub is_complete: bool,
}
