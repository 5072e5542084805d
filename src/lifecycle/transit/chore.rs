//! The steps of a save, a resume, a hand-over and a snapshot that are done outside the lifecycle.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::api::snapshot::{Order, Taken};
use crate::lifecycle::observation::BusyQueue;
use crate::machine::carried::{Carried, Particulars};
use crate::machine::disk::Attached;

/// Each gets exactly one reply. Those on the host are done in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Fails if a device cannot be moved.
    Inspect,
    /// To the standby at this address, or else to the state that was opened.
    Send(Option<String>),
    QueryStream,
    /// Ends the stream, and leaves the guest as it was before.
    TakeBack {
        is_paused: bool,
    },
    /// Runs a paused guest for an instant, as only that makes QEMU take its disks.
    Blink,

    /// Records this runner as the holder.
    Hold,
    /// Checks for room, and gives QEMU the way to the file.
    OpenState(Arc<Carried>),
    WriteState,
    /// Names the state in the record.
    CommitState,
    Offer(Arc<Carried>),
    ReadAnswer,
    /// Names the standby with this id in the record.
    Yield(String),
    /// Removes the offer, or what there is of the state.
    Withdraw,
    /// Gives the standby the lock and the sockets, and waits a moment for it to have them.
    LetGo,

    /// Checks the CPU, and has QEMU await the stream. A standby then says where.
    Receive,
    /// Fails if the state that QEMU is loading is damaged.
    Verify,
    Look,
    SayLoaded,
    /// Makes the guest this runner's, for good.
    Adopt,
    /// What can wait until it runs.
    MoveIn,

    /// Gives QEMU a socket to each of a snapshot's targets.
    Connect(Arc<Order>),
    /// Has QEMU open the targets, and note the guest's writes from now on.
    Prepare(Arc<Order>),
    Stop,
    /// Has QEMU keep what the disks of the stopped guest hold.
    Fix(Arc<Order>),
    ReadIdentity,
    /// Lets a guest go on that was only stopped.
    Release,
    BeginCopies(Arc<Order>),
    /// Also looks at the queues of the disks that are `watched`.
    QueryCopies {
        count: usize,
        watched: Vec<Attached>,
    },
    /// Takes all of a snapshot out of QEMU. That of a failed order includes its new bitmaps.
    Clear {
        failed: Option<Arc<Order>>,
    },
}

impl Chore {
    pub fn is_for_qemu(&self) -> bool {
        use Chore::{Blink, Inspect, QueryStream, Send, TakeBack};
        self.is_for_copies()
            || matches!(
                self,
                Inspect | Send(_) | QueryStream | TakeBack { .. } | Blink
            )
    }

    /// Those for QEMU that only a snapshot has.
    pub fn is_for_copies(&self) -> bool {
        use Chore::{BeginCopies, Clear, Fix, Prepare, QueryCopies, Release, Stop};
        matches!(
            self,
            Prepare(_)
                | Stop
                | Fix(_)
                | Release
                | BeginCopies(_)
                | QueryCopies { .. }
                | Clear { .. }
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Particulars(Particulars),
    Stream(Stream),
    /// With the standby's id.
    Answer(Option<(String, Word)>),
    Sight(Sight),
    Copies(Copies),
    /// With what the host knows of it.
    Taken(Box<Taken>),
    /// The record may name another runner, or a state. A failure means that it is as it was.
    Unclear(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    NotBegun,
    Flowing { done: u64, total: u64 },
    Whole,
}

/// How far the copies of all disks are, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Copies {
    pub done: u64,
    pub total: u64,
    pub are_whole: bool,
    pub busy: Vec<BusyQueue>,
}

/// What a standby says to an offer. This is written to a file, for another release to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "state", content = "detail")]
pub enum Word {
    Preparing,
    /// With its address.
    Ready(String),
    Loaded,
    /// These two have the reason.
    Refused(String),
    OnlySaved(String),
}

/// What a standby sees in the data directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sight {
    StillOffered,
    /// With the reason.
    Off(&'static str),
    Yielded,
}
