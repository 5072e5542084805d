//! When to ask again, and when to stop waiting.

use std::time::Duration;

use crate::lifecycle::event::Time;

const SOONEST: Duration = Duration::from_millis(1);
const LATEST: Duration = Duration::from_millis(200);

/// What is being waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// Goes after "waiting for".
    pub what: &'static str,
    /// Without any progress.
    pub patience: Duration,
}

impl Wait {
    pub const fn new(what: &'static str, seconds: u64) -> Self {
        let patience = Duration::from_secs(seconds);
        Self { what, patience }
    }

    pub fn in_vain(self) -> String {
        let (seconds, what) = (self.patience.as_secs(), self.what);
        format!("waited {seconds} s in vain for {what}")
    }
}

/// It asks often at the start of a wait, as the guest may be standing still, and less often later.
#[derive(Debug)]
pub struct Timer {
    wait: Wait,
    began: Time,
    last_progress: Time,
    poll_at: Time,
    /// A question that was under way at the last event may bring what was true before it.
    is_behind: bool,
}

impl Timer {
    pub fn new(wait: Wait, now: Time) -> Self {
        Self {
            wait,
            began: now,
            last_progress: now,
            poll_at: now + SOONEST,
            is_behind: false,
        }
    }

    pub fn follow(&mut self, wait: Wait, now: Time) {
        if wait != self.wait {
            *self = Self::new(wait, now);
        }
    }

    pub fn progressed(&mut self, now: Time) {
        self.last_progress = now;
    }

    pub fn hurry(&mut self) {
        (self.poll_at, self.is_behind) = (Time::ZERO, true);
    }

    pub fn answered(&mut self) {
        if std::mem::take(&mut self.is_behind) {
            self.poll_at = Time::ZERO;
        }
    }

    pub fn take_poll(&mut self, now: Time) -> bool {
        let is_due = self.poll_at <= now;
        if is_due {
            self.poll_at = now + ((now - self.began) / 16).clamp(SOONEST, LATEST);
        }
        is_due
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.last_progress + self.wait.patience <= now
    }

    /// An expiry is noticed at the next poll.
    pub fn next(&self) -> Time {
        self.poll_at
    }
}
