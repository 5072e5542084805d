//! Whether the guest's CPUs run, and whether they should.

use std::time::Duration;

use super::event::{Answer, Call, CallError, Step, Time};
use super::pace::Pace;
use crate::api::Refusal;

/// A guest that waits for disk space tries again at least this often.
const LONGEST_RESUME_DELAY: Duration = Duration::from_secs(10);
/// An I/O error after this much quiet is a new one.
const QUIET: Duration = Duration::from_secs(30);
/// Once a flush of cached writes has failed, QEMU fails every later one.
const OUTLOOK: &str = "the guest resumes once the write succeeds; cached I/O may need a restart";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RunState {
    Running,
    IoError,
    InternalError,
    /// Before the first instruction, or after a reset while the guest stood still.
    Prelaunch,
    /// By a command or a debugger.
    Paused(String),
    /// Never resumed: after a migration, for one, a second copy would write to the same disks.
    Other(String),
}

pub(super) enum IoCause {
    NoSpace,
    Corrupt,
    Other(String),
}

#[derive(Debug, Default)]
pub(super) struct Execution {
    /// By `--paused` or `vmrunner pause`.
    held: bool,
    /// A stop needs the guest to run, whoever paused it.
    must_run: bool,
    /// `cont` and `stop` are owed until QEMU has taken them.
    owed: bool,
    reset_is_owed: bool,
    /// QEMU can go from one paused state to another without an event. So `cont`, and a reset, after
    /// which the state is forgotten, are sent only in the step that a query is answered in.
    is_fresh: bool,
    /// One of them waits for that answer.
    pub is_looking: bool,
    has_run: bool,
    observed: Option<RunState>,
    io_error: Option<(String, Time)>,
    query: Pace,
    command: Pace,
}

impl Execution {
    pub fn new(held: bool) -> Self {
        Self {
            held,
            ..Self::default()
        }
    }

    /// The guest may have run an instruction.
    pub fn has_run(&self) -> bool {
        self.has_run
    }

    pub fn observed(&self) -> Option<&RunState> {
        self.observed.as_ref()
    }

    /// As far as is known, and not only about to.
    pub fn stands_still(&self) -> bool {
        self.observed != Some(RunState::Running)
    }

    /// The machine is ready for its first instruction.
    pub fn begin(&mut self) {
        if self.held {
            self.query.hurry();
        } else {
            self.owe();
        }
    }

    /// For a guest that has run elsewhere. Returns whether it is to stand still.
    pub fn inherit(&mut self, is_paused: bool) -> bool {
        self.has_run = true;
        self.held |= is_paused;
        self.held
    }

    /// And does not only wait for its disk.
    pub fn is_meant_to_stand_still(&self) -> bool {
        self.held || (!self.owed && matches!(self.observed, Some(RunState::Paused(_))))
    }

    pub fn hold(&mut self, held: bool) {
        self.held = held;
        self.owe();
    }

    pub fn reset(&mut self) {
        self.reset_is_owed = true;
    }

    /// Before a reset or a resume. Where this passes wrongly, the next query drops them.
    pub fn check_resumable(&self) -> Result<(), Refusal> {
        match &self.observed {
            Some(RunState::Other(name)) => Err(Refusal::NotResumable(name.clone())),
            _ => Ok(()),
        }
    }

    pub fn keep_running(&mut self) {
        (self.must_run, self.held) = (true, false);
        if self.owed || self.observed != Some(RunState::Running) || self.command.is_in_flight() {
            self.owe();
        }
    }

    fn owe(&mut self) {
        self.owed = true;
        self.command.restart();
    }

    pub fn look_again(&mut self) {
        self.query.hurry();
    }

    pub fn io_error(&mut self, disk: &str, cause: IoCause, step: &mut Step) {
        let text = match cause {
            IoCause::NoSpace => format!("the host has no space left for disk {disk}; {OUTLOOK}"),
            IoCause::Corrupt => format!("the image of disk {disk} is corrupt"),
            IoCause::Other(why) => format!(
                "the host gave an I/O error ({why}), or a quota is used up, for disk {disk}; \
                 {OUTLOOK}"
            ),
        };
        if self
            .io_error
            .as_ref()
            .is_none_or(|(last, at)| *last != text || step.now > *at + QUIET)
        {
            step.error(format!("paused: {text}"));
        }
        if self
            .io_error
            .as_ref()
            .is_some_and(|(_, at)| step.now > *at + QUIET)
        {
            self.command.restart();
        }
        self.io_error = Some((text, step.now));
        self.query.hurry();
    }

    pub fn queried(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.query.finished();
        let Ok(Answer::RunState(name)) = result else {
            return self.query.back_off(step.now);
        };
        let state = match name.as_str() {
            "running" => RunState::Running,
            "io-error" => RunState::IoError,
            "internal-error" => RunState::InternalError,
            "prelaunch" => RunState::Prelaunch,
            "paused" | "debug" => RunState::Paused(name),
            _ => RunState::Other(name),
        };
        // Someone else, such as gdb, may have started the guest.
        self.has_run |= state != RunState::Prelaunch;
        self.is_fresh = true;
        if matches!(state, RunState::Other(_)) {
            (self.owed, self.reset_is_owed) = (false, false);
        }
        match (&self.observed, &state) {
            (Some(RunState::Running), RunState::Paused(_) | RunState::Other(_)) => {
                step.info("paused")
            }
            (Some(RunState::Paused(_) | RunState::Prelaunch), RunState::Running) => {
                step.info("resumed")
            }
            _ => {}
        }
        self.observed = Some(state);
        if self.should_resume() && self.command.is_idle() {
            self.command
                .back_off_at_most(step.now, LONGEST_RESUME_DELAY);
        }
    }

    fn should_resume(&self) -> bool {
        match &self.observed {
            Some(RunState::IoError) => !self.held,
            // A reset leaves a guest that waited for its disk in this state.
            Some(RunState::Prelaunch) => self.has_run && !self.held,
            Some(RunState::Paused(_)) => self.must_run,
            _ => false,
        }
    }

    pub fn commanded(&mut self, call: &Call, result: Result<Answer, CallError>, step: &mut Step) {
        self.command.finished();
        self.query.hurry();
        match result {
            Ok(_) => self.owed &= self.held != (*call == Call::Pause),
            Err(error) => {
                if self.command.attempts() == 0 && error != CallError::Closed {
                    step.warn(format!(
                        "QEMU did not start or stop the guest's CPUs: {error}"
                    ));
                }
                self.command
                    .back_off_at_most(step.now, LONGEST_RESUME_DELAY);
            }
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        if !self.owed && !self.should_resume() {
            self.command.cancel();
        }
        let resumes = !self.held && self.command.next().is_some_and(|due| due <= step.now);
        let is_stale = !std::mem::take(&mut self.is_fresh) && self.observed.is_some();
        self.is_looking = is_stale && (resumes || self.reset_is_owed);
        if self.is_looking && self.query.is_idle() {
            self.query.hurry();
        }
        if !self.is_looking && std::mem::take(&mut self.reset_is_owed) {
            step.call(Call::Reset);
        }
        if !self.is_looking && self.command.take(step.now) {
            self.has_run |= !self.held;
            step.call(if self.held {
                Call::Pause
            } else {
                Call::Continue
            });
        }
        if self.query.take(step.now) {
            step.call(Call::QueryRunState);
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.query
            .next()
            .into_iter()
            .chain(self.command.next().filter(|_| !self.is_looking))
            .min()
    }

    /// Of a guest that waits for its disk, also in the moments in which it tries again.
    pub fn recent_io_error(&self, now: Time) -> Option<&str> {
        let (text, at) = self.io_error.as_ref()?;
        text.split("; ").next().filter(|_| now <= *at + QUIET)
    }

    pub fn pause_reason(&self) -> Option<String> {
        Some(match (self.observed.as_ref()?, &self.io_error) {
            (RunState::Running, _) => return None,
            (RunState::IoError, Some((text, _))) => text.clone(),
            (RunState::IoError, None) => "a disk gave an I/O error".into(),
            (RunState::InternalError, _) => "KVM reported an internal error".into(),
            (RunState::Paused(_) | RunState::Prelaunch, _) if self.held => {
                "on request; `vmrunner resume` continues".into()
            }
            (RunState::Prelaunch, _) => "QEMU is in state `prelaunch`".into(),
            (RunState::Paused(name) | RunState::Other(name), _) => {
                format!("QEMU is in state `{name}`")
            }
        })
    }
}
