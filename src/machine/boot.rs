//! Which disk boots where the spec gives none a `bootindex`.
//!
//! SeaBIOS boots only the disk in the lowest slot, and a later disk can take a lower one. OVMF has
//! an order of its own in its variables, which the guest may edit and any `bootindex` overwrites.
//! So the firmware is told the order only where it would otherwise go wrong.
//!
//! By itself OVMF tries CDs first, and so would start an installer again and again. A VM that begins
//! with a blank disk is told otherwise, and OVMF then keeps that order.

use std::collections::BTreeMap;

use super::context::Context;
use super::device::Device;
use super::facts::HostFacts;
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
pub(super) fn order(spec: &VmSpec, host: &HostFacts, before: &Record, now: &Record) -> BootOrder {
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

    let first = (spec.disks.iter()).find(|disk| slot(now, disk) == order.last_booted);
    let bus = first.map_or(order.bus, |disk| disk.bus);
    order.has_moved |= std::mem::replace(&mut order.bus, bus) != bus;
    let is_blank = |disk: &Disk| {
        host.disks
            .get(&disk::id(disk))
            .is_some_and(|it| it.is_blank)
    };
    let indexed = spec.disks.iter().filter(|disk| disk.bootindex.is_some());
    let boot_disk = indexed.min_by_key(|disk| disk.bootindex).or(first);
    let installs = !spec.cdroms.is_empty() && boot_disk.is_some_and(is_blank);
    if spec.firmware != Firmware::Bios {
        let has_network = spec.networks.iter().any(|it| it.bootindex.is_some());
        if std::mem::replace(&mut order.has_network, has_network) && !has_network {
            (order.has_moved, order.disks_first) = (true, true);
        }
    }
    let is_unsettled = host.fresh_variables || order.has_moved;
    if is_unsettled && spec.firmware != Firmware::Bios {
        order.disks_first |= installs || !bus.is_virtio();
        // This start may end before the firmware has stored the order.
        order.has_moved |= order.disks_first;
    }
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
        let told = match cx.board.firmware {
            Firmware::Bios => Vec::from_iter(for_bios(cx, &disks)),
            _ => for_uefi(cx, &disks, &order),
        };
        let written = Vec::from_iter(written_indexes(cx.spec));
        let indexes = (FIRST_INDEX..).filter(|index| !written.contains(index));
        Self {
            disk: disks.first().map(|first| disk::id(first)),
            indexes: told.into_iter().zip(indexes).collect(),
        }
    }

    pub fn tell(&self, devices: &mut [Device]) {
        for device in devices {
            let index = self.indexes.get(&device.id);
            let part = device.guest.parts.last_mut();
            let part = part.filter(|it| it.number("bootindex").is_none());
            if let (Some(index), Some(part)) = (index, part) {
                part.properties.insert(0, ("bootindex", (*index).into()));
            }
        }
    }
}

fn written_indexes(spec: &VmSpec) -> impl Iterator<Item = u32> {
    let disks = spec.disks.iter().map(|it| it.bootindex);
    let cdroms = spec.cdroms.iter().map(|it| it.bootindex);
    let nics = spec.networks.iter().map(|it| it.bootindex);
    disks.chain(cdroms).chain(nics).flatten()
}

/// `disks` have the boot disk first, here and below.
fn is_overtaken(cx: &Context, disks: &[&Disk]) -> bool {
    let mut slots = disks.iter().map(|disk| cx.slot(&disk::id(disk)));
    (slots.next()).is_some_and(|first| slots.any(|slot| slot < first))
}

/// CDs stay where they are: behind the disk, unless they have an index.
fn for_bios(cx: &Context, disks: &[&Disk]) -> Option<DeviceId> {
    let first = disk::id(disks.first().filter(|it| it.bootindex.is_none())?);
    let seed = cx.spec.cloud_init.as_ref().map(|_| cx.slot(SEED));
    // A disk of the raw arguments is on the root bus, and so before all ports.
    let may_be_behind = cx.revision().root_ports && !cx.host.extra_args.sets_boot_order;
    // SeaBIOS goes by the kind of a disk before its slot.
    let has_other_bus = disks.iter().any(|disk| !disk.bus.is_virtio());
    let goes_wrong = is_overtaken(cx, disks)
        || may_be_behind
        || has_other_bus
        || seed.is_some_and(|seed| seed < cx.slot(&first));
    goes_wrong.then_some(first)
}

/// Once any device has an index, OVMF drops those that have none.
fn for_uefi(cx: &Context, disks: &[&Disk], order: &BootOrder) -> Vec<DeviceId> {
    let is_written = written_indexes(cx.spec).next().is_some();
    let is_unsettled = order.has_moved || (cx.host.fresh_variables && is_overtaken(cx, disks));
    let is_unsettled = is_unsettled && !disks.is_empty();

    let cdroms = cx.spec.cdroms.iter().enumerate();
    let cdroms = cdroms.filter(|(_, it)| it.bootindex.is_none());
    let cdroms = cdroms.map(|(drive, _)| cdrom::id(drive));
    let disks = disks.iter().filter(|it| it.bootindex.is_none());
    let disks = disks.map(|it| disk::id(it));
    if order.has_network || (order.disks_first && (is_written || is_unsettled)) {
        disks.chain(cdroms).collect()
    } else if is_unsettled && !is_written {
        cdroms.chain(disks).collect()
    } else {
        Vec::new()
    }
}
