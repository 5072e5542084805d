//! The q35 chipset with its clock and IOMMU, and the source of random numbers.

use super::context::Context;
use super::device::{Device, Setting};
use super::part::Part;

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let board = cx.board;
    let uuid = cx.host.uuid.map(|uuid| uuid.to_string());
    let machine_type = board
        .machine_type
        .as_ref()
        .or(cx.record.machine_type.as_ref());
    let machine = Part::of("machine")
        .set("type", machine_type.map_or("q35", String::as_str))
        .set("usb", false)
        .set("vmport", false)
        .set("hpet", false)
        // A core dump must not hold the guest's secrets. The guest cannot see this.
        .set("dump-guest-core", false)
        .on_if("smm", board.firmware.is_secure());
    let rtc = Part::of("rtc")
        .set("base", &board.rtc_base)
        .set("clock", &board.rtc_clock)
        .set("driftfix", "slew");
    let lost_ticks = Part::of("global").set("kvm-pit.lost_tick_policy", "delay");
    let chipset = Device::built_in("chipset")
        .guest([
            Part::of("name").set("guest", board.name.as_str()),
            Part::new(
                "uuid",
                uuid.as_deref().unwrap_or("<made at the first start>"),
            ),
            machine,
            Part::of("global").set("ICH9-LPC.disable_s3", 1),
            Part::of("global").set("ICH9-LPC.disable_s4", 1),
        ])
        .guest(cx.has_kvm().then_some(lost_ticks))
        .guest([
            rtc,
            Part::of("boot").set("menu", board.boot_menu),
            // QEMU wants the IOMMU before any PCI device.
            Part::device("intel-iommu").set("device-iotlb", true),
        ]);
    let counter = cx.spec.has_reset_counter.then_some(cx.spec.reset_counter);
    vec![chipset.live(Some(Setting::ResetCounter(counter)))]
}

pub(super) fn random_numbers(cx: &Context) -> Vec<Device> {
    let rng = Device::built_in("rng")
        .backend([Part::new("object", "rng-builtin").set("id", "entropy")])
        .on_bus(cx, Part::device("virtio-rng-pci").set("rng", "entropy"));
    vec![rng]
}
