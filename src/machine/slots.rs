//! Where a PCI device sits. A slot below 0x20 is that of the root bus, and each from there on
//! stands for a root port.

use std::ops::RangeInclusive;

/// Slot 0 is the host bridge, and 0x1f the chipset.
pub(super) const ROOT_BUS: RangeInclusive<u8> = 0x01..=0x1e;
pub(super) const FIRST_PORT: u8 = 0x20;
pub(super) const MOST_PORTS: u8 = 80;
/// The ports fill the root bus from here, eight to a slot. Raw arguments seldom name these.
pub const FIRST_SLOT_OF_PORTS: u8 = 0x15;

pub(super) fn port(slot: u8) -> Option<u8> {
    slot.checked_sub(FIRST_PORT)
}

pub(super) fn port_id(port: u8) -> String {
    format!("vmr-port{port}")
}

/// As `lspci` has it. Firmware numbers the buses in the order of their ports.
pub(super) fn address(slot: u8) -> String {
    match port(slot) {
        Some(port) => format!("{:02x}:00.0", port + 1),
        None => format!("00:{slot:02x}.0"),
    }
}
