//! A save or a hand-over from its request to its end, over as many tries as it takes.

use std::time::Duration;

use super::giving::{Giving, NO_STANDBY};
use super::timer::{Timer, Wait};
use crate::api::Way;
use crate::api::status::{Job, Progress};
use crate::lifecycle::event::Time;

/// For one that was asked for, and so has no `powerdownTimeout`.
const LONGEST: Duration = Duration::from_secs(3600);
const SETTLING: Wait = Wait::new("QEMU and the devices to come to rest", 130);
const PARTING: Wait = Wait::new("the standby to take the lock", 15);

#[derive(Debug)]
pub(super) enum Stage {
    /// Until nothing is under way that changes the machine.
    Settling,
    Inspecting,
    Giving(Giving),
    /// The guest has gone.
    Parting,
}

#[derive(Debug)]
pub struct Departure {
    pub(super) way: Way,
    pub(super) stage: Stage,
    pub(super) timer: Timer,
    began: Time,
    /// When SIGTERM came.
    pub(super) signalled: Option<Time>,
    /// Why and since when the guest is to be powered down instead.
    pub(super) stop: Option<(String, Time)>,
    pub(super) is_called_off: bool,
    /// The machine has changed since it was described.
    pub(super) is_outdated: bool,
    job: u64,
    bytes: Option<(u64, u64)>,
}

impl Departure {
    pub(super) fn new(way: Way, job: u64, now: Time) -> Self {
        Self {
            way,
            stage: Stage::Settling,
            timer: Timer::new(SETTLING, now),
            began: now,
            signalled: None,
            stop: None,
            is_called_off: false,
            is_outdated: false,
            job,
            bytes: None,
        }
    }

    pub(super) fn try_again(&mut self, way: Way, now: Time) {
        (self.way, self.stage) = (way, Stage::Settling);
        (self.is_outdated, self.bytes) = (false, None);
        self.timer = Timer::new(SETTLING, now);
    }

    pub(super) fn wait(&self) -> Wait {
        match &self.stage {
            Stage::Settling | Stage::Inspecting => SETTLING,
            Stage::Giving(giving) => giving.wait(),
            Stage::Parting => PARTING,
        }
    }

    /// After SIGTERM, a standby may come later.
    pub(super) fn has_waited_in_vain(&self, now: Time) -> bool {
        self.timer.has_expired(now) && !(self.signalled.is_some() && self.wait() == NO_STANDBY)
    }

    /// Why it is time to try the next way.
    pub(super) fn overdue(&self, timeout: Duration, now: Time) -> Option<String> {
        let (since, share, name) = match (self.signalled, self.way) {
            (Some(at), Way::Handover) => (at, timeout / 2, "half of powerdownTimeout"),
            (Some(at), Way::Save) => (at, timeout * 3 / 4, "three quarters of powerdownTimeout"),
            (None, _) => (self.began, LONGEST, "an hour"),
        };
        let what = self.wait().what;
        (since + share <= now).then(|| format!("it was still waiting for {what} after {name}"))
    }

    /// When `powerdownTimeout` began to run.
    pub fn stopping_since(&self) -> Option<Time> {
        self.signalled.or(self.stop.as_ref().map(|it| it.1))
    }

    pub fn has_the_guest(&self) -> bool {
        matches!(&self.stage, Stage::Giving(giving) if giving.has_the_guest())
    }

    pub(super) fn progressed(&mut self, done: u64, total: u64, now: Time) {
        if self.bytes.replace((done, total)) != Some((done, total)) {
            self.timer.progressed(now);
        }
    }

    pub fn job(&self, now: Time) -> Job {
        Job {
            id: self.job,
            seconds: now.saturating_sub(self.began).as_secs(),
            progress: Progress {
                kind: self.way.name().to_owned(),
                done: self.bytes.map_or(0, |it| it.0),
                total: self.bytes.map(|it| it.1),
            },
        }
    }

    pub fn reason(&self) -> String {
        format!("{}: waiting for {}", self.title(), self.wait().what)
    }

    pub(super) fn title(&self) -> &'static str {
        match self.way {
            Way::Save => "save",
            Way::Handover => "hand-over",
        }
    }

    /// The guest stands still for a save.
    pub fn pauses(&self) -> bool {
        self.way == Way::Save && self.has_the_guest()
    }
}
