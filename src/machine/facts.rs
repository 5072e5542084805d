//! What a machine needs to know about the host.

use std::collections::BTreeMap;
use std::path::PathBuf;

use uuid::Uuid;

use super::record::DeviceId;
use super::resolver::Search;
use crate::spec::{Bytes, Claim, Forward, UsbId, Vfio};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

#[derive(Clone, Debug)]
pub struct HostFacts {
    pub qemu: PathBuf,
    pub swtpm: PathBuf,
    pub accelerator: Accelerator,
    pub data_dir: PathBuf,
    /// `None` until a first start has generated it.
    pub uuid: Option<Uuid>,
    /// `None` is BIOS.
    pub firmware_code: Option<PathBuf>,
    /// This start makes the UEFI variables, so they hold no boot order.
    pub fresh_variables: bool,
    pub disks: BTreeMap<DeviceId, DiskFacts>,
    pub networks: BTreeMap<DeviceId, NetworkFacts>,
    /// The command line of each share's virtiofsd, by the share's name.
    pub shares: BTreeMap<String, Vec<String>>,
    pub claims: Allocations,
    /// For each USB device of the spec, the one that is plugged in.
    pub usb: Vec<Option<UsbNode>>,
    pub spice_port: Option<u16>,
    pub vnc_port: Option<u16>,
    /// The host has IPv6, and no IPv4 address but 127.0.0.1.
    pub lacks_ipv4: bool,
    pub native_aio: bool,
    /// Of the runner's cgroup.
    pub memory_limit: Option<Bytes>,
    /// Has the content of the boot RAM, which other guests may share.
    pub ram_file: Option<PathBuf>,
    pub extra_args: ExtraArgs,
}

pub type Allocations = BTreeMap<Claim, Vec<Vfio>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsbNode {
    pub id: UsbId,
    pub path: PathBuf,
    /// A device that comes back may get the same path.
    pub inode: u64,
}

/// What the user's own arguments for QEMU take out of our hands.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExtraArgs {
    pub may_provide_ram: bool,
    pub name_memory_backend: bool,
    pub sets_boot_order: bool,
    pub adds_vmgenid: bool,
    /// A VNC server of ours could take the place of theirs, and goes with no OpenGL.
    pub choose_display: bool,
    /// They add a disk that would come before those behind ports, or take the ports' slots.
    pub count_on_flat_bus: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiskFacts {
    pub block_device: bool,
    /// The file system takes O_DIRECT.
    pub direct: bool,
    /// A throw-away qcow2 file to use in place of the disk.
    pub overlay: Option<PathBuf>,
    /// As the guest sees it.
    pub size: u64,
    /// Nothing can boot from it yet. It is looked at only where that matters.
    pub is_blank: bool,
    /// What O_DIRECT needs the length of a raw file to be a multiple of.
    pub alignment: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkFacts {
    pub bridge_mtu: Option<u32>,
    /// The runner may make the tap itself. QEMU's bridge helper makes single-queue taps only.
    pub own_tap: bool,
    pub vhost_net: bool,
    /// With the ports that were found free.
    pub forwards: Vec<Forward>,
    pub search: Search,
    /// The command line, for a NIC with the pod's address.
    pub passt: Vec<String>,
}
