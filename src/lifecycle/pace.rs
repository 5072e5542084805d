//! When to make a call again.

use std::time::Duration;

use super::event::Time;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// Keeps one kind of call to one at a time, and backs off while it does not have its effect.
#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    in_flight: bool,
    due: Option<Time>,
    attempts: u32,
}

impl Pace {
    pub fn due_at_once() -> Self {
        Self {
            due: Some(Time::ZERO),
            ..Self::default()
        }
    }

    /// Something has changed, so what an earlier call brings may be out of date.
    pub fn hurry(&mut self) {
        self.due = Some(Time::ZERO);
    }

    /// Hurries, and forgets the back-off.
    pub fn restart(&mut self) {
        self.attempts = 0;
        self.hurry();
    }

    pub fn cancel(&mut self) {
        self.due = None;
    }

    /// Whether to make the call now. If so, [`Self::finished`] must follow.
    pub fn take(&mut self, now: Time) -> bool {
        let ready = self.next().is_some_and(|due| due <= now);
        if ready {
            self.in_flight = true;
            self.due = None;
        }
        ready
    }

    pub fn finished(&mut self) {
        self.in_flight = false;
    }

    /// Tries again later, unless that is planned already.
    pub fn back_off(&mut self, now: Time) {
        self.back_off_at_most(now, LONGEST_DELAY);
    }

    pub fn back_off_at_most(&mut self, now: Time, longest: Duration) {
        if self.due.is_none() {
            self.due = Some(now + (FIRST_DELAY * (1 << self.attempts.min(8))).min(longest));
            self.attempts = self.attempts.saturating_add(1);
        }
    }

    /// For a call that has not failed, but came too early.
    pub fn repeat_at(&mut self, time: Time) {
        self.due.get_or_insert(time);
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight
    }

    /// Nothing is under way or planned.
    pub fn is_idle(&self) -> bool {
        !self.in_flight && self.due.is_none()
    }

    pub fn next(&self) -> Option<Time> {
        self.due.filter(|_| !self.in_flight)
    }
}
