//! Ends QEMU and then swtpm, and says what their ends mean.

use std::time::Duration;

use super::event::{Action, Child, ChildEnd, Step, Time};
use crate::api::Failure;

/// swtpm ends by itself when QEMU goes, unless QEMU never connected to it.
const SWTPM_PATIENCE: Duration = Duration::from_secs(2);
const SWTPM_GRACE: Duration = Duration::from_secs(3);
/// The last events and lines may be read after an exit is seen. A grandchild could keep a pipe open.
const LAST_EVENTS: Duration = Duration::from_secs(2);
/// A process that outlives SIGKILL by this long is stuck in the kernel.
const STUCK: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
struct Process {
    end: Option<ChildEnd>,
    terminate_at: Option<Time>,
    grace: Duration,
    kill_at: Option<Time>,
    abandon_at: Option<Time>,
    was_killed: bool,
}

impl Process {
    fn terminate(&mut self, at: Time, grace: Duration) {
        if self.next().is_none() {
            self.terminate_at = Some(at);
            self.grace = grace;
        }
    }

    fn escalate(&mut self, child: Child, step: &mut Step) {
        let now = step.now;
        if self.end.is_some() {
            return;
        }
        if self.terminate_at.take_if(|at| *at <= now).is_some() {
            step.act(Action::Terminate(child));
            self.kill_at = Some(now + self.grace);
        } else if self.kill_at.take_if(|at| *at <= now).is_some() {
            step.warn(format!(
                "{} did not end on SIGTERM; killing it",
                child.name()
            ));
            step.act(Action::Kill(child));
            self.was_killed = true;
            self.abandon_at = Some(now + STUCK);
        } else if self.abandon_at.take_if(|at| *at <= now).is_some() {
            step.error(format!(
                "{} is stuck in the kernel; check the host's storage",
                child.name()
            ));
            self.end = Some(ChildEnd::Signal("SIGKILL"));
        }
    }

    fn next(&self) -> Option<Time> {
        self.terminate_at
            .or(self.kill_at)
            .or(self.abandon_at)
            .filter(|_| self.end.is_none())
    }
}

impl Child {
    pub fn name(self) -> &'static str {
        match self {
            Self::Qemu => "QEMU",
            Self::Swtpm => "swtpm",
        }
    }
}

impl ChildEnd {
    /// With no guess at the cause.
    pub fn in_brief(self, name: &str) -> String {
        match self {
            Self::Code(code) => format!("{name} exited with code {code}"),
            Self::Signal(signal) => format!("{name} was killed by {signal}"),
        }
    }

    pub(super) fn describe(self, child: Child) -> String {
        let name = child.name();
        match self {
            Self::Signal("SIGKILL") => format!(
                "{name} was killed by SIGKILL, most likely by the OOM killer; check the kernel log \
                 and the memory limit"
            ),
            Self::Signal("SIGSYS") => format!(
                "{name} was killed by SIGSYS: its sandbox forbids something that it tried; check \
                 the extra arguments, or use --no-sandbox"
            ),
            _ => self.in_brief(name),
        }
    }
}

#[derive(Debug)]
pub(super) struct Children {
    qemu: Process,
    swtpm: Process,
    qmp_closed: bool,
    were_killed: bool,
    /// Of the serial port and the output of each child, those that have not ended.
    open_streams: u8,
    last_events_until: Option<Time>,
    /// Whether it was the guest's doing, and QEMU's word for the reason.
    shutdown: Option<(bool, String)>,
}

impl Children {
    pub fn new(has_swtpm: bool) -> Self {
        Self {
            qemu: Process::default(),
            swtpm: Process {
                end: (!has_swtpm).then_some(ChildEnd::Code(0)),
                ..Process::default()
            },
            qmp_closed: false,
            were_killed: false,
            open_streams: 2 + u8::from(has_swtpm),
            last_events_until: None,
            shutdown: None,
        }
    }

    /// QEMU has not begun to exit, and has not been told to.
    pub fn qemu_is_up(&self) -> bool {
        !self.qemu_is_leaving() && self.qemu.next().is_none()
    }

    pub fn qemu_is_leaving(&self) -> bool {
        self.qemu.end.is_some() || self.shutdown.is_some() || self.qmp_closed
    }

    pub fn has_ended(&self, child: Child) -> bool {
        match child {
            Child::Qemu => self.qemu.end.is_some(),
            Child::Swtpm => self.swtpm.end.is_some(),
        }
    }

    pub fn guest_powered_off(&self) -> bool {
        matches!(self.shutdown, Some((true, _))) && self.qemu.end == Some(ChildEnd::Code(0))
    }

    pub fn hung_after_power_off(&self) -> bool {
        matches!(self.shutdown, Some((true, _))) && self.qemu.was_killed
    }

    pub fn terminate_qemu(&mut self, at: Time, grace: Duration) {
        self.qemu.terminate(at, grace);
    }

    /// For a copy of the guest that must leave no trace. An orderly end would write to its files.
    pub fn kill_both(&mut self, step: &mut Step) {
        self.were_killed = true;
        for (child, process) in [
            (Child::Swtpm, &mut self.swtpm),
            (Child::Qemu, &mut self.qemu),
        ] {
            if process.end.is_none() {
                step.act(Action::Kill(child));
                (process.terminate_at, process.kill_at) = (None, None);
                process.abandon_at = Some(step.now + STUCK);
            }
        }
    }

    pub fn were_killed(&self) -> bool {
        self.were_killed
    }

    pub fn qemu_is_done_for(&self) -> bool {
        self.qemu.end.is_some() || self.were_killed
    }

    /// By its own decision.
    pub fn qemu_has_given_up(&self) -> bool {
        matches!(
            self.qemu.end,
            Some(ChildEnd::Code(1..) | ChildEnd::Signal("SIGABRT"))
        )
    }

    pub fn shutting_down(&mut self, by_guest: bool, reason: String) {
        self.shutdown.get_or_insert((by_guest, reason));
    }

    pub fn qmp_closed(&mut self) {
        self.qmp_closed = true;
    }

    pub fn drained(&mut self) {
        self.open_streams = self.open_streams.saturating_sub(1);
    }

    pub fn ended(&mut self, child: Child, end: ChildEnd, now: Time) {
        match child {
            Child::Qemu => self.qemu.end = Some(end),
            Child::Swtpm => self.swtpm.end = Some(end),
        }
        if self.qemu.end.is_some() {
            self.last_events_until = Some(now + LAST_EVENTS);
        }
    }

    /// Returns whether both are gone, and all that they said has been heard.
    pub fn reconcile(&mut self, step: &mut Step) -> bool {
        self.qemu.escalate(Child::Qemu, step);
        if self.qemu.end.is_none() {
            return false;
        }
        self.swtpm.terminate(step.now + SWTPM_PATIENCE, SWTPM_GRACE);
        self.swtpm.escalate(Child::Swtpm, step);
        self.last_events_until
            .take_if(|until| self.qmp_closed && self.open_streams == 0 || *until <= step.now);
        self.swtpm.end.is_some() && self.last_events_until.is_none()
    }

    pub fn next(&self) -> Option<Time> {
        [self.qemu.next(), self.swtpm.next(), self.last_events_until]
            .into_iter()
            .flatten()
            .min()
    }

    /// Why QEMU ended, where neither the guest nor the runner ended it.
    pub fn failure(&self) -> Failure {
        Failure::failed(match (self.qemu.end, &self.shutdown) {
            (Some(ChildEnd::Code(0) | ChildEnd::Signal("SIGKILL")), Some((false, reason))) => {
                format!(
                    "QEMU was ended by someone else ({reason}) before the guest had powered off"
                )
            }
            (end, _) => end.unwrap_or(ChildEnd::Code(0)).describe(Child::Qemu),
        })
    }
}
