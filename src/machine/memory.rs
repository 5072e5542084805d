//! RAM: what the guest boots with, what virtio-mem plugs above that, and the balloon below it.

use super::context::Context;
use super::device::{Device, Setting};
use super::part::Part;
use super::ram_sizes::BLOCK;
use crate::spec::Bytes;

/// Its id, in the record and in QEMU.
pub const BALLOON: &str = "balloon";
/// The id of the virtio-mem device in QEMU.
pub const PLUG: &str = "vmr-memory";
/// What QEMU calls the RAM by itself, so a guest's state fits with and without our backend.
pub const BOOT_RAM: &str = "pc.ram";

fn mebibytes(bytes: u64) -> String {
    format!("{}M", bytes / Bytes::MIB)
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let (ram, maximum) = (cx.spec.ram, cx.board.maximum_ram);
    // A lower maximum is for the next start, and must not squeeze the running guest.
    let target = match ram.asked {
        // Who asks for all of it also gets what the rounding added.
        Some(asked) if asked >= cx.board.exact_maximum_ram => Some(asked.max(maximum)),
        Some(asked) => Some(asked),
        None => ram.current.and(Some(maximum)),
    };
    let is_default = ram.asked.is_none();
    // With `deflate-on-oom` the guest would still count the balloon's pages as its own.
    let balloon = Part::device("virtio-balloon-pci")
        .set("id", BALLOON)
        .on_if("free-page-reporting", cx.revision().free_page_reporting);
    vec![
        boot_ram(cx),
        Device::built_in(BALLOON)
            .on_bus(cx, balloon)
            .live(Some(Setting::Ram { target, is_default })),
    ]
}

fn backend(cx: &Context) -> Part {
    match cx.board.has_shares {
        // virtiofsd maps it.
        true => Part::new("object", "memory-backend-memfd").set("share", true),
        false => Part::new("object", "memory-backend-ram"),
    }
}

fn boot_ram(cx: &Context) -> Device {
    let bounds = cx.board.ram_bounds();
    let size = mebibytes(bounds.boot.0);
    let most = (bounds.can_plug()).then(|| mebibytes(bounds.boot.0 + bounds.region()));
    let ram = Device::built_in("ram").guest([Part::new("m", &size).set_some("maxmem", most)]);
    let backend = match &cx.host.ram_file {
        // The guest gets a copy of each page that it writes to.
        Some(file) => Part::new("object", "memory-backend-file")
            .set("mem-path", file.as_path())
            .set("share", false)
            .set("readonly", true)
            .set("rom", false),
        None if cx.board.has_shares && !cx.host.extra_args.name_memory_backend => backend(cx),
        None if !cx.revision().is_portable || cx.host.extra_args.may_provide_ram => return ram,
        None => backend(cx),
    };
    ram.backend([
        backend.set("id", BOOT_RAM).set("size", size),
        Part::of("machine").set("memory-backend", BOOT_RAM),
    ])
}

pub(super) fn plug(cx: &Context) -> Vec<Device> {
    let bounds = cx.board.ram_bounds();
    // Without a reservation, so that what is not plugged counts against nothing on the host.
    let backend = backend(cx)
        .set("id", "plugged-ram")
        .set("size", mebibytes(bounds.region()))
        .set("reserve", false);
    let plug = Part::device("virtio-mem-pci")
        .set("id", PLUG)
        .set("memdev", "plugged-ram")
        .set("block-size", mebibytes(BLOCK));
    let device = Device::built_in("memory").backend([backend]);
    Vec::from_iter(bounds.can_plug().then(|| device.on_bus(cx, plug)))
}
