//! The machine as a value. It is made from the spec, facts about the host and the record, and from
//! nothing else, so another process can make the very same one.
//!
//! A [`Machine`] is a board and a list of devices. Each kind of device has a file here, with a
//! function `devices` that is listed in [`KINDS`].

mod board;
mod boot;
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
pub mod recognition;
pub mod record;
pub mod resolver;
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

use std::collections::BTreeMap;

use self::board::Board;
use self::boot::Boot;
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
    boot: Boot,
}

impl Machine {
    /// Enters new devices in the record. Fails if no slot is left for one.
    pub fn new(spec: &VmSpec, host: &HostFacts, record: &mut Record) -> Result<Self, String> {
        let board = Board::new(spec);
        let former = recognition::recognise(spec, host.uuid, record).former;
        place(spec, &board, host, record, &former)?;
        let mut devices = devices(spec, &board, host, record);
        let boot = Boot::new(&Context {
            spec,
            board: &board,
            host,
            record,
        });
        boot.tell(&mut devices);
        Ok(Self {
            board,
            devices,
            boot,
        })
    }

    /// What an edited spec asks of this running machine. Its devices are made for the board that
    /// runs, so that a change which waits for a restart has no effect on them. Each that runs has
    /// the id that it has here, whatever the edit has done to its name or rank.
    pub fn edited(&self, spec: &VmSpec, host: &HostFacts, record: &Record) -> Self {
        let mut record = record.clone();
        let former = recognition::recognise(spec, host.uuid, &record).former;
        let host = &host.renamed(&former);
        // A device without a slot is new all the same.
        let _ = place(spec, &self.board, host, &mut record, &former);
        let mut devices = devices(spec, &self.board, host, &record);
        for device in &mut devices {
            if let Some(id) = former.get(&device.id) {
                device.id.clone_from(id);
            } else if former.values().any(|id| *id == device.id) {
                device.id += " (new)";
            }
        }
        self.boot.tell(&mut devices);
        Self {
            board: Board::new(spec),
            devices,
            boot: self.boot.clone(),
        }
    }

    /// The disk with the lowest `bootindex`, else the one that the VM has had longest. A guest can
    /// make UEFI prefer another.
    #[cfg_attr(not(test), expect(dead_code))]
    pub fn boot_disk(&self) -> Option<&Device> {
        self.device(self.boot.disk.as_ref()?)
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

    pub fn disks(&self) -> Vec<disk::Attached> {
        self.devices.iter().filter_map(disk::Attached::of).collect()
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
    former: &BTreeMap<DeviceId, DeviceId>,
) -> Result<(), String> {
    let on_bus = devices(spec, board, host, record).into_iter();
    let on_bus = on_bus.filter(|device| device.guest.slot.is_some());
    let mut ids: Vec<_> = on_bus.map(|device| device.id).collect();
    ids.sort_by_key(|id| !FIRST_SLOTS.contains(&id.as_str()));
    record.rename(&ids, former);
    let before = record.clone();
    record.place(&ids)?;
    record.boot = Some(boot::order(spec, &before, record));
    let nics = network::identified(&spec.networks).into_iter();
    record.note_nics(nics.map(|(id, _)| id).zip(network::traits(&spec.networks)));
    Ok(())
}
