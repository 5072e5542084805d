//! A VM whose processes have been started: its state, its deadlines, and how it ends.

use std::time::Duration;

use super::children::Children;
use super::clock::Clock;
use super::cpus::Cpus;
use super::devices::Devices;
use super::diagnosis::LastWords;
use super::display::Display;
use super::event::{Action, Call, Child, ChildEnd, Outcome, Step, Time};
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
use super::work::{Launch, Work};
use crate::api::status::Status;
use crate::api::{Exit, Failure};
use crate::machine::Device;
use crate::spec::{Loaded, OnTermination};

pub(super) const STOPPED_EARLY: &str = "stopped before the guest's first instruction";
const DISCARDED: &str = "the guest was switched off, as an ephemeral run has nothing to keep";
/// With QEMU's exit, it fits into the few seconds that CI systems give a cancelled job.
const DISPOSABLE_TIMEOUT: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// From SIGTERM to SIGKILL, for QEMU to flush the guest's writes.
pub(super) const FLUSH_GRACE: Duration = Duration::from_secs(10);
/// The same where the guest has never run, and so has written nothing.
const UNUSED_GRACE: Duration = Duration::from_secs(1);
/// How often an idle runner checks on QEMU. A probe, an edit or a stop finds a hang at once.
const HEARTBEAT: Duration = Duration::from_secs(180);
/// An older QEMU can deadlock in its exit, after the flush, if a disk's I/O thread is busy. Its
/// commit ca2a5e630d mends that.
const FIRST_QEMU_TO_EXIT_SAFELY: (u32, u32, u32) = (8, 0, 4);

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

    /// Does what is due. Returns the outcome once all children have ended.
    pub fn advance(&mut self, step: &mut Step) -> Option<Outcome> {
        self.now = step.now;
        self.enforce_deadlines(step);
        self.advance_arrival(step);
        self.advance_snapshot(step);
        self.advance_departure(step);
        if self.talks_to_qemu() {
            self.reconcile(step);
        }
        let is_awaited = self.departure.is_some() || self.awaits_checksum(step);
        (self.children.reconcile(step) && !is_awaited).then(|| self.outcome())
    }

    pub fn next_tick(&self) -> Time {
        let mut times = vec![self.children.next(), self.deadline(), self.panic.next()];
        times.push(self.next_transit_tick());
        // In transit it ticks often enough for all else.
        if self.talks_to_qemu() && self.next_transit_tick().is_none() {
            times.extend([
                self.execution.next().filter(|_| self.has_its_cpus()),
                self.cpus.next_query(),
            ]);
            times.push(self.ram.next_query().filter(|_| self.has_its_ram()));
            times.extend([
                self.media.next(),
                self.display.next(),
                self.guest_agent.next(),
                self.freeze.next(),
                (self.clock.next())
                    .filter(|_| self.guest_agent.answers() && !self.freeze.is_owed()),
                self.health.next().filter(|_| self.has_moved_in()),
            ]);
            let stop = self.stop.as_ref().filter(|_| !self.execution.is_looking);
            times.push(stop.map(Stop::next_press));
            if self.stop.is_none() {
                times.push(self.ram.next_change_at().filter(|_| self.has_its_ram()));
                if self.phase == Phase::Started {
                    let recording = self.wanted.recording.next();
                    times.extend([self.cpus.next_change_at(), self.devices.next(), recording]);
                }
            }
        }
        times
            .into_iter()
            .flatten()
            .fold(self.next_heartbeat, Time::min)
    }

    /// What is said about the balloon before the guest is loaded is overwritten.
    fn has_its_ram(&self) -> bool {
        self.arrival.as_ref().is_none_or(Arrival::is_bound)
    }

    /// An arriving guest must not be run until it is ours, nor asked about during its blink.
    fn has_its_cpus(&self) -> bool {
        (self.arrival.as_ref()).is_none_or(|it| it.is_owned() && self.lanes.qemu_is_free())
    }

    /// The files that it is to keep an eye on are there, and its own.
    pub fn has_moved_in(&self) -> bool {
        self.phase == Phase::Started && self.lanes.host_is_free()
    }

    /// When `powerdownTimeout` began to run.
    pub fn stopping_since(&self) -> Option<Time> {
        let departure = self.departure.as_ref().and_then(Departure::stopping_since);
        let arrival = self.arrival.as_ref().and_then(|it| it.stopped_at);
        departure
            .or(arrival)
            .or(self.stop.as_ref().map(|it| it.began))
    }

    pub fn pod_nic(&self) -> Option<&Device> {
        let mut devices = self.wanted.running.devices.iter();
        devices.find(|it| it.has_pod_address())
    }

    pub fn talks_to_qemu(&self) -> bool {
        self.phase != Phase::AwaitingGreeting && self.children.qemu_is_up()
    }

    /// Nothing is lost if it does not power off, and nobody has asked to wait for that.
    fn is_disposable(&self) -> bool {
        let has_timeout = self.wanted.latest.spec.has_powerdown_timeout;
        self.is_ephemeral && !self.writes_past_overlays && !has_timeout
    }

    fn stop_timeout(&self) -> Duration {
        match self.is_disposable() {
            true => DISPOSABLE_TIMEOUT,
            false => self.wanted.powerdown_timeout(),
        }
    }

    /// Of the stop, or else of the start.
    pub fn deadline(&self) -> Option<Time> {
        match self.stopping_since() {
            _ if self.forced.is_some() || self.children.qemu_is_done_for() => None,
            // The spec's present timeout, which may change during the stop.
            Some(since) => Some(since + self.stop_timeout()),
            // A guest that has arrived is a running one, whose QEMU may hang for as long as it likes.
            None if self.phase == Phase::Arriving
                || self.arrival.as_ref().is_some_and(Arrival::is_owned) =>
            {
                None
            }
            None => (self.phase != Phase::Started).then_some(self.start_deadline),
        }
    }

    fn enforce_deadlines(&mut self, step: &mut Step) {
        if self.deadline().is_some_and(|deadline| deadline <= step.now) {
            if self.stopping_since().is_some() && self.is_disposable() {
                self.end_qemu(Ok(DISCARDED), step);
            } else if self.stopping_since().is_some() {
                let seconds = self.wanted.powerdown_timeout().as_secs();
                self.force_off(&format!("within its powerdownTimeout of {seconds} s"), step);
            } else {
                let hint = if self.base.pids.swtpm.is_some() {
                    ", or swtpm did not answer it"
                } else {
                    ""
                };
                let seconds = START_TIMEOUT.as_secs();
                self.fail(
                    format!("QEMU did not get ready within {seconds} s{hint}"),
                    step,
                );
            }
        }
        if self.next_heartbeat <= step.now {
            self.next_heartbeat = step.now + HEARTBEAT;
            if !self.execution.stands_still() && self.heartbeats > 0 {
                self.wanted.running.has_booted();
            }
            // One query at a time keeps an idle runner asleep, and makes up for any lost event.
            self.heartbeats = (self.heartbeats + 1) % 3;
            match self.heartbeats {
                _ if self.phase != Phase::Started => {}
                0 => self.cpus.look_again(),
                1 => self.execution.look_again(),
                _ => self.ram.look_again(),
            }
        }
    }

    fn reconcile(&mut self, step: &mut Step) {
        // Any command of ours could start its CPUs, or keep QEMU from sending it.
        if (self.departure.as_ref()).is_some_and(Departure::has_the_guest)
            || self.snapshot.as_ref().is_some_and(Shot::has_the_guest)
        {
            return;
        }
        let may_change = self.departure.is_none()
            && self.snapshot.as_ref().is_none_or(Shot::is_past_its_instant);
        // A moving balloon can stall a shutdown.
        if self.stop.is_none() && may_change && self.has_its_ram() {
            let is_new = self.ram.want(self.wanted.ram, step);
            if let Some(warning) = is_new.then(|| self.wanted.memory_warning()).flatten() {
                step.warn(warning);
            }
            self.ram.reconcile(step);
            if self.phase == Phase::Started {
                self.cpus.want(self.wanted.cpus, step);
                self.cpus.reconcile(step);
                self.reconcile_devices(step);
                self.hold_if_needed(step);
            }
        }
        self.cpus.observe(step);
        if self.has_its_ram() {
            self.ram.observe(step);
        }
        if may_change {
            self.media.reconcile(step);
        }
        self.display.reconcile(step);
        self.guest_agent.reconcile(step);
        self.freeze.reconcile(step);
        // The agent of a frozen guest refuses it.
        if self.guest_agent.answers() && !self.freeze.is_owed() {
            self.clock.reconcile(step);
        }
        if self.has_moved_in() {
            // So that a forced stop can say what held the guest up.
            let stop = self.stop.as_ref().filter(|_| !self.execution.is_looking);
            if stop.is_some_and(|stop| stop.next_press() <= step.now) {
                self.health.stalls.examine();
            }
            let disks = self.wanted.running.disks();
            let needs_backstop = !disks.is_empty() && self.qemu_version < FIRST_QEMU_TO_EXIT_SAFELY;
            if needs_backstop && !std::mem::replace(&mut self.has_backstop, true) {
                step.act(Action::Begin(Work::StartBackstop));
            }
            self.health
                .follow(&self.wanted.running, &disks, self.is_ephemeral, step);
            (self.health).reconcile(&disks, self.execution.stands_still(), step);
        }
        if self.phase == (Phase::Preparing { recorded: true }) && self.is_prepared() {
            if self.arrival.is_some() {
                return self.begin_arrival(step);
            }
            self.phase = Phase::AwaitingFirstState;
            self.execution.begin();
        }
        if !self.has_its_cpus() {
            return;
        }
        if !self.execution.stands_still() && std::mem::take(&mut self.owes_announcement) {
            step.call(Call::Announce);
        }
        if !self.execution.stands_still()
            && std::mem::take(&mut self.owes_address)
            && let Some(network) = self.pod_nic().and_then(Device::backend_name)
        {
            step.call(Call::Replug(network.to_owned()));
        }
        self.execution.reconcile(step);
        // A guest that stands still would miss the press.
        if let Some(stop) = self.stop.as_mut().filter(|_| !self.execution.is_looking) {
            stop.press_if_due(step);
        }
    }

    fn reconcile_devices(&mut self, step: &mut Step) {
        if self.reread.take(step.now) {
            step.act(Action::Reread);
        }
        let wanted = &mut self.wanted;
        // QEMU can neither grow nor let go of a disk that it is copying.
        if self.snapshot.is_none() {
            self.devices
                .reconcile(wanted, self.guest_agent.is_connected(), step);
        }
        wanted.recording.reconcile(&wanted.running.record, step);
    }

    fn is_prepared(&self) -> bool {
        self.cpus.is_known()
            && (self.ram.is_prepared() || self.arrival.is_some())
            && self.media.is_prepared()
            && self.display.is_prepared()
    }

    pub fn begin_stop(&mut self, cause: &str, step: &mut Step) {
        self.cancel_snapshot("the VM is being stopped", step);
        if !self.stop_departure(cause, step.now) {
            self.begin_stop_at(cause, step.now, step);
        }
    }

    pub fn begin_stop_at(&mut self, cause: &str, began: Time, step: &mut Step) {
        if self.stop.is_some() || self.forced.is_some() || self.children.has_ended(Child::Qemu) {
            return;
        }
        if self.execution.has_run() {
            let ask_agent = self.guest_agent.is_connected();
            self.stop = Some(Stop::begin(
                cause,
                began,
                self.stop_timeout(),
                ask_agent,
                step,
            ));
            self.execution.keep_running();
            self.devices.call_off_jobs(step);
            // Once QEMU is on its way out, it can no longer say which disk holds it up.
            self.health.stalls.examine();
        } else {
            self.end_qemu(Ok(STOPPED_EARLY), step);
        }
    }

    pub fn force_off(&mut self, when: &str, step: &mut Step) {
        let cause = match self.execution.recent_io_error(step.now) {
            _ if !self.responsive => "; QEMU was not answering".to_owned(),
            Some(cause) => format!("; it was paused, as {cause}"),
            None => String::new(),
        };
        let obstacles = self.health.obstacles().map(|text| format!("; {text}"));
        let cause = cause + &obstacles.collect::<String>();
        let message =
            format!("the guest did not power off {when}, and was stopped by force{cause}");
        self.end_qemu(Err(Failure::new(Exit::ForcedOff, message)), step);
    }

    /// For a guest that cannot be asked to power off.
    pub fn fail(&mut self, message: impl std::fmt::Display, step: &mut Step) {
        let failure = self.fault.get_or_insert(Failure::failed(message)).clone();
        self.end_qemu(Err(failure), step);
    }

    pub fn end_qemu(&mut self, why: Result<&'static str, Failure>, step: &mut Step) {
        if self.forced.is_none() && !self.children.has_ended(Child::Qemu) {
            self.forced = Some(why);
            let grace = if self.execution.has_run() {
                FLUSH_GRACE
            } else {
                UNUSED_GRACE
            };
            self.children.terminate_qemu(step.now, grace);
        }
    }

    fn outcome(&self) -> Outcome {
        let powered_off = self.children.guest_powered_off();
        if let Some(how) = self.has_left {
            return Ok(how).into();
        }
        let result = match (&self.fault, &self.forced) {
            (Some(fault), _) => Err(fault.clone()),
            _ if powered_off => Ok("the guest powered off"),
            _ if self.children.hung_after_power_off() => Err(Failure::failed(
                "the guest powered off, but QEMU hung in its exit and was killed; check the host's \
                 storage",
            )),
            (None, Some(forced)) => forced.clone(),
            (None, None) => Err(self.children.failure()),
        };
        let is_off = powered_off || self.children.hung_after_power_off();
        let unasked = is_off && self.fault.is_none() && self.left_unasked;
        Outcome {
            result: result.map_err(|failure| {
                let was_starting = self.phase != Phase::Started;
                self.explain_arrival(self.last_words.explain(failure, was_starting))
            }),
            stops_vm: unasked && self.wanted.latest.spec.guest_shutdown_stops,
        }
    }
}
