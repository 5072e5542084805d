//! Disks.

use std::ops::Range;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::bus;
pub use super::bus::device_id;
use super::context::Context;
use super::device::{Device, Entry, Setting};
use super::facts::DiskFacts;
use super::part::Part;
use super::record::DeviceId;
use crate::spec::{Bus, Disk, DiskFormat, Location, SectorSize};

pub(super) const FIELD: &str = "spec.vm.disks";

pub const FIXED_SIZE: &str = "a disk on `sata` or `nvme` cannot grow while the guest runs";

/// During a snapshot, QEMU knows a disk by its node's name with this before it.
pub const FILTER_PREFIX: &str = "vmr-filter-";
/// The longest that a write waits there for the target. Above 4, it overflows in QEMU before 9.1.
pub const WRITE_PATIENCE_SECONDS: u64 = 4;

/// Its name, else its path as written.
pub fn id(disk: &Disk) -> DeviceId {
    match &disk.name {
        Some(name) => format!("disk name {name}"),
        None => format!("disk path {}", disk.written_path),
    }
}

/// A disk of a machine, as those see it who ask QEMU about it or tell people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attached {
    /// QEMU's name for it.
    pub node: String,
    pub label: String,
    /// The file that QEMU has open.
    pub path: PathBuf,
    pub read_only: bool,
    /// QEMU's name for the device that has the `queues`.
    pub controller: String,
    pub queues: Range<u64>,
}

impl Attached {
    pub fn of(device: &Device) -> Option<Self> {
        let node = device.parts().find(|part| part.class == "blockdev")?;
        Some(Self {
            node: node.text("node-name")?.to_owned(),
            label: device.label.clone()?,
            path: node.text("file.filename")?.into(),
            controller: device.qemu_id()?.to_owned(),
            queues: bus::queues(device.guest.parts.first()?),
            read_only: node.properties.iter().any(|(key, _)| *key == "read-only"),
        })
    }
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let thread = Part::new("object", "iothread").set("id", "disk-io");
    let thread = Device::new("disk-io", FIELD).backend([thread]);
    let disks = cx.spec.disks.iter().enumerate();
    let disks = disks.map(|(index, disk)| device(cx, index, disk));
    let has_thread = !cx.spec.disks.is_empty() || cx.revision().root_ports;
    has_thread
        .then_some(thread)
        .into_iter()
        .chain(disks)
        .collect()
}

fn device(cx: &Context, index: usize, disk: &Disk) -> Device {
    let id = cx.own_id(id(disk));
    let node = &format!("disk{}", cx.number(&id, index));
    let facts = cx.host.disks.get(&id).cloned().unwrap_or_default();
    let sector = (disk.sector_size != SectorSize::Small).then(|| disk.sector_size.bytes());
    let is_nvme = disk.bus == Bus::Nvme;
    // NVMe must have a serial, and SATA's own would follow the order of the list.
    let stand_in =
        (is_nvme || disk.bus == Bus::Sata).then(|| format!("vmr-slot-{:02x}", cx.slot(&id)));
    let (controller, drive) = bus::parts(disk.bus, node, cx.queues());
    let drive = drive
        // QEMU's NVMe passes every error on to the guest.
        .set_some("werror", (!is_nvme).then(|| on_write_error(disk, &facts)))
        .set_some("logical_block_size", sector)
        .set_some("physical_block_size", sector)
        .set_some("serial", disk.name.clone().or(stand_in))
        .set_some("bootindex", disk.bootindex);
    let path = || disk.path.display().to_string();
    let label = disk.name.clone().unwrap_or_else(path);
    let fixed = Disk {
        size: None,
        ..disk.clone()
    };
    let mut device = Device::new(id, FIELD)
        .listed(label, Entry::Disk(Box::new(disk.clone())))
        .live(Some(Setting::Size(disk.size)))
        .wish("", fixed)
        .wish("", disk.source.as_ref().map(|it| digest(&it.location)))
        .backend([block_node(node, disk, &facts, cx.host.native_aio)]);
    device.guest.needs_io = bus::needs_io(disk.bus);
    match controller {
        Some(controller) => device.on_bus(cx, controller).guest([drive]),
        None => device.on_bus(cx, drive),
    }
}

/// The spec's JSON hides a URL's credentials and query, and a change to them counts too.
fn digest(source: &Location) -> Vec<u8> {
    Sha256::digest(source.expose()).to_vec()
}

/// A full volume pauses the guest, so that it loses no write. `enospc` misses a used-up quota, but
/// `stop` would pause it for good on what no retry mends: a write to a read-only disk, or a discard
/// that a device refuses.
fn on_write_error(disk: &Disk, facts: &DiskFacts) -> &'static str {
    if disk.read_only || facts.block_device {
        "enospc"
    } else {
        "stop"
    }
}

fn block_node(node: &str, disk: &Disk, facts: &DiskFacts, native_aio: bool) -> Part {
    let (path, format, block_device, direct) = match &facts.overlay {
        Some(overlay) => (overlay, DiskFormat::Qcow2, false, false),
        None => (&disk.path, disk.format, facts.block_device, facts.direct),
    };
    Part::of("blockdev")
        .set("node-name", node)
        .set("driver", format.name())
        .on_if("read-only", disk.read_only)
        .set_some("discard", (!disk.read_only).then_some("unmap"))
        .set(
            "file.driver",
            if block_device { "host_device" } else { "file" },
        )
        .set("file.filename", path.as_path())
        // On the file alone, as a backing file may lie where O_DIRECT is refused.
        .on_if("file.cache.direct", direct)
        .set_some("file.aio", (direct && native_aio).then_some("native"))
}
