//! Work on one NIC or disk of a running VM, in the host or in QEMU. Each device has one errand at
//! a time, and none waits for another device's.

use std::sync::Arc;

use crate::machine::Device;
use crate::machine::facts::{DiskFacts, NetworkFacts};
use crate::spec::{Bytes, Forward, VmSpec};

#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    /// Checks the host for a new device of this spec, makes its disk, and takes its lock.
    Prepare(Arc<VmSpec>),
    Plug,
    FindMount,
    AskToLeave,
    /// Unless QEMU has the device, removes what was behind it.
    Release,
    /// To this size, or to that of its file or block device if that is larger.
    Grow(Option<Bytes>, DiskFacts),
    OpenForward(Forward),
    CloseForward(Forward),
}

/// What [`Errand`]s bring back.
#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Done,
    /// These two have warnings.
    Disk(DiskFacts, Vec<String>),
    Network(NetworkFacts, Vec<String>),
    /// Where the disk is mounted. An agent that cannot tell gives `Done`.
    Mount(Option<String>),
    StillThere,
    Size(u64),
    /// With the port that it has got.
    Forward(Forward),
}

pub type Assignment = Box<(Device, Errand)>;
