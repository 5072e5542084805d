//! What a device is made from.

use std::collections::BTreeMap;

use super::board::Board;
use super::facts::{Accelerator, HostFacts};
use super::record::{DeviceId, Record};
use super::revision::Revision;
use crate::spec::VmSpec;

pub(super) struct Context<'a> {
    /// For the device's own fields. What is on the board must be taken from there.
    pub spec: &'a VmSpec,
    pub board: &'a Board,
    pub host: &'a HostFacts,
    pub record: &'a Record,
    /// For an edit: the id that a NIC or disk of the spec has in the running machine.
    pub own_ids: &'a BTreeMap<DeviceId, DeviceId>,
}

impl Context<'_> {
    pub fn revision(&self) -> &'static Revision {
        self.record.revision()
    }

    pub fn has_kvm(&self) -> bool {
        self.host.accelerator == Accelerator::Kvm
    }

    /// QEMU's own default follows the CPUs at boot, and so would drift with `currentCpus`.
    pub fn queues(&self) -> u32 {
        self.board.maximum_cpus.min(self.revision().most_queues)
    }

    pub fn own_id(&self, id: DeviceId) -> DeviceId {
        self.own_ids.get(&id).cloned().unwrap_or(id)
    }

    /// For QEMU's names of the NIC or disk that has this `index` in the spec.
    pub fn number(&self, id: &str, index: usize) -> String {
        let recorded = self.record.numbers.get(id);
        recorded.map_or_else(|| index.to_string(), u32::to_string)
    }

    /// 0 while the devices are being collected, to be given slots.
    pub fn slot(&self, id: &str) -> u8 {
        self.record.slot(id).unwrap_or_default()
    }
}
