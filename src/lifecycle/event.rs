//! What goes into the lifecycle, and what comes out.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value};

use super::errand::{Assignment, Found};
use super::observation::{BusyQueue, Disc, PanicSign, Sighting};
use super::transit::chore::{Chore, Reply};
use super::work::{Done, Work};
use crate::api::snapshot::{Order, Taken};
use crate::api::status::Progress;
use crate::api::{AilmentKind, Change, Failure, Refusal};
use crate::machine::DeviceId;
use crate::machine::disk::Attached;
use crate::machine::ram_sizes::Shares;
use crate::spec::{Bytes, Loaded, Location, LogLevel, Password, SpecErrors};

/// Since the runner started.
pub type Time = Duration;

pub const HANDED_OVER: &str = "the guest was handed over";

#[derive(Clone, Debug)]
pub enum Event {
    Spec(Box<Result<Loaded, SpecErrors>>),
    Terminate,
    Interrupt,
    Hangup,
    /// Any edit from before the [`Action::Reread`] has been reported.
    Reread,
    /// Gets exactly one [`Action::Respond`], in the same step.
    Change(Change),
    /// Gets an [`Action::Respond`] with a refusal, or [`Action::AcceptSnapshot`], in the same step.
    Snapshot(Order),
    Qemu(QemuEvent),
    Reply(Call, Result<Answer, CallError>),
    /// A reply code from the vmop agent, with its text.
    VmopAgent(u16, String),
    Child(Child, ChildEvent),
    /// A line that a child has printed, made safe to show.
    Output(Child, String),
    /// Only in an ephemeral run.
    Console(Option<PanicSign>),
    /// A child's output or the serial port has ended.
    Drained,
    /// The result of the one [`Action::Begin`] that is under way.
    Done(Result<Done, Failure>),
    /// How far that is, in figures and in words.
    Progress(Progress, String),
    /// These two are of an [`Action::Errand`], which gets exactly one result.
    Errand(DeviceId, Result<Found, Failure>),
    ErrandProgress(DeviceId, Progress, String),
    Chore(Chore, Result<Reply, String>),
    /// One of the files that the VM depends on may have come or gone.
    FilesTouched,
    /// One for each path of an [`Action::LookAtFiles`], in order.
    File(Sighting),
    /// Why a NIC is cut off, or that it no longer is.
    Network {
        nic: String,
        fault: Option<String>,
    },
    /// What is wrong with a share or a USB device, or that nothing is any more.
    Attachment {
        kind: AilmentKind,
        subject: String,
        fault: Option<String>,
    },
    /// [`super::Lifecycle::next_tick`] has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QemuEvent {
    /// QMP takes commands.
    Greeted {
        version: (u32, u32, u32),
    },
    /// No event follows this one.
    Closed,
    RunStateChanged,
    Stopped,
    Resumed,
    Reset {
        by_guest: bool,
    },
    CpusChanged,
    /// With its id, which only some have.
    DeviceDeleted(String),
    BalloonChanged(Bytes),
    PluggedRamChanged,
    StreamChanged,
    IoError {
        node: String,
        /// Otherwise the guest gets the error.
        pauses: bool,
        no_space: bool,
        why: String,
    },
    ImageCorrupted {
        node: String,
        why: String,
    },
    TrayMoved {
        id: String,
        open: bool,
    },
    Port {
        id: String,
        open: bool,
    },
    SpiceConnected(SpiceClient),
    SpiceDisconnected(SpiceClient),
    Panicked,
    /// With QEMU's word for what it does about it.
    WatchdogExpired(String),
    ShuttingDown {
        by_guest: bool,
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpiceClient {
    pub host: String,
    pub port: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Child {
    Qemu,
    Swtpm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildEvent {
    Ended(ChildEnd),
    /// By SIGSTOP or the like.
    Suspended,
    Continued,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildEnd {
    Code(i32),
    /// With the signal's name.
    Signal(&'static str),
}

/// Work whose result comes back as an [`Event::Reply`], if only as a timeout.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    QueryMachineType,
    /// Tells a QEMU that runs from one that is on its way out.
    Ping,
    QueryRunState,
    Continue,
    Pause,
    Reset,
    PowerButton,
    /// Tells the switches where the guest's MACs are now.
    Announce,
    /// Pulls this network's cable for a moment, so that the guest asks for its address again.
    Replug(String),
    QueryCpus,
    AddCpu {
        id: String,
        slot: CpuSlot,
        /// Answered with [`Answer::NotYet`] until the guest's OS has taken over from the firmware.
        waits_for_os: bool,
    },
    RemoveCpu {
        path: String,
    },
    QueryRam {
        can_plug: bool,
    },
    SetRam(Shares),
    SetPassword(Password),
    ChangeMedium {
        drive: usize,
        image: Option<Location>,
    },
    QueryDiscs,
    QueryDiskQueues(Vec<Attached>),
    AgentOsInfo,
    AgentSetTime,
    AgentShutdown,
    AgentFreeze,
    AgentThaw,
}

impl Call {
    pub fn is_for_agent(&self) -> bool {
        matches!(
            self,
            Self::AgentOsInfo
                | Self::AgentSetTime
                | Self::AgentShutdown
                | Self::AgentFreeze
                | Self::AgentThaw
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    NotYet,
    MachineType(String),
    /// By QEMU's name for it.
    RunState(String),
    /// Highest first, as QEMU lists them.
    Cpus(Vec<CpuSlot>),
    Ram(Shares),
    OsInfo(Value),
    Discs(Vec<Disc>),
    BusyQueues(Vec<BusyQueue>),
}

#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
pub struct CpuSlot {
    #[serde(rename = "type")]
    pub driver: String,
    pub props: Map<String, Value>,
    /// Set while the slot holds a CPU.
    #[serde(rename = "qom-path")]
    pub path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Refused(String),
    /// The call may still take effect.
    #[error("no answer came in time")]
    Timeout,
    #[error("the connection is closed")]
    Closed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Call(Call),
    /// One line for the vmop agent.
    TellVmopAgent(String),
    /// SIGTERM, and SIGCONT so that a suspended process acts on it.
    Terminate(Child),
    Kill(Child),
    Begin(Work),
    Errand(Assignment),
    Chore(Chore),
    /// Breaks the streams of a save, a hand-over or a snapshot, even if QEMU is stuck in one.
    CutStream,
    /// Makes this device's errand end soon, if that is a job.
    CallOff(DeviceId),
    /// Gives back what a device without an errand holds of the host.
    LetGo(DeviceId),
    Reread,
    LookAtFiles(Vec<PathBuf>),
    /// From now on, [`Event::FilesTouched`] is for these.
    WatchFiles(Vec<PathBuf>),
    /// Makes the job that is under way clean up and end.
    CancelJob,
    /// No other runner has this VM, so this one may report to a cluster.
    SpeakForVm,
    Respond(Result<(), Refusal>),
    /// Exactly one [`Action::DeliverSnapshot`] follows, unless the run ends first.
    AcceptSnapshot,
    DeliverSnapshot(Result<Box<Taken>, String>),
    Log(LogLevel, String),
    /// Every child has ended.
    Finish(Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Why the run ended.
    pub result: Result<&'static str, Failure>,
    /// The guest powered off unasked, and the spec has `guestShutdownStops`.
    pub stops_vm: bool,
}

impl From<Result<&'static str, Failure>> for Outcome {
    fn from(result: Result<&'static str, Failure>) -> Self {
        Self {
            result,
            stops_vm: false,
        }
    }
}

/// One step's time, and the actions that it has decided on so far.
pub(super) struct Step {
    pub now: Time,
    pub actions: Vec<Action>,
}

impl Step {
    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn call(&mut self, call: Call) {
        self.act(Action::Call(call));
    }

    pub fn info(&mut self, message: impl Into<String>) {
        self.act(Action::Log(LogLevel::Info, message.into()));
    }

    pub fn warn(&mut self, message: impl Into<String>) {
        self.act(Action::Log(LogLevel::Warn, message.into()));
    }

    pub fn error(&mut self, message: impl Into<String>) {
        self.act(Action::Log(LogLevel::Error, message.into()));
    }
}
