//! What the guest sees of a disk.
//!
//! Each disk has a controller of its own, in the disk's slot. So on every bus it keeps its address
//! whatever else comes or goes, and the chipset's SATA ports are left to the CD drives.

use std::ops::Range;

use super::part::Part;
use crate::spec::Bus;

/// Those before them are for control and for events.
const FIRST_SCSI_QUEUE: u64 = 2;

/// With a prefix, as a device in `extraArgs` may well be called `disk0`.
pub fn device_id(node: &str) -> String {
    format!("vmr-{node}")
}

/// The controller, unless the drive is its own, and the drive.
pub(super) fn parts(bus: Bus, node: &str, queues: u32) -> (Option<Part>, Part) {
    let controller_id = format!("{}-controller", device_id(node));
    let controller = |driver| Part::device(driver).set("id", &controller_id);
    let drive = |driver| {
        Part::device(driver)
            .set("id", device_id(node))
            .set("drive", node)
    };
    let behind_it = |driver| drive(driver).set("bus", format!("{controller_id}.0"));
    match bus {
        Bus::Virtio => {
            let drive = drive("virtio-blk-pci").set("iothread", "disk-io");
            (None, drive.set("num-queues", queues))
        }
        Bus::Scsi => (
            Some(controller("virtio-scsi-pci").set("num_queues", queues)),
            behind_it("scsi-hd").set("scsi-id", 0).set("lun", 0),
        ),
        Bus::Sata => (Some(controller("ich9-ahci")), behind_it("ide-hd")),
        Bus::Nvme => (None, drive("nvme")),
    }
}

pub(super) fn needs_io(bus: Bus) -> bool {
    bus == Bus::Sata
}

/// The virtio queues in which this controller holds a disk's requests. Other kinds have none.
pub(super) fn queues(controller: &Part) -> Range<u64> {
    match controller.number("num_queues") {
        Some(count) => FIRST_SCSI_QUEUE..FIRST_SCSI_QUEUE + count,
        None => 0..controller.number("num-queues").unwrap_or_default(),
    }
}
