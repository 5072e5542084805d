//! What the runner knows about its VM. This is also the JSON of `vmrunner status --json`, so
//! keys are never renamed, and all have defaults: client and runner may be different releases.

use serde::{Deserialize, Serialize};

use super::ailment::Ailment;
use super::device::DeviceStatus;
use super::forward::Forward;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub name: String,
    pub state: State,
    /// What a start is busy with, why the VM is paused, or why it stops.
    pub state_reason: Option<String>,
    pub started: Started,
    /// What SIGTERM would mean now.
    pub on_termination: String,
    /// False while QEMU does not answer.
    pub responsive: bool,
    pub accelerator: String,
    pub uuid: String,
    pub machine_type: String,
    /// `None` until QEMU is started.
    pub hardware_revision: Option<u32>,
    pub runner_version: String,
    /// The spec file.
    pub config: String,
    /// `None` in an ephemeral run.
    pub data_dir: Option<String>,
    /// In epoch seconds.
    pub start_time: u64,
    /// When a stop in progress will be forced, in epoch seconds.
    pub stop_deadline: Option<u64>,
    /// The guest did not power off, and QEMU has been told to end.
    pub forced_off: bool,
    pub cpus: Level,
    /// In bytes.
    pub ram: Level,
    /// The NICs and disks.
    pub devices: Vec<DeviceStatus>,
    /// The live changes that are under way, in words.
    pub pending: Vec<String>,
    pub restart_required: Vec<String>,
    pub spec_error: Option<String>,
    /// Counts the valid specs that were applied; the first is 1.
    pub specs_applied: u64,
    /// Counts the invalid ones.
    pub specs_refused: u64,
    pub warnings: Vec<String>,
    /// Those of the warnings that tell of a sick VM.
    pub ailments: Vec<Ailment>,
    /// A look at the storage is under way, which may find more.
    #[serde(skip)]
    pub is_examining: bool,
    /// The spec is being read again, on request.
    #[serde(skip)]
    pub is_rereading: bool,
    /// The guest is on its way to or from this runner.
    #[serde(skip)]
    pub is_in_transit: bool,
    /// How many saves and hand-overs have failed in this run.
    pub failed_moves: u64,
    /// Why the last of them has.
    pub move_error: Option<String>,
    pub pids: Pids,
    pub spice: Option<SpiceStatus>,
    pub vnc: Option<VncStatus>,
    /// With the ports that `hostPort: 0` got.
    pub forwards: Vec<Forward>,
    pub cdroms: Vec<CdromStatus>,
    pub guest: GuestStatus,
    pub job: Option<Job>,
    /// Only in the last status of a run.
    pub ended: Option<Ended>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ended {
    /// What the runner exits with.
    pub code: u8,
    pub reason: String,
}

/// Long work, such as a download. `stateReason` has it in words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// Counts the jobs of this run.
    pub id: u64,
    /// How long it had run at its last sign of life.
    pub seconds: u64,
    #[serde(flatten)]
    pub progress: Progress,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// What the job does at the moment, such as `download` or `convert`.
    pub kind: String,
    /// In bytes.
    pub done: u64,
    pub total: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    Running,
    Paused,
    Stopping,
    /// A later release's.
    #[serde(other)]
    Unknown,
}

/// Where the guest has come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Started {
    #[default]
    Cold,
    Resumed,
    TakenOver,
    /// From a snapshot with memory.
    Forked,
    /// A later release's.
    #[serde(other)]
    Unknown,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopping => "stopping",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Level {
    /// What QEMU reports; 0 until it has.
    pub current: u64,
    pub desired: u64,
    pub maximum: u64,
    /// Why `current` is not `desired`.
    pub reason: Option<String>,
    /// `desired` cannot be reached in this run.
    pub needs_restart: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pids {
    pub runner: u32,
    pub qemu: Option<u32>,
    pub swtpm: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SpiceStatus {
    pub address: String,
    pub port: u16,
    pub tls: bool,
    /// The address of the client on the main channel.
    pub client: Option<String>,
    /// How many passwords QEMU has accepted in this run; `None` if SPICE runs without one.
    pub passwords_set: Option<u64>,
}

impl SpiceStatus {
    pub fn url(&self) -> String {
        let scheme = if self.tls { "spice+tls" } else { "spice" };
        url(scheme, &self.address, self.port)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct VncStatus {
    pub address: String,
    pub port: u16,
}

impl VncStatus {
    pub fn url(&self) -> String {
        url("vnc", &self.address, self.port)
    }
}

fn url(scheme: &str, address: &str, port: u16) -> String {
    if address.contains(':') {
        format!("{scheme}://[{address}]:{port}")
    } else {
        format!("{scheme}://{address}:{port}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CdromStatus {
    /// What is in the drive, or is on its way there; `None` is an empty drive.
    pub image: Option<String>,
    /// Why that is not in the drive yet.
    pub pending: Option<String>,
    /// What the spec asks for. The guest or a QMP command may have taken it out.
    pub desired: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GuestStatus {
    /// The guest agent has answered since its port last opened.
    pub booted: bool,
    /// How often `booted` has become true in this run.
    pub agent_connections: u64,
    /// The agent's reply to `guest-get-osinfo`.
    pub osinfo: Option<serde_json::Value>,
    /// Asked of the agent for each `status` request.
    pub addresses: Vec<String>,
    pub panics: u64,
    pub resets: u64,
    pub watchdog_expiries: u64,
    /// The vmop agent has said that it is ready.
    pub vmop_agent_connected: bool,
    pub login: Login,
    /// Confirmed by the vmop agent.
    pub logged_in_user: Option<String>,
}

/// These are the reasons of VM-Operator's `UserLoggedIn` condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Login {
    #[default]
    NotRequested,
    VmopAgentDisconnected,
    LoggedIn,
    #[serde(other)]
    Processing,
}
