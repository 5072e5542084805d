//! The PCIe root ports that NICs and disks are plugged into, with some to spare.
//!
//! They have no gaps, so that each one's bus keeps its number however many follow.

use super::context::Context;
use super::device::Device;
use super::part::Part;
use super::record::Record;
use super::slots::{FIRST_PORT, FIRST_SLOT_OF_PORTS, MOST_PORTS, port, port_id};

const SPARES: usize = 8;
/// Each takes 4 KiB of I/O space, and OVMF has 40 KiB in all. SeaBIOS hangs when it runs out.
pub(super) const MOST_IO_WINDOWS: usize = 8;
/// Clear of the numbers that people give their own ports.
const FIRST_CHASSIS: u32 = 128;

/// For each port that a machine with these devices has, whether it gets an I/O window.
pub(super) fn lay_out(devices: &[Device], record: &Record) -> Vec<bool> {
    if !record.revision().root_ports {
        return Vec::new();
    }
    let occupant = |slot| devices.iter().find(|it| it.guest.slot == Some(slot));
    let slots = FIRST_PORT..FIRST_PORT + MOST_PORTS;
    let highest = devices.iter().filter_map(|it| it.guest.slot).max();
    let for_disks = |slot: &u8| *slot >= record.lowest_slot_for_disks();
    let spares = slots.clone().filter(|slot| occupant(*slot).is_none());
    let last = spares.filter(for_disks).nth(SPARES - 1).unwrap_or(u8::MAX);

    let needed = devices.iter().filter(|it| it.guest.needs_io).count();
    let mut spare_windows = 0..MOST_IO_WINDOWS.saturating_sub(needed);
    let has_window = |slot| match occupant(slot) {
        Some(device) => device.guest.needs_io,
        None => spare_windows.next().is_some(),
    };
    let slots = slots.take_while(|slot| *slot <= last || Some(*slot) <= highest);
    slots.map(has_window).collect()
}

/// Whether the device can come and go while the guest runs.
pub(super) fn fits(windows: &[bool], device: &Device) -> bool {
    let port = device.guest.slot.and_then(port);
    let window = port.and_then(|port| windows.get(usize::from(port)));
    device.entry.is_some() && window.is_some_and(|window| *window || !device.guest.needs_io)
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let device = |(port, has_window): (u8, &bool)| {
        let (slot, function) = (FIRST_SLOT_OF_PORTS + port / 8, port % 8);
        let part = Part::device("pcie-root-port")
            .set("id", port_id(port))
            .set("chassis", FIRST_CHASSIS + u32::from(port))
            .set("io-reserve", if *has_window { 4096 } else { 0 })
            .on_if("multifunction", function == 0)
            .set("bus", "pcie.0")
            .set("addr", format!("{slot:#04x}.{function}"));
        Device::built_in(&port_id(port)).guest([part])
    };
    (0..).zip(&cx.board.io_windows).map(device).collect()
}
