//! Work on the host. It can hang, so it is done beside the loop, one piece at a time.

use std::sync::Arc;

use super::observation::Kept;
use super::transit::chore::Chore;
use crate::api::Way;
use crate::api::status::Pids;
use crate::machine::Machine;
use crate::machine::carried::Carried;
use crate::machine::facts::HostFacts;
use crate::machine::record::Record;
use crate::spec::{Loaded, VmSpec};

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
    /// Its result is an `Event::Chore`.
    Chore(Chore),
    /// Tells the holder why this standby has not taken the guest, and gives back what it had for it.
    StandBack(String),
    /// Makes the next runner wait for the lock, as for a QEMU that exits, rather than give up.
    Leave,
}

#[derive(Clone, Debug)]
pub enum Done {
    Occupied(Occupant),
    /// With the disks that need work.
    Claimed(Vec<usize>),
    /// The holder offers its guest, and this standby can run it.
    Offered,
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
    /// On another host, and not known to be dead.
    Unproven(String),
}

/// What QEMU has been started with.
#[derive(Clone, Debug)]
pub struct Launch {
    pub machine: Machine,
    pub host: HostFacts,
    pub warnings: Vec<String>,
    pub pids: Pids,
    pub kept: Vec<Kept>,
    /// The spec, if it was read again after a wait.
    pub reread: Option<Loaded>,
    pub incoming: Option<Incoming>,
}

/// A guest that has run before, which QEMU has been started to receive.
#[derive(Clone, Debug)]
pub struct Incoming {
    pub way: Way,
    pub machine: Arc<Carried>,
    /// The runner's own, with that machine's hardware.
    pub spec: VmSpec,
    /// Of the saved state. `None` for a snapshot, which has nothing to be discarded.
    pub id: Option<String>,
}

impl Incoming {
    pub fn explain(&self, cause: &str) -> String {
        match (self.way, &self.id) {
            (Way::Save, Some(id)) => refusal_of_state(id, cause),
            (Way::Save, None) => format!("the snapshot's guest cannot go on here: {cause}"),
            (Way::Handover, _) => cause.to_owned(),
        }
    }
}

pub fn refusal_of_state(id: &str, cause: &str) -> String {
    format!(
        "the saved guest cannot be resumed: {cause}\n  its state is kept for another try; to drop \
         it and boot, start with --discard-saved {id}"
    )
}
