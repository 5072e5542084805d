//! Every decision about a VM whose processes have been started, as a pure function.
//!
//! ```text
//! starting ──> running <──> paused
//!    │            │           │
//!    │            └─> stopping <┘     the agent, then the power button, until the deadline
//!    │                   │
//!    └───────────────> ending ──> Finish      SIGTERM, SIGKILL; swtpm after QEMU
//! ```
//!
//! An event only changes what is wanted or what was observed. Each step then compares the two, so
//! a refusal, a timeout or a lost event is made up for by a later step.

mod children;
mod cpus;
mod display;
mod event;
mod execution;
mod guest_agent;
mod inputs;
mod login;
mod media;
mod pace;
mod ram;
mod setting;
mod stop;
#[cfg(test)]
mod tests;
mod view;
mod wanted;

use std::time::Duration;

pub use event::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, Event, Outcome, QemuEvent,
    Request, SpiceClient, Time,
};

use self::children::Children;
use self::cpus::Cpus;
use self::display::Display;
use self::event::Step;
use self::execution::{Execution, RunState};
use self::guest_agent::GuestAgent;
use self::login::Login;
use self::media::Media;
use self::ram::Ram;
use self::stop::Stop;
use self::wanted::Wanted;
use crate::failure::{Exit, Failure};
use crate::plan::Accelerator;
use crate::report::status::Status;
use crate::spec::Loaded;

pub const STILL_STARTING: &str = "the VM is still starting; try `vmrunner wait running` first";

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// From SIGTERM to SIGKILL, for QEMU to flush the guest's writes.
const FLUSH_GRACE: Duration = Duration::from_secs(10);
/// The same where the guest has never run, and so has written nothing.
const UNUSED_GRACE: Duration = Duration::from_secs(1);
/// How often an idle runner checks on QEMU, and rereads a spec that gives no events.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// An older QEMU can deadlock in its exit, after the flush, if a disk's I/O thread is busy. Its
/// commit ca2a5e630d mends that.
const FIRST_QEMU_TO_EXIT_SAFELY: (u32, u32, u32) = (8, 0, 4);

pub struct Setup {
    pub loaded: Loaded,
    pub accelerator: Accelerator,
    pub paused: bool,
    pub ends_on_panic: bool,
    /// With what was known before the start.
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    AwaitingGreeting,
    /// Until the machine type is stored, and balloon, password and media are set.
    Preparing {
        recorded: bool,
    },
    AwaitingFirstState,
    Started,
}

pub struct Lifecycle {
    accelerator: Accelerator,
    ends_on_panic: bool,
    base: Status,
    phase: Phase,
    start_deadline: Time,
    next_heartbeat: Time,
    heartbeats: u8,
    qemu_version: (u32, u32, u32),
    responsive: bool,
    interrupted: bool,
    /// The guest began to power off before anyone asked it to.
    left_unasked: bool,
    /// How swtpm ended, while it is not known whether QEMU told it to.
    swtpm_end: Option<ChildEnd>,
    stop: Option<Stop>,
    /// Why the runner ended QEMU. A guest that powers off in the meantime overrules it.
    forced: Option<Result<&'static str, Failure>>,
    /// What went wrong first. Nothing overrules it.
    fault: Option<Failure>,
    wanted: Wanted,
    children: Children,
    execution: Execution,
    cpus: Cpus,
    ram: Ram,
    media: Media,
    display: Display,
    guest_agent: GuestAgent,
    login: Login,
}

impl Lifecycle {
    pub fn new(setup: Setup, now: Time) -> Self {
        let wanted = Wanted::new(setup.loaded);
        let spec = &wanted.booted;
        Self {
            accelerator: setup.accelerator,
            ends_on_panic: setup.ends_on_panic,
            base: setup.status,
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
            ram: Ram::new(wanted.ram, spec.ram.maximum),
            media: Media::new(&spec.cdroms),
            display: Display::new(spec),
            guest_agent: GuestAgent::default(),
            login: Login::new(spec.display.logged_in_user.clone()),
            wanted,
        }
    }

    pub fn step(&mut self, event: Event, now: Time) -> Vec<Action> {
        let mut step = Step {
            now,
            actions: Vec::new(),
        };
        self.take_in(event, &mut step);
        self.enforce_deadlines(&mut step);
        if self.talks_to_qemu() {
            self.reconcile(&mut step);
        }
        if self.children.reconcile(&mut step) {
            step.act(Action::Finish(self.outcome()));
        }
        step.actions
    }

    /// When [`Event::Tick`] is due, if no other event comes first.
    pub fn next_tick(&self) -> Time {
        let mut times = vec![self.children.next(), self.deadline()];
        if self.talks_to_qemu() {
            times.extend([
                self.execution.next(),
                self.cpus.next_query(),
                self.ram.next_query(),
            ]);
            times.extend([
                self.media.next(),
                self.display.next(),
                self.guest_agent.next(),
            ]);
            times.push(self.stop.as_ref().map(Stop::next_press));
            if self.stop.is_none() {
                times.push(self.ram.next_change_at());
                times.push(
                    self.cpus
                        .next_change_at()
                        .filter(|_| self.phase == Phase::Started),
                );
            }
        }
        times
            .into_iter()
            .flatten()
            .fold(self.next_heartbeat, Time::min)
    }

    fn talks_to_qemu(&self) -> bool {
        self.phase != Phase::AwaitingGreeting && self.children.qemu_is_up()
    }

    /// Of the stop, or else of the start.
    fn deadline(&self) -> Option<Time> {
        match &self.stop {
            _ if self.forced.is_some() || self.children.has_ended(Child::Qemu) => None,
            Some(stop) => Some(stop.deadline(self.wanted.powerdown_timeout())),
            None => (self.phase != Phase::Started).then_some(self.start_deadline),
        }
    }

    fn enforce_deadlines(&mut self, step: &mut Step) {
        if self.deadline().is_some_and(|deadline| deadline <= step.now) {
            if self.stop.is_some() {
                let seconds = self.wanted.powerdown_timeout().as_secs();
                self.force_off(&format!("within its powerdownTimeout of {seconds} s"), step);
            } else {
                let hint = if self.wanted.booted.use_tpm {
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
            step.act(Action::RereadSpec);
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
        // A moving balloon can stall a shutdown.
        if self.stop.is_none() {
            self.ram.want(self.wanted.ram, step);
            self.ram.reconcile(step);
            if self.phase == Phase::Started {
                self.cpus.want(self.wanted.cpus, step);
                self.cpus.reconcile(step);
            }
        }
        self.cpus.observe(step);
        self.ram.observe(step);
        self.media.reconcile(step);
        self.display.reconcile(step);
        self.guest_agent.reconcile(step);
        if self.phase == (Phase::Preparing { recorded: true }) && self.is_prepared() {
            self.phase = Phase::AwaitingFirstState;
            self.execution.begin();
        }
        self.execution.reconcile(step);
        if let Some(stop) = &mut self.stop {
            stop.press_if_due(step);
        }
    }

    fn is_prepared(&self) -> bool {
        self.cpus.is_known()
            && self.ram.is_prepared()
            && self.media.is_prepared()
            && self.display.is_prepared()
    }

    fn run_state_seen(&mut self, step: &mut Step) {
        match self.execution.observed() {
            Some(RunState::InternalError) => self.fail(
                "KVM reported an internal error and cannot run the guest; check nested \
                 virtualization and the kernel log, or use `accelerator: tcg`",
                step,
            ),
            Some(_) if self.phase == Phase::AwaitingFirstState => {
                self.phase = Phase::Started;
                step.info(self.summary());
                let has_disks = !self.wanted.booted.disks.is_empty();
                if has_disks && self.qemu_version < FIRST_QEMU_TO_EXIT_SAFELY {
                    step.act(Action::StartBackstop);
                }
            }
            _ => {}
        }
    }

    fn begin_stop(&mut self, cause: &str, step: &mut Step) {
        if self.stop.is_some() || self.forced.is_some() || self.children.has_ended(Child::Qemu) {
            return;
        }
        if self.execution.has_run() {
            let ask_agent = self.guest_agent.is_connected();
            self.stop = Some(Stop::begin(
                cause,
                self.wanted.powerdown_timeout(),
                ask_agent,
                step,
            ));
            self.execution.keep_running();
        } else {
            self.end_qemu(Ok("stopped before the guest's first instruction"), step);
        }
    }

    fn force_off(&mut self, when: &str, step: &mut Step) {
        let cause = match self.execution.recent_io_error(step.now) {
            _ if !self.responsive => "; QEMU was not answering".to_owned(),
            Some(cause) => format!("; it was paused, as {cause}"),
            None => String::new(),
        };
        let message =
            format!("the guest did not power off {when}, and was stopped by force{cause}");
        self.end_qemu(Err(Failure::new(Exit::ForcedOff, message)), step);
    }

    /// For a guest that cannot be asked to power off.
    fn fail(&mut self, message: impl std::fmt::Display, step: &mut Step) {
        let failure = self.fault.get_or_insert(Failure::failed(message)).clone();
        self.end_qemu(Err(failure), step);
    }

    fn end_qemu(&mut self, why: Result<&'static str, Failure>, step: &mut Step) {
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
        let result = match (&self.fault, &self.forced) {
            (Some(fault), _) => Err(fault.clone()),
            _ if powered_off => Ok("the guest powered off"),
            (None, Some(forced)) => forced.clone(),
            (None, None) => Err(self.children.failure()),
        };
        let unasked = powered_off && result.is_ok() && self.left_unasked;
        Outcome {
            result,
            stops_vm: unasked && self.wanted.latest.spec.guest_shutdown_stops,
        }
    }
}
