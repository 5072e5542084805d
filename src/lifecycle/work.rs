//! Work on the host. It can hang, so it is done beside the loop, one piece at a time.

use super::observation::Kept;
use crate::api::status::Pids;
use crate::machine::Machine;
use crate::machine::facts::HostFacts;
use crate::machine::record::Record;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    /// If the data directory is vacant: checks the host, and takes the lock and the sockets.
    Claim,
    /// Kills the [`Occupant::Leftover`].
    KillLeftovers,
    /// A job: makes or grows the disk with this index, or makes its overlay.
    MakeDisk(usize),
    /// Stores what a new VM lacks of its identity.
    Settle,
    /// Starts swtpm and QEMU, with another machine type than the recorded one if that is given.
    Launch(Option<String>),
    ListMachineTypes,
    /// Stores the record, with this machine type.
    Record(String),
    /// The same for a running VM, which a failure does not end.
    Store(Box<Record>),
    /// Sees to it that QEMU is killed if it hangs in its exit after the runner's death.
    StartBackstop,
    /// Makes the next runner wait for the lock, as for a QEMU that exits, rather than give up.
    Leave,
}

#[derive(Clone, Debug)]
pub enum Done {
    Occupied(Occupant),
    /// With the disks that need work.
    Claimed(Vec<usize>),
    Launched(Box<Launch>),
    /// What `-machine help` prints.
    MachineTypes(String),
    Recorded,
    /// With what went wrong.
    Stored(Option<String>),
    Nothing,
}

/// Who holds a data directory. Each has the message for a start that gives up on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    Runner(String),
    /// The QEMU or swtpm of a runner that was killed.
    Leftover(String),
}

/// What QEMU has been started with.
#[derive(Clone, Debug)]
pub struct Launch {
    pub machine: Machine,
    pub host: HostFacts,
    pub warnings: Vec<String>,
    pub pids: Pids,
    pub kept: Vec<Kept>,
}
