//! What the machine boots with, its CPUs, its RAM and its watchdog.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::spec::quantity::Bytes;

/// What the firmware starts in place of a boot loader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernel {
    pub path: PathBuf,
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
}

impl Kernel {
    /// Each with its path in a manifest.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let initrd = self.initrd.iter().map(|it| ("spec.vm.kernel.initrd", it));
        [("spec.vm.kernel.path", &self.path)]
            .into_iter()
            .chain(initrd)
    }
}

/// What happens when the guest stops feeding its watchdog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watchdog {
    Reset,
    Poweroff,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Firmware {
    Bios,
    Uefi,
    #[serde(rename = "uefi-4m")]
    Uefi4m,
    Secure,
    #[serde(rename = "secure-4m")]
    Secure4m,
}

impl Firmware {
    pub fn is_secure(self) -> bool {
        matches!(self, Self::Secure | Self::Secure4m)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bios => "bios",
            Self::Uefi => "uefi",
            Self::Uefi4m => "uefi-4m",
            Self::Secure => "secure",
            Self::Secure4m => "secure-4m",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cpus {
    /// QEMU's `-cpu` value, so it may carry properties (`host,+x`).
    pub model: String,
    /// From 1 to `maximum`.
    pub current: u32,
    pub maximum: u32,
    pub topology: Option<Topology>,
    /// `current` before `maximum` caps it.
    #[serde(skip)]
    pub asked: u32,
}

/// A 0 leaves that property out of `-smp`. At least one is above 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub sockets: u32,
    pub dies: u32,
    pub cores: u32,
    pub threads: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Ram {
    /// Above 0 and at most `maximum`. `None` leaves the balloon as it is.
    pub current: Option<Bytes>,
    /// A whole number of MiB.
    pub maximum: Bytes,
    /// What the guest boots with, at most `maximum`. `None` is all of it.
    pub minimum: Option<Bytes>,
    /// `currentRam` as it is written, before `maximum` caps it.
    #[serde(skip)]
    pub asked: Option<Bytes>,
    /// `maximum` before it is rounded up.
    #[serde(skip)]
    pub exact_maximum: Bytes,
}
