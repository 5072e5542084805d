//! The NICs, disks and CD drives of a carried machine.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::machine::device::Device;
use crate::machine::facts::{HostFacts, NetworkFacts};
use crate::machine::record::DeviceId;
use crate::spec::{
    Bus, Cdrom, Disk, DiskFormat, DiskKind, Forward, Link, Location, Mac, Nic, SectorSize,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CarriedDisk {
    pub id: DeviceId,
    pub path: PathBuf,
    pub format: DiskFormat,
    pub read_only: bool,
    /// The runner knows neither its format nor its size.
    pub is_raw_argument: bool,
    pub field: String,
    pub(super) name: Option<String>,
    pub(super) written_path: String,
    #[serde(default, skip_serializing_if = "Bus::is_virtio")]
    pub(super) bus: Bus,
    has_large_sectors: bool,
    bootindex: Option<u32>,
}

impl CarriedDisk {
    pub(super) fn of_raw_argument(path: &Path) -> Self {
        Self {
            id: format!("raw argument {}", path.display()),
            path: path.to_owned(),
            format: DiskFormat::Raw,
            read_only: false,
            is_raw_argument: true,
            field: "QEMU's extra arguments".into(),
            name: None,
            written_path: String::new(),
            bus: Bus::Virtio,
            has_large_sectors: false,
            bootindex: None,
        }
    }

    pub(super) fn of(device: &Device) -> Option<Self> {
        let disk = device.disk()?.clone();
        Some(Self {
            id: device.id.clone(),
            path: disk.path,
            format: disk.format,
            read_only: disk.read_only,
            is_raw_argument: false,
            field: disk.field,
            name: disk.name,
            written_path: disk.written_path,
            bus: disk.bus,
            has_large_sectors: disk.sector_size == SectorSize::Large,
            bootindex: disk.bootindex,
        })
    }

    /// It has no `size`, so that a larger one is a live change.
    pub(super) fn entry(&self, path: &Path, own: Option<&Disk>) -> Disk {
        let own = own.filter(|own| own.path == path);
        Disk {
            name: self.name.clone(),
            path: path.to_owned(),
            written_path: self.written_path.clone(),
            kind: own.map_or(DiskKind::HostDevice, |it| it.kind.clone()),
            format: self.format,
            bus: self.bus,
            read_only: self.read_only,
            sector_size: match self.has_large_sectors {
                true => SectorSize::Large,
                false => SectorSize::Small,
            },
            bootindex: self.bootindex,
            size: None,
            source: own.and_then(|it| it.source.clone()),
            field: own.map_or(&self.field, |it| &it.field).clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CarriedNic {
    pub id: DeviceId,
    name: Option<String>,
    pub device: String,
    pub mac: Option<[u8; 6]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootindex: Option<u32>,
    pub field: String,
    pub link: CarriedLink,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum CarriedLink {
    Tap {
        bridge: String,
        mtu: Option<u32>,
        bridge_mtu: Option<u32>,
        has_queues: bool,
    },
    User {
        net: Option<String>,
        restrict: bool,
        guest_address: Option<Ipv4Addr>,
        /// Only for a copy that has no spec of its own.
        #[serde(default)]
        forwards: Vec<Forward>,
    },
    Pod,
}

impl CarriedNic {
    pub fn of(device: &Device, host: &HostFacts) -> Option<Self> {
        let nic = device.nic()?.clone();
        let link = match nic.link {
            Link::Pod {} => CarriedLink::Pod,
            Link::Tap { bridge, mtu } => CarriedLink::Tap {
                bridge,
                mtu,
                bridge_mtu: host.networks.get(&device.id).and_then(|it| it.bridge_mtu),
                has_queues: device.parts().any(|it| it.number("vectors").is_some()),
            },
            Link::User {
                net,
                restrict,
                guest_address,
                forwards,
            } => CarriedLink::User {
                net,
                restrict,
                guest_address,
                forwards,
            },
        };
        Some(Self {
            id: device.id.clone(),
            name: nic.name,
            device: nic.device,
            mac: nic.mac.map(|it| it.0),
            bootindex: nic.bootindex,
            field: nic.field,
            link,
        })
    }

    /// The bridge and the forwards are the host's business, and so come from its `own` entry.
    pub fn entry(&self, own: Option<&Nic>) -> Nic {
        let own_link = own.map(|it| it.link.clone());
        let link = match self.link.clone() {
            CarriedLink::Pod => Link::Pod {},
            CarriedLink::Tap { bridge, mtu, .. } => Link::Tap {
                bridge: match own_link {
                    Some(Link::Tap { bridge, .. }) => bridge,
                    _ => bridge,
                },
                mtu,
            },
            CarriedLink::User {
                net,
                restrict,
                guest_address,
                ..
            } => Link::User {
                forwards: match own_link {
                    Some(Link::User { forwards, .. }) => forwards,
                    _ => Vec::new(),
                },
                net,
                restrict,
                guest_address,
            },
        };
        Nic {
            name: self.name.clone(),
            device: self.device.clone(),
            mac: self.mac.map(Mac),
            bootindex: self.bootindex,
            link,
            field: own.map_or(&self.field, |it| &it.field).clone(),
        }
    }

    pub fn correct(&self, facts: &mut NetworkFacts) -> Result<(), String> {
        if let CarriedLink::Tap {
            bridge_mtu,
            has_queues,
            ..
        } = self.link
        {
            if has_queues && !facts.own_tap {
                return Err(format!(
                    "the guest's NIC ({}) has several queues, which QEMU's bridge helper cannot \
                     make; run as root or with CAP_NET_ADMIN",
                    self.field
                ));
            }
            (facts.bridge_mtu, facts.own_tap) = (bridge_mtu, has_queues);
        }
        Ok(())
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CarriedCdrom {
    pub image: Option<String>,
    bootindex: Option<u32>,
    field: String,
}

/// A URL may hold secrets.
impl std::fmt::Debug for CarriedCdrom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CarriedCdrom").finish_non_exhaustive()
    }
}

impl CarriedCdrom {
    pub fn of(drive: &Cdrom, disc: &Option<Location>) -> Self {
        Self {
            image: disc.as_ref().map(Location::expose),
            bootindex: drive.bootindex,
            field: drive.field.clone(),
        }
    }

    pub fn entry(&self, exists: impl Fn(&Location) -> bool) -> Cdrom {
        Cdrom {
            image: (self.image.as_deref().map(Location::from_exposed)).filter(exists),
            bootindex: self.bootindex,
            field: self.field.clone(),
        }
    }
}
