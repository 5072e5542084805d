//! Gives devices their slots and numbers in the record.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::network::{DEFAULT_NIC, default_mac};
use super::record::{DeviceId, NicTraits, Record};
use super::revision::Revision;
use super::seed::SEED;
use super::slots::{self, FIRST_PORT, FIRST_SLOT_OF_PORTS, MOST_PORTS, ROOT_BUS};
use super::watchdog::WATCHDOG;

/// Those that are numbered together.
fn family(id: &str) -> Option<&str> {
    match id.split_once(' ') {
        Some((kind @ ("nic" | "disk"), _)) => Some(kind),
        _ => (id == DEFAULT_NIC).then_some("nic"),
    }
}

fn is_disk(id: &str) -> bool {
    family(id) == Some("disk") || id == SEED
}

fn takes_port(id: &str) -> bool {
    is_disk(id)
        || ["nic ", "share ", "host "]
            .iter()
            .any(|it| id.starts_with(it))
}

impl Record {
    /// Moves each entry to the id that its device has in a spec with these `devices`.
    pub(super) fn rename(&mut self, devices: &[DeviceId], former: &BTreeMap<DeviceId, DeviceId>) {
        let mut ids = BTreeMap::new();
        for (id, slot) in &self.slots {
            if let Some((new, _)) = former.iter().find(|(_, old)| *old == id) {
                ids.insert(id.clone(), new.clone());
            } else if id.starts_with("nic ") && devices.contains(id) {
                ids.insert(id.clone(), format!("nic that left slot {slot}"));
            }
        }
        rename_keys(&mut self.slots, &ids);
        rename_keys(&mut self.numbers, &ids);
        rename_keys(&mut self.macs, &ids);
        rename_keys(&mut self.nics, &ids);
    }

    pub(super) fn note_nics(&mut self, present: impl Iterator<Item = (DeviceId, NicTraits)>) {
        self.nics.values_mut().for_each(|nic| nic.position = None);
        self.nics.extend(present);
        self.nics.retain(|id, _| self.slots.contains_key(id));
    }

    /// Gives each new device the lowest free slot, and moves no other. The machine has so many
    /// `ports`. A device for which none is left does not keep the others from getting theirs.
    pub(super) fn place(&mut self, devices: &[DeviceId], ports: u8) -> Result<(), String> {
        let exists = |slot: u8| slots::port(slot).is_none_or(|port| port < ports);
        (self.slots).retain(|id, slot| exists(*slot) || !devices.contains(id));
        let mut result = Ok(());
        for device in devices {
            match self
                .slot(device)
                .or_else(|| self.free_slot(device, devices, ports))
            {
                Some(slot) => self.give_slot(device, slot),
                None => result = Err(self.no_slot_for(device)),
            }
            if self.revision().root_ports && !self.numbers.contains_key(device) {
                let kin = devices.iter().filter(|it| family(it) == family(device));
                let used: Vec<_> = kin.filter_map(|it| self.numbers.get(it)).collect();
                let number = (0..).find(|number| !used.contains(&number));
                self.give_number(device, number.filter(|_| family(device).is_some()));
            }
        }
        self.numbers.retain(|id, _| self.slots.contains_key(id));
        result
    }

    /// For a device that is new to a running machine, and needs one of these I/O `windows`.
    pub(super) fn place_at_window(
        &mut self,
        device: &DeviceId,
        all: &[DeviceId],
        windows: &[bool],
    ) {
        let is_free = |slot: &u8| all.iter().all(|it| self.slot(it) != Some(*slot));
        let ports = (FIRST_PORT..).zip(windows).filter(|(_, window)| **window);
        let free = ports.map(|(slot, _)| slot).find(is_free);
        let port = self.slot(device).and_then(slots::port);
        let has_window = port.is_some_and(|it| windows.get(usize::from(it)) == Some(&true));
        if let (false, Some(slot)) = (has_window, free) {
            self.give_slot(device, slot);
        }
    }

    fn free_slot(&self, device: &str, present: &[DeviceId], ports: u8) -> Option<u8> {
        let used: Vec<u8> = present.iter().filter_map(|it| self.slot(it)).collect();
        let is_free = |slot: &u8| !used.contains(slot);
        // A raw `-device` without an address has the lowest free slot, and must keep it.
        let highest = (*ROOT_BUS.start()..FIRST_SLOT_OF_PORTS).rfind(is_free);
        if device == WATCHDOG && highest.is_some() {
            return highest;
        }
        if !self.revision().root_ports {
            return ROOT_BUS.into_iter().find(is_free);
        }
        if !takes_port(device) {
            return (*ROOT_BUS.start()..FIRST_SLOT_OF_PORTS).find(is_free);
        }
        let mut free = (FIRST_PORT..FIRST_PORT + ports).filter(is_free);
        let suits = |slot: &u8| !is_disk(device) || *slot >= self.lowest_slot_for_disks();
        let last_resort = free.clone().next().filter(|_| ports == MOST_PORTS);
        free.find(suits).or(last_resort)
    }

    /// One before the boot disk would take its name in the guest, and its number in UEFI's menu.
    pub(super) fn lowest_slot_for_disks(&self) -> u8 {
        let boot_disk = self.boot.as_ref().and_then(|order| order.last_booted);
        boot_disk.unwrap_or_default()
    }

    fn no_slot_for(&self, device: &str) -> String {
        let more = match self.revision().root_ports {
            true => "",
            false => ", or set `hardwareRevision: 2`, which has more",
        };
        format!("no PCI slot is left for {device}; remove a network or a disk{more}")
    }

    fn give_slot(&mut self, device: &DeviceId, slot: u8) {
        // As a derived address would, QEMU's stays with the slot when a NIC changes bridge.
        let departed = self.slots.extract_if(.., |_, other| *other == slot).next();
        if let Some(mac) = departed.and_then(|(identity, _)| self.macs.remove(&identity)) {
            self.macs.insert(device.clone(), mac);
        }
        self.slots.insert(device.clone(), slot);
    }

    fn give_number(&mut self, device: &DeviceId, number: Option<u32>) {
        if let Some(number) = number {
            (self.numbers).retain(|id, other| (family(id), *other) != (family(device), number));
            self.numbers.insert(device.clone(), number);
        }
    }

    /// Takes over one device from a copy in which it was `placed`. A new disk gets its place in
    /// the boot order at the next start, as if it had come then.
    pub(super) fn enter(&mut self, device: &DeviceId, placed: &Self) {
        let Some(slot) = placed.slot(device) else {
            return;
        };
        let had = self.slot(device);
        if let Some(order) = self.boot.as_mut().filter(|_| had != Some(slot)) {
            (order.slots).retain(|other| *other != slot && Some(*other) != had);
        }
        self.give_slot(device, slot);
        self.give_number(device, placed.numbers.get(device).copied());
        self.nics
            .extend((placed.nics.get(device)).map(|it| (device.clone(), it.clone())));
        self.nics.retain(|id, _| self.slots.contains_key(id));
        self.numbers.retain(|id, _| self.slots.contains_key(id));
    }

    /// NICs and disks keep their order and their MACs.
    pub(super) fn move_up(&mut self, to: &Revision, uuid: Option<Uuid>) {
        if to.root_ports && !self.revision().root_ports {
            let moving = self.slots.iter().filter(|(id, _)| takes_port(id));
            let moving: BTreeMap<_, _> = moving.map(|(id, slot)| (*slot, id.clone())).collect();
            let ports: BTreeMap<_, _> = moving.keys().copied().zip(FIRST_PORT..).collect();
            for (id, port) in moving.into_values().zip(FIRST_PORT..) {
                let mac = default_mac(&id, uuid, self).filter(|_| family(&id) == Some("nic"));
                self.macs.extend(mac.map(|mac| (id.clone(), mac)));
                self.slots.insert(id, port);
            }
            if let Some(order) = &mut self.boot {
                let moved = |slot: &u8| ports.get(slot).copied();
                order.slots = order.slots.iter().filter_map(moved).collect();
                order.last_booted = order.last_booted.as_ref().and_then(moved);
                order.has_moved = true;
            }
        }
        (self.revision, self.exactly_java) = (to.number, false);
    }
}

pub fn rename_keys<T>(map: &mut BTreeMap<DeviceId, T>, ids: &BTreeMap<DeviceId, DeviceId>) {
    let renamed = |(id, value)| (ids.get(&id).cloned().unwrap_or(id), value);
    *map = std::mem::take(map).into_iter().map(renamed).collect();
}
