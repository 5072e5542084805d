//! Which disk boots where the spec gives none a `bootindex`.
//!
//! SeaBIOS boots only the disk in the lowest slot, and a later disk can take a lower one. OVMF has
//! an order of its own in its variables, which the guest may edit and any `bootindex` overwrites.
//! So the firmware is told the order only where it would otherwise go wrong.

use std::collections::BTreeMap;

use super::context::Context;
use super::device::Device;
use super::record::{BootOrder, DeviceId, Record};
use super::seed::SEED;
use super::{cdrom, disk};
use crate::spec::{Disk, Firmware, VmSpec};

/// Behind those that people write, in the spec or in raw arguments.
const FIRST_INDEX: u32 = 1_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Boot {
    pub disk: Option<DeviceId>,
    indexes: BTreeMap<DeviceId, u32>,
}

/// For a record whose devices are `before` any new one has its slot, and `now`.
pub(super) fn order(spec: &VmSpec, before: &Record, now: &Record) -> BootOrder {
    let slot = |record: &Record, disk: &Disk| record.slot(&disk::id(disk));
    let mut order = before.boot.clone().unwrap_or_else(|| {
        let disks = (before.slots.iter()).filter(|(id, _)| id.starts_with("disk "));
        let mut slots: Vec<u8> = disks.map(|(_, slot)| *slot).collect();
        slots.sort_unstable();
        // Such a record does not say whether a disk has left just now or long ago.
        let first_is_new = (spec.disks.first()).is_some_and(|disk| slot(before, disk).is_none());
        BootOrder {
            last_booted: slots.first().copied().filter(|_| first_is_new),
            slots,
            ..BootOrder::default()
        }
    });
    // One that was added to the running VM has a slot, but no place in the order yet.
    let is_old = |disk: &&Disk| slot(before, disk).is_some_and(|it| order.slots.contains(&it));
    let (old, new): (Vec<_>, Vec<_>) = spec.disks.iter().partition(is_old);
    let [old, new] = [old, new].map(|it| Vec::from_iter(it.iter().filter_map(|it| slot(now, it))));

    // A disk that comes as the boot disk goes is its replacement, or its new path or name.
    let gone = order.last_booted.filter(|slot| !old.contains(slot));
    let heir = gone.and(new.first().copied());
    order.has_moved |= heir.is_some() && heir != gone;
    let owner = |record: &Record, slot: u8| {
        let mut entries = record.slots.iter();
        entries.find_map(|(id, other)| (*other == slot).then(|| id.clone()))
    };
    (order.slots).retain(|slot| owner(before, *slot) == owner(now, *slot) && !new.contains(slot));
    order.slots.splice(..0, heir);
    for slot in old.iter().chain(&new) {
        if !order.slots.contains(slot) {
            order.slots.push(*slot);
        }
    }
    let is_present = |slot: &u8| old.contains(slot) || new.contains(slot);
    order.last_booted = order.slots.iter().copied().find(is_present);
    // OVMF numbers its entries for disks, and puts one whose number changes behind its shell.
    let seed = spec.cloud_init.as_ref().and(now.slot(SEED));
    let all = old.iter().chain(&new).chain(&seed);
    let disks_before = all.filter(|slot| Some(**slot) < order.last_booted).count();
    order.has_moved |= std::mem::replace(&mut order.disks_before, disks_before) != disks_before;
    order.has_moved &= spec.firmware != Firmware::Bios;
    order
}

impl Boot {
    pub fn rename(&mut self, ids: &BTreeMap<DeviceId, DeviceId>) {
        super::placement::rename_keys(&mut self.indexes, ids);
        self.disk = self
            .disk
            .take()
            .map(|id| ids.get(&id).cloned().unwrap_or(id));
    }

    pub fn new(cx: &Context) -> Self {
        let slot = |disk: &Disk| cx.slot(&disk::id(disk));
        let order = cx.record.boot.clone().unwrap_or_default();
        let mut disks: Vec<_> = cx.spec.disks.iter().collect();
        disks.sort_by_key(|disk| {
            let place = order.slots.iter().position(|it| *it == slot(disk));
            (disk.bootindex.unwrap_or(u32::MAX), place)
        });
        let Some(first) = disks.first() else {
            return Self::default();
        };
        let cdroms = cx.spec.cdroms.iter();
        let written: Vec<u32> = cdroms.filter_map(|cdrom| cdrom.bootindex).collect();
        let is_overtaken = disks.iter().any(|disk| slot(disk) < slot(first));

        let told: Vec<DeviceId> = if first.bootindex.is_some() {
            Vec::new()
        } else if cx.board.firmware == Firmware::Bios {
            // CDs stay where they are: behind the disk, unless they have an index.
            let seed = cx.spec.cloud_init.as_ref().map(|_| cx.slot(SEED));
            // A disk of the raw arguments is on the root bus, and so before all ports.
            let may_be_behind = cx.revision().root_ports && !cx.host.extra_args.sets_boot_order;
            let goes_wrong =
                is_overtaken || may_be_behind || seed.is_some_and(|seed| seed < slot(first));
            Vec::from_iter(goes_wrong.then(|| disk::id(first)))
        } else if written.is_empty()
            && (order.has_moved || (cx.host.fresh_variables && is_overtaken))
        {
            // OVMF drops what has no index, and by itself tries CDs first.
            let cdroms = (0..cx.spec.cdroms.len()).map(cdrom::id);
            cdroms.chain(disks.iter().map(|it| disk::id(it))).collect()
        } else {
            Vec::new()
        };
        let indexes = (FIRST_INDEX..).filter(|index| !written.contains(index));
        Self {
            disk: Some(disk::id(first)),
            indexes: told.into_iter().zip(indexes).collect(),
        }
    }

    pub fn tell(&self, devices: &mut [Device]) {
        for device in devices {
            let index = self.indexes.get(&device.id);
            if let (Some(index), Some(part)) = (index, device.guest.parts.last_mut()) {
                part.properties.insert(0, ("bootindex", (*index).into()));
            }
        }
    }
}
