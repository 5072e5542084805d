//! What a device is made from.

use super::board::Board;
use super::facts::{Accelerator, HostFacts};
use super::record::Record;
use super::revision::Revision;
use crate::spec::VmSpec;

pub(super) struct Context<'a> {
    /// For the device's own fields. What is on the board must be taken from there.
    pub spec: &'a VmSpec,
    pub board: &'a Board,
    pub host: &'a HostFacts,
    pub record: &'a Record,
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

    /// 0 while the devices are being collected, to be given slots.
    pub fn slot(&self, id: &str) -> u8 {
        self.record.slot(id).unwrap_or_default()
    }
}
