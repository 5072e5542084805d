//! The watchdog. The chipset has one too, but before machine type 8.0 that one never fires.

use super::context::Context;
use super::device::Device;
use super::part::Part;
use crate::spec::Watchdog;

pub(super) const WATCHDOG: &str = "watchdog";

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let device = |action| {
        let action = match action {
            Watchdog::Reset => "reset",
            // QEMU's own `poweroff` closes no disk, so the runner ends the paused QEMU itself.
            Watchdog::Poweroff => "pause",
            Watchdog::None => "none",
        };
        Device::new(WATCHDOG, "spec.vm.watchdog")
            .backend([Part::of("action").set("watchdog", action)])
            .on_bus(cx, Part::device("i6300esb"))
    };
    cx.spec.watchdog.map(device).into_iter().collect()
}
