//! Disks and CDs, and where their content comes from.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::spec::quantity::Bytes;
use crate::spec::values::Url;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SectorSize {
    #[default]
    Small = 512,
    Large = 4096,
}

impl SectorSize {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub fn bytes(self) -> u32 {
        self as u32
    }
}

impl Serialize for SectorSize {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(self.bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// Also its serial in the guest.
    pub name: Option<String>,
    pub path: PathBuf,
    /// The path as written, which identifies a disk without a name.
    #[serde(skip)]
    pub written_path: String,
    pub kind: DiskKind,
    pub format: DiskFormat,
    pub bus: Bus,
    pub read_only: bool,
    pub sector_size: SectorSize,
    pub bootindex: Option<u32>,
    /// Only with [`DiskKind::File`]; a multiple of 512.
    pub size: Option<Bytes>,
    /// Only with [`DiskKind::File`].
    pub source: Option<Source>,
    /// Where the file names its path, for messages.
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bus {
    #[default]
    Virtio,
    Scsi,
    Sata,
    Nvme,
}

impl Bus {
    pub fn is_virtio(&self) -> bool {
        *self == Self::Virtio
    }

    /// QEMU's NVMe keeps its first size, and Linux drops a SATA disk whose size has changed.
    pub fn grows_live(self) -> bool {
        matches!(self, Self::Virtio | Self::Scsi)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum DiskKind {
    /// A block device or a regular file that must exist.
    HostDevice,
    /// An image file, which `size` or `source` may make.
    File,
    /// A block device from this `volumeClaimTemplate`.
    Claim(serde_json::Value),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskFormat {
    Raw,
    Qcow2,
}

impl DiskFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Source {
    pub location: Location,
    /// 64 hex digits in lower case.
    pub sha256: Option<String>,
    /// 128 of them.
    pub sha512: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Location {
    Path(PathBuf),
    Url(Url),
}

impl Location {
    /// The path, or the whole URL with its secrets.
    pub fn expose(&self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::Url(url) => url.expose().to_owned(),
        }
    }

    pub fn from_exposed(text: &str) -> Self {
        Url::parse(text).map_or_else(|_| Self::Path(text.into()), Self::Url)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
        }
    }
}

/// CD n, in list order, is on `ide.n`. There are six at most.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cdrom {
    /// `None` is an empty drive.
    pub image: Option<Location>,
    pub bootindex: Option<u32>,
    #[serde(skip)]
    pub field: String,
}
