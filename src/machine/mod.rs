//! The machine as a value. It is made from the spec, facts about the host and the record, and from
//! nothing else, so another process can make the very same one.
//!
//! A [`Machine`] is a board and a list of devices. Each kind of device has a file here, with a
//! function `devices` that is listed in [`KINDS`].

mod board;
pub mod cdrom;
mod chipset;
mod context;
pub mod cpus;
mod device;
pub mod diff;
pub mod disk;
pub mod display;
mod drives;
pub mod facts;
pub mod firmware;
pub mod java;
pub mod memory;
pub mod network;
mod part;
pub mod ports;
pub mod record;
mod revision;
pub mod seed;
mod summary;
#[cfg(test)]
pub mod tests;
mod tpm;
pub mod variables;

pub use device::Setting;
pub use part::{Channel, Descriptor, Part, Value};
pub use record::DeviceId;
pub use summary::summary;

use self::board::Board;
use self::context::Context;
use self::device::Device;
use self::facts::HostFacts;
use self::record::Record;
use crate::spec::VmSpec;

/// Every kind of device, in the order in which QEMU creates them.
const KINDS: &[fn(&Context) -> Vec<Device>] = &[
    chipset::devices,
    cpus::devices,
    memory::devices,
    firmware::devices,
    ports::devices,
    chipset::random_numbers,
    tpm::devices,
    display::devices,
    network::devices,
    disk::devices,
    seed::devices,
    cdrom::devices,
];

/// New devices take their slots in the order above, but these go first, as under the Java runner.
const FIRST_SLOTS: [&str; 3] = [memory::BALLOON, ports::BUS, display::USB];

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub board: Board,
    pub devices: Vec<Device>,
}

impl Machine {
    /// Enters new devices in the record. Fails if no slot is left for one.
    pub fn new(spec: &VmSpec, host: &HostFacts, record: &mut Record) -> Result<Self, String> {
        let board = Board::new(spec);
        place(spec, &board, host, record)?;
        let devices = devices(spec, &board, host, record);
        Ok(Self { board, devices })
    }

    /// What an edited spec asks of this running machine. Its devices are made for the board that
    /// runs, so that a change which waits for a restart has no effect on them.
    pub fn edited(&self, spec: &VmSpec, host: &HostFacts, record: &Record) -> Self {
        let mut record = record.clone();
        // A device without a slot is new all the same.
        let _ = place(spec, &self.board, host, &mut record);
        Self {
            board: Board::new(spec),
            devices: devices(spec, &self.board, host, &record),
        }
    }

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == *id)
    }

    /// Notes that a live step has been taken.
    pub fn set(&mut self, id: &DeviceId, setting: &Setting) {
        for device in self.devices.iter_mut().filter(|device| device.id == *id) {
            device.setting = Some(setting.clone());
        }
    }

    /// The block node of each disk, by which QEMU names it, and the name by which people know it.
    pub fn disks(&self) -> impl Iterator<Item = (&str, &str)> {
        let devices = self.devices.iter();
        devices.filter_map(|device| Some((device.block_node()?, device.label.as_deref()?)))
    }
}

fn devices(spec: &VmSpec, board: &Board, host: &HostFacts, record: &Record) -> Vec<Device> {
    let context = Context {
        spec,
        board,
        host,
        record,
    };
    KINDS.iter().flat_map(|kind| kind(&context)).collect()
}

fn place(
    spec: &VmSpec,
    board: &Board,
    host: &HostFacts,
    record: &mut Record,
) -> Result<(), String> {
    let on_bus = devices(spec, board, host, record).into_iter();
    let on_bus = on_bus.filter(|device| device.guest.slot.is_some());
    let mut ids: Vec<_> = on_bus.map(|device| device.id).collect();
    ids.sort_by_key(|id| !FIRST_SLOTS.contains(&id.as_str()));
    record.place(&ids)
}
