//! Disks, CD drives and the cloud-init seed.

use super::options::Options;
use super::{Command, Descriptor, DiskFacts, Inputs, record};
use crate::spec::{Cdrom, Disk, DiskFormat, Location};

/// The block node of a disk, which QEMU names in I/O errors and statistics.
pub fn disk_node(index: usize) -> String {
    format!("disk{index}")
}

pub fn cdrom_id(index: usize) -> String {
    format!("cd{index}")
}

/// How people know a disk.
pub fn disk_label(disk: &Disk) -> String {
    disk.name
        .clone()
        .unwrap_or_else(|| disk.path.display().to_string())
}

/// What QEMU starts with. A URL that holds a secret is inserted over QMP instead.
pub fn first_medium(cdrom: &Cdrom) -> Option<&Location> {
    cdrom.image.as_ref().filter(|image| match image {
        Location::Path(_) => true,
        Location::Url(url) => url.expose() == url.to_string(),
    })
}

pub(super) fn add(qemu: &mut Command, inputs: &Inputs) {
    let Inputs {
        spec, host, record, ..
    } = inputs;
    if !spec.disks.is_empty() {
        qemu.option("-object", "iothread,id=disk-io");
    }
    for (index, (disk, facts)) in spec.disks.iter().zip(&host.disks).enumerate() {
        qemu.option("-blockdev", block_node(index, disk, facts, host.native_aio));
        qemu.device(
            Options::new("virtio-blk-pci")
                .set("drive", disk_node(index))
                .set("iothread", "disk-io")
                .set("num-queues", inputs.queues())
                .set("werror", on_write_error(disk, facts))
                .set_some("serial", disk.name.as_ref())
                .set_some("bootindex", disk.bootindex)
                .slot(record.slot(&record::disk_identity(disk))),
        );
    }

    if spec.cloud_init.is_some() {
        qemu.inherit(Descriptor::Seed);
        let node = Options::default()
            .set("node-name", "seed")
            .raw("driver=raw,file.driver=file");
        qemu.option(
            "-blockdev",
            node.set_some("file.filename", qemu.path_of(Descriptor::Seed)),
        );
        let device = Options::new("virtio-blk-pci,drive=seed,num-queues=1");
        qemu.device(device.slot(record.slot(record::SEED)));
    }

    for (index, cdrom) in spec.cdroms.iter().enumerate() {
        let id = cdrom_id(index);
        // Unlike `-blockdev`, `-drive` closes the image when it is taken out.
        let drive = first_medium(cdrom).map(|image| {
            let drive = format!("{id}-drive");
            let options = Options::default()
                .set("id", &drive)
                .raw("if=none,media=cdrom,format=raw");
            qemu.option(
                "-drive",
                options.set("readonly", "on").set("file", image.expose()),
            );
            drive
        });
        qemu.device(
            Options::new("ide-cd")
                .set("id", &id)
                .set("bus", format_args!("ide.{index}"))
                .set_some("drive", drive)
                .set_some("bootindex", cdrom.bootindex),
        );
    }
    if spec.cdroms.is_empty() && record.is_java_machine() {
        qemu.device(Options::new("ide-cd,bus=ide.2"));
    }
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

fn block_node(index: usize, disk: &Disk, facts: &DiskFacts, native_aio: bool) -> Options {
    let (path, format, block_device, direct) = match &facts.overlay {
        Some(overlay) => (overlay, DiskFormat::Qcow2, false, false),
        None => (&disk.path, disk.format, facts.block_device, facts.direct),
    };
    Options::default()
        .set("node-name", disk_node(index))
        .set("driver", format.name())
        .on_if("read-only", disk.read_only)
        .set_some("discard", (!disk.read_only).then_some("unmap"))
        .set(
            "file.driver",
            if block_device { "host_device" } else { "file" },
        )
        .path("file.filename", path)
        // On the file alone, as a backing file may lie where O_DIRECT is refused.
        .on_if("file.cache.direct", direct)
        .set_some("file.aio", (direct && native_aio).then_some("native"))
}
