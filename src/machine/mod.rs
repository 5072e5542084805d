//! The machine as a value. It is made from the spec, facts about the host and the record, and from
//! nothing else, so another process can make the very same one.
//!
//! A [`Machine`] is a board and a list of devices. Each kind of device has a file here, with a
//! function `devices` that is listed in [`KINDS`].

pub mod blockers;
mod board;
mod boot;
mod bus;
pub mod carried;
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
pub mod kernel;
pub mod memory;
pub mod network;
mod part;
pub mod passt;
pub mod passthrough;
mod placement;
pub mod ports;
pub mod ram_sizes;
pub mod recognition;
pub mod record;
pub mod resolver;
mod revision;
mod root_ports;
pub mod seed;
pub mod share;
mod slots;
mod summary;
#[cfg(test)]
pub mod tests;
mod tpm;
pub mod variables;
mod watchdog;

pub use device::{Device, Entry, HelperCommand, Setting};
pub use part::{Channel, Descriptor, Part, Value};
pub use placement::rename_keys;
pub use record::DeviceId;
pub use slots::FIRST_SLOT_OF_PORTS;
pub use summary::summary;

use std::collections::BTreeMap;

use self::board::Board;
use self::boot::Boot;
use self::context::Context;
use self::facts::HostFacts;
use self::record::Record;
use crate::spec::VmSpec;

/// Every kind of device, in the order in which QEMU creates them.
const KINDS: &[fn(&Context) -> Vec<Device>] = &[
    chipset::devices,
    cpus::devices,
    memory::devices,
    firmware::devices,
    kernel::devices,
    ports::devices,
    chipset::random_numbers,
    tpm::devices,
    display::devices,
    memory::plug,
    root_ports::devices,
    network::devices,
    disk::devices,
    seed::devices,
    cdrom::devices,
    share::devices,
    passthrough::devices,
    watchdog::devices,
];

/// New devices take their slots in the order above, but these go first, as under the Java runner.
const FIRST_SLOTS: [&str; 3] = [memory::BALLOON, ports::BUS, display::USB];

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub board: Board,
    pub devices: Vec<Device>,
    /// With every one of the devices.
    pub record: Record,
    boot: Boot,
    user_networks_gone: u32,
}

/// The record of a VM that has none. `is_flat` is whether it is known to need all on the root bus.
pub fn first_record(spec: &VmSpec, is_flat: bool) -> Record {
    // The manager's VMs may go back to the Java runner, and must find their devices in place.
    let stays_flat = is_flat || spec.directories.data_in_home;
    let fits_latest = !stays_flat && io_windows_needed(spec) <= root_ports::MOST_IO_WINDOWS;
    let default = if fits_latest {
        &revision::LATEST
    } else {
        &revision::FLAT
    };
    Record::new(spec.hardware_revision.unwrap_or(default.number))
}

impl Machine {
    /// Enters new devices in the record. Fails if the spec does not fit the VM's revision.
    pub fn new(spec: &VmSpec, host: &HostFacts, record: &mut Record) -> Result<Self, String> {
        let revision = record.revision_after(spec.hardware_revision);
        check_fit(spec, revision)?;
        let mut board = Board::new(spec, record);
        if revision != record.revision() {
            // First as it was, so that each device is recognised. What does not fit comes after.
            let _ = place(spec, &board, host, record);
            record.move_up(revision, host.uuid);
            board = Board::new(spec, record);
        }
        place(spec, &board, host, record)?;
        let own_ids = &BTreeMap::new();
        let without_ports = devices(spec, &board, host, record, own_ids);
        board.io_windows = root_ports::lay_out(&without_ports, record);
        let mut devices = devices(spec, &board, host, record, own_ids);
        let boot = Boot::new(&Context {
            spec,
            board: &board,
            host,
            record,
            own_ids,
        });
        boot.tell(&mut devices);
        Ok(Self {
            board,
            devices,
            record: record.clone(),
            boot,
            user_networks_gone: 0,
        })
    }

    /// Fails if the next start would refuse this spec.
    pub fn check_edit(&self, spec: &VmSpec, host: &HostFacts) -> Result<(), String> {
        Self::new(spec, host, &mut self.record.clone()).map(drop)
    }

    /// What an edited spec asks of this running machine. Its devices are made for the board that
    /// runs, so that a change which waits for a restart has no effect on them. Each that runs has
    /// the id that it has here, whatever the edit has done to its name or rank, and no new one
    /// has the slot of one that runs.
    pub fn edited(&self, spec: &VmSpec, host: &HostFacts) -> Self {
        let mut record = self.record.clone();
        let mut own_ids = recognition::recognise(spec, host.uuid, &record).former;
        let nics = network::identified(&spec.networks).into_iter();
        let nics: Vec<_> = nics.map(|(id, _)| id).collect();
        for id in &nics {
            let mut unused = id.clone();
            while record.slot(&unused).is_some() {
                unused += " (new)";
            }
            own_ids.entry(id.clone()).or_insert(unused);
        }
        let wanted = devices(spec, &self.board, host, &record, &own_ids);
        let ports = u8::try_from(self.board.io_windows.len()).unwrap_or_default();
        // A device without a slot is new all the same.
        let all = on_bus(self.devices.iter().chain(&wanted));
        for device in wanted.iter().filter(|it| it.guest.needs_io) {
            if self.device(&device.id).is_none() {
                record.place_at_window(&device.id, &all, &self.board.io_windows);
            }
        }
        let _ = record.place(&all, ports);
        let nics = nics.iter().filter_map(|id| own_ids.get(id).cloned());
        record.note_nics(nics.zip(network::traits(&spec.networks)));
        let mut devices = devices(spec, &self.board, host, &record, &own_ids);
        self.boot.tell(&mut devices);
        Self {
            board: Board::new(spec, &record),
            devices,
            record,
            boot: self.boot.clone(),
            user_networks_gone: self.user_networks_gone,
        }
    }

    /// The one that the VM was started from, or one with the lowest `bootindex` now. A guest can
    /// make UEFI prefer another.
    pub fn boots_from(&self, device: &Device) -> bool {
        let index = |device: &Device| device.disk()?.bootindex;
        let lowest = self.devices.iter().filter_map(index).min();
        self.boot.disk.as_ref() == Some(&device.id) || (lowest.is_some() && index(device) == lowest)
    }

    /// Notes that the firmware has been through its boot order.
    pub fn has_booted(&mut self) {
        if self.devices.iter().any(|it| it.id == kernel::KERNEL) {
            return;
        }
        self.record
            .boot
            .iter_mut()
            .for_each(|it| it.has_moved = false);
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

    /// Takes over a device of the machine that is `wanted`, which comes from [`Self::edited`].
    pub fn attach(&mut self, id: &DeviceId, wanted: &Self) {
        self.record.enter(id, &wanted.record);
        let Some(device) = wanted.device(id) else {
            return;
        };
        // Disks keep the spec's order, by which a restore may pair them, whichever is ready first.
        // A saved guest needs its user networks in the order in which they came.
        let later = wanted.devices.iter().skip_while(|it| it.id != *id);
        let later = Vec::from_iter(later.filter(|it| it.disk().is_some()).map(|it| &it.id));
        let next = (self.devices.iter()).position(|it| later.contains(&&it.id));
        let place = next.filter(|_| device.disk().is_some());
        (self.devices).insert(place.unwrap_or(self.devices.len()), device.clone());
    }

    /// It keeps its entry in the record until another device takes its slot.
    pub fn detach(&mut self, id: &DeviceId) {
        let gone = self
            .devices
            .extract_if(.., |device| device.id == *id)
            .next();
        let address = gone.and_then(|it| network::guest_address(it.nic()?));
        self.user_networks_gone += u32::from(address.is_some());
    }

    pub fn disks(&self) -> Vec<disk::Attached> {
        self.devices.iter().filter_map(disk::Attached::of).collect()
    }
}

/// At the next start.
pub fn has_iommu(spec: &VmSpec, record: &Record) -> bool {
    let revision = record.revision_after(spec.hardware_revision);
    spec.iommu.unwrap_or(revision.plain_iommu) || spec.cpus.needs_x2apic()
}

fn io_windows_needed(spec: &VmSpec) -> usize {
    let nics = spec.networks.iter();
    let disks = spec.disks.iter().filter(|disk| bus::needs_io(disk.bus));
    nics.filter(|nic| network::needs_io(nic)).count() + disks.count()
}

fn check_fit(spec: &VmSpec, revision: &revision::Revision) -> Result<(), String> {
    let needs_latest = |what: &str| {
        Err(format!(
            "{what} needs hardware revision {}, and this VM has {}; set `hardwareRevision: {0}`",
            revision::LATEST.number,
            revision.number
        ))
    };
    let most = root_ports::MOST_IO_WINDOWS;
    if spec.ram.minimum.is_some() && !revision.virtio_mem {
        needs_latest("spec.vm.minimumRam")
    } else if spec.cpus.maximum > u8::MAX.into() && revision.plain_iommu {
        needs_latest("a maximum of more than 255 CPUs")
    } else if spec.cpus.needs_x2apic() && spec.iommu == Some(false) {
        Err("so many CPUs need an IOMMU; remove spec.vm.iommu, or lower maximumCpus".into())
    } else if revision.root_ports && io_windows_needed(spec) > most {
        Err(format!(
            "at most {most} NICs can have another `device` than virtio-net (spec.vm.networks), less \
             one for each `sata` disk, as each takes some of the machine's I/O space; make the \
             others virtio-net, or give the disks another `bus`"
        ))
    } else {
        Ok(())
    }
}

fn devices(
    spec: &VmSpec,
    board: &Board,
    host: &HostFacts,
    record: &Record,
    own_ids: &BTreeMap<DeviceId, DeviceId>,
) -> Vec<Device> {
    let context = Context {
        spec,
        board,
        host,
        record,
        own_ids,
    };
    let mut devices: Vec<_> = KINDS.iter().flat_map(|kind| kind(&context)).collect();
    if record.revision().is_portable {
        devices.iter_mut().for_each(Device::name_parts);
    }
    devices
}

/// In the order in which they get their slots.
fn on_bus<'a>(devices: impl Iterator<Item = &'a Device>) -> Vec<DeviceId> {
    let on_bus = devices.filter(|device| device.guest.slot.is_some());
    let mut ids: Vec<_> = on_bus.map(|device| device.id.clone()).collect();
    ids.sort_by_key(|id| !FIRST_SLOTS.contains(&id.as_str()));
    ids
}

fn place(
    spec: &VmSpec,
    board: &Board,
    host: &HostFacts,
    record: &mut Record,
) -> Result<(), String> {
    let former = recognition::recognise(spec, host.uuid, record).former;
    let ids = on_bus(devices(spec, board, host, record, &BTreeMap::new()).iter());
    record.rename(&ids, &former);
    // No NIC on a port would take its slot, and it must not come back when the last one goes.
    if record.revision().root_ports && !spec.networks.is_empty() {
        record.slots.remove(network::DEFAULT_NIC);
    }
    let before = record.clone();
    let placed = record.place(&ids, slots::MOST_PORTS);
    record.boot = Some(boot::order(spec, host, &before, record));
    let nics = network::identified(&spec.networks).into_iter();
    record.note_nics(nics.map(|(id, _)| id).zip(network::traits(&spec.networks)));
    placed
}
