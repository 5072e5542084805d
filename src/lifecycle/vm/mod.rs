//! A VM whose processes have been started: all that is known of it.

mod deadlines;
mod ending;
mod reconciling;

use std::time::Duration;

use super::children::Children;
use super::clock::Clock;
use super::cpus::Cpus;
use super::devices::Devices;
use super::diagnosis::LastWords;
use super::display::Display;
use super::event::{ChildEnd, Time};
use super::execution::Execution;
use super::guest_agent::GuestAgent;
use super::health::Health;
use super::login::Login;
use super::media::Media;
use super::pace::Pace;
use super::panics::Suspicion;
use super::ram::Ram;
use super::snapshot::freeze::Freeze;
use super::snapshot::shot::Shot;
use super::stop::Stop;
use super::transit::arrival::Arrival;
use super::transit::departure::Departure;
use super::transit::lanes::Lanes;
use super::wanted::Wanted;
use super::work::Launch;
use crate::api::Failure;
use crate::api::status::Status;
use crate::machine::Device;
use crate::spec::{Loaded, OnTermination};

pub(super) const STOPPED_EARLY: &str = "stopped before the guest's first instruction";
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// From SIGTERM to SIGKILL, for QEMU to flush the guest's writes.
pub(super) const FLUSH_GRACE: Duration = Duration::from_secs(10);
/// How often an idle runner checks on QEMU. A probe, an edit or a stop finds a hang at once.
const HEARTBEAT: Duration = Duration::from_secs(180);

#[derive(Clone)]
pub struct Setup {
    pub loaded: Loaded,
    pub paused: bool,
    pub is_ephemeral: bool,
    /// Even so, some of the guest's writes last: to a share, a device or a raw argument's drive.
    pub writes_past_overlays: bool,
    pub stands_by: bool,
    /// In place of the spec's.
    pub on_termination: Option<OnTermination>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    AwaitingGreeting,
    /// Until the machine type is stored, and balloon, password and media are set.
    Preparing {
        recorded: bool,
    },
    /// From a saved state, or from another runner.
    Arriving,
    AwaitingFirstState,
    Started,
}

pub(super) struct Vm {
    pub is_ephemeral: bool,
    /// What does not change in this run, and the count of panics.
    pub base: Status,
    /// The machine as it was started, in a few words.
    pub summary: String,
    pub phase: Phase,
    start_deadline: Time,
    next_heartbeat: Time,
    heartbeats: u8,
    pub qemu_version: (u32, u32, u32),
    pub responsive: bool,
    pub interrupted: bool,
    /// The guest began to power off before anyone asked it to.
    pub left_unasked: bool,
    /// How swtpm ended, while it is not known whether QEMU told it to.
    pub swtpm_end: Option<ChildEnd>,
    pub stop: Option<Stop>,
    /// Why the runner ended QEMU. A guest that powers off in the meantime overrules it.
    pub forced: Option<Result<&'static str, Failure>>,
    /// What went wrong first. Nothing overrules it.
    pub fault: Option<Failure>,
    /// How the guest has outlived this runner. That overrules both.
    pub has_left: Option<&'static str>,
    pub termination_flag: Option<OnTermination>,
    pub arrival: Option<Arrival>,
    pub departure: Option<Departure>,
    pub snapshot: Option<Shot>,
    pub freeze: Freeze,
    pub lanes: Lanes,
    pub is_recorded_as_holder: bool,
    pub owes_announcement: bool,
    /// The guest still has the address of the pod that it has come from.
    pub owes_address: bool,
    /// Of the last step.
    pub now: Time,
    pub wanted: Wanted,
    pub children: Children,
    pub execution: Execution,
    pub cpus: Cpus,
    pub ram: Ram,
    pub devices: Devices,
    pub reread: Pace,
    has_backstop: bool,
    pub media: Media,
    pub display: Display,
    pub guest_agent: GuestAgent,
    pub clock: Clock,
    pub health: Health,
    pub login: Login,
    pub last_words: LastWords,
    pub panic: Suspicion,
    writes_past_overlays: bool,
}

impl Vm {
    pub fn new(setup: Setup, launch: Launch, base: Status, jobs: u64, now: Time) -> Self {
        let health = Health::new(launch.kept.clone());
        let incoming = launch.incoming.clone();
        let arrival = incoming.map(|it| Arrival::new(it, setup.loaded.clone(), now));
        let jobs = jobs + u64::from(arrival.is_some());
        let wanted = Wanted::new(setup.loaded, launch);
        let spec = &wanted.latest.spec;
        let on_termination = setup.on_termination.unwrap_or(spec.on_termination);
        Self {
            has_left: None,
            termination_flag: setup.on_termination,
            arrival,
            departure: None,
            snapshot: None,
            freeze: Freeze::default(),
            lanes: Lanes::default(),
            is_recorded_as_holder: setup.stands_by || on_termination == OnTermination::Handover,
            owes_announcement: false,
            owes_address: false,
            now,
            is_ephemeral: setup.is_ephemeral,
            base,
            summary: crate::machine::summary(spec),
            phase: Phase::AwaitingGreeting,
            start_deadline: now + START_TIMEOUT,
            next_heartbeat: now + HEARTBEAT,
            heartbeats: 0,
            qemu_version: (0, 0, 0),
            responsive: true,
            interrupted: false,
            left_unasked: false,
            swtpm_end: None,
            stop: None,
            forced: None,
            fault: None,
            children: Children::new(spec.use_tpm),
            execution: Execution::new(setup.paused),
            cpus: Cpus::new(wanted.cpus, spec.cpus.maximum, spec.firmware.is_secure()),
            ram: Ram::new(wanted.ram, wanted.running.board.ram_bounds()),
            devices: Devices::new(&wanted, jobs),
            reread: Pace::default(),
            has_backstop: false,
            media: Media::new(&spec.cdroms),
            display: Display::new(spec),
            guest_agent: GuestAgent::default(),
            clock: Clock::new(spec),
            health,
            login: Login::new(spec.display.logged_in_user.clone()),
            last_words: LastWords::default(),
            panic: Suspicion::default(),
            writes_past_overlays: setup.writes_past_overlays,
            wanted,
        }
    }

    /// The files that it is to keep an eye on are there, and its own.
    pub fn has_moved_in(&self) -> bool {
        self.phase == Phase::Started && self.lanes.host_is_free()
    }

    pub fn pod_nic(&self) -> Option<&Device> {
        let mut devices = self.wanted.running.devices.iter();
        devices.find(|it| it.has_pod_address())
    }

    pub fn talks_to_qemu(&self) -> bool {
        self.phase != Phase::AwaitingGreeting && self.children.qemu_is_up()
    }
}
