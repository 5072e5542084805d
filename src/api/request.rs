//! What can be asked of a VM.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Goes to the lifecycle, which takes or refuses it at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// RAM is in bytes.
    Resize {
        cpus: Option<u32>,
        ram: Option<u64>,
    },
    Stop {
        force: bool,
    },
    Reset,
    Pause,
    Resume,
    /// Looks for storage that hangs, and for files that are gone.
    Examine,
    /// Takes in any edit that has been made by now, and the sizes of the disks.
    Reread,
    /// Lets the guest outlive this runner.
    Leave(Way),
    /// Gives up a save or a hand-over that was asked for, if it is not too late.
    Stay,
    /// Gives up the snapshot whose order has this id.
    DropSnapshot(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Save,
    Handover,
}

impl Way {
    /// Also the kind of its job.
    pub fn name(self) -> &'static str {
        match self {
            Self::Save => "save",
            Self::Handover => "handover",
        }
    }
}

/// Goes to QEMU or the guest, past the lifecycle.
#[derive(Clone, Debug)]
pub enum Question {
    /// Whether QEMU answers.
    Health,
    /// The guest's IP addresses.
    Addresses,
    /// A PNG in base64.
    Screenshot,
    /// Has QEMU speak VNC on this socket.
    Screen(Arc<OwnedFd>),
    /// Whether something in the guest listens on this forwarded port.
    Port(u16),
    /// Answered with a [`Usage`].
    Usage,
    /// Answered with a `snapshot::Outline`.
    Outline,
    /// What the spec's file would do with this content. Answered with a `Preview`.
    Preview(Vec<u8>),
    Qmp {
        name: String,
        arguments: Value,
    },
    Agent {
        name: String,
        arguments: Value,
        timeout: Duration,
    },
}

/// What the guest has used. What could not be found out is left out.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Each disk's name, with QEMU's statistics.
    pub disks: Vec<(String, Value)>,
    /// The balloon's statistics.
    pub memory: Value,
    /// Each tap's NIC, with the bytes that the guest has sent and received.
    pub taps: Vec<(String, u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("QEMU is not running yet; try `vmrunner wait running`")]
    NotLaunched,
    #[error("the VM is still starting; try `vmrunner wait running` first")]
    Starting,
    #[error("the VM is {0}")]
    InState(&'static str),
    #[error("the VM has stopped")]
    Stopped,
    #[error("the guest is being saved, resumed or handed over; try again after that")]
    InTransit,
    #[error("a snapshot is being taken; try again after that")]
    InSnapshot,
    #[error("an --ephemeral run keeps nothing, so its guest cannot be saved or handed over")]
    Ephemeral,
    #[error("QEMU does not answer")]
    Hung,
    #[error("QEMU is in state `{0}`, from which it may not be safe to resume the guest")]
    NotResumable(String),
    #[error("cannot have {wanted}: the maximum is {most}; for more, raise {field} and restart")]
    OutOfRange {
        wanted: String,
        most: String,
        field: &'static str,
    },
    #[error(
        "the guest agent is not connected; install qemu-guest-agent in the guest, and wait for it \
         with `vmrunner wait booted`"
    )]
    NoAgent,
    #[error("no TCP forward leads to guest port {0}; add one under networks[].user.forwards")]
    NoForward(u16),
    /// It was tried.
    #[error("{0}")]
    Failed(String),
}
