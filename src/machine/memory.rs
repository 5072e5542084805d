//! RAM and the balloon.

use super::context::Context;
use super::device::{Device, Setting};
use super::part::Part;
use crate::spec::{Bytes, VmSpec};

/// Its id, in the record and in QEMU.
pub const BALLOON: &str = "balloon";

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
        Device::built_in("ram").guest([Part::new("m", &format!("{}M", maximum.0 / Bytes::MIB))]),
        Device::built_in(BALLOON)
            .on_bus(cx, balloon)
            .live(Some(Setting::Ram { target, is_default })),
    ]
}

/// What to reserve for the VM: its maximum RAM, as Windows touches all of it before the balloon
/// works, and an estimate for QEMU, swtpm, the runner, page tables and frame buffers.
pub fn footprint(spec: &VmSpec) -> Bytes {
    let ram = spec.ram.maximum.0 / Bytes::MIB;
    let page_tables = ram.div_ceil(512);
    let overhead = 192 + 8 * u64::from(spec.cpus.maximum) + 32 * u64::from(spec.display.outputs);
    Bytes((ram + page_tables + overhead).saturating_mul(Bytes::MIB))
}
