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
    // KVM's own interrupt controller cannot sit behind an IOMMU.
    let splits_irqchip = cx.has_kvm() && remaps_interrupts(cx);
    let machine = Part::of("machine")
        .set("type", machine_type.map_or("q35", String::as_str))
        .set("usb", false)
        .set("vmport", false)
        .set("hpet", false)
        // A core dump must not hold the guest's secrets. The guest cannot see this.
        .set("dump-guest-core", false)
        .on_if("smm", board.firmware.is_secure())
        .set_some("kernel-irqchip", splits_irqchip.then_some("split"));
    let rtc = Part::of("rtc")
        .set("base", &board.rtc_base)
        .set("clock", &board.rtc_clock)
        .set("driftfix", "slew");
    let lost_ticks = Part::of("global").set("kvm-pit.lost_tick_policy", "delay");
    // It tells the guest when it has become a copy of itself.
    let generation = Part::device("vmgenid").set("id", "vmr-vmgenid");
    let has_generation = cx.revision().is_portable && !cx.host.extra_args.adds_vmgenid;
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
        .guest((cx.has_kvm() && !splits_irqchip).then_some(lost_ticks))
        .guest([rtc, Part::of("boot").set("menu", board.boot_menu)])
        // QEMU wants the IOMMU before any PCI device.
        .guest((board.iommu || board.needs_x2apic).then(|| iommu(cx)))
        .guest(has_generation.then_some(generation));
    let counter = cx.spec.has_reset_counter.then_some(cx.spec.reset_counter);
    vec![chipset.live(Some(Setting::ResetCounter(counter)))]
}

/// Under TCG only where it must: Linux then panics if QEMU is held up while it checks its timer.
fn remaps_interrupts(cx: &Context) -> bool {
    !cx.revision().plain_iommu && (cx.board.needs_x2apic || (cx.board.iommu && cx.has_kvm()))
}

fn iommu(cx: &Context) -> Part {
    let iommu = Part::device("intel-iommu").set("device-iotlb", true);
    // A device of the host needs `caching-mode`.
    if cx.revision().plain_iommu {
        return iommu.on_if("caching-mode", cx.board.has_vfio);
    }
    iommu
        .set("id", "vmr-iommu")
        .set("caching-mode", true)
        .set("intremap", remaps_interrupts(cx))
        .on_if("eim", cx.board.needs_x2apic)
}

pub(super) fn random_numbers(cx: &Context) -> Vec<Device> {
    let rng = Device::built_in("rng")
        .backend([Part::new("object", "rng-builtin").set("id", "entropy")])
        .on_bus(cx, Part::device("virtio-rng-pci").set("rng", "entropy"));
    vec![rng]
}
