//! A value that QEMU is given once for each change, and again until it has taken it.

use super::event::{Answer, CallError, Time};
use super::pace::Pace;

#[derive(Debug)]
pub(super) struct Delivery<T> {
    wanted: T,
    /// `None` where it is not known.
    applied: Option<T>,
    last_taken: Option<T>,
    pace: Pace,
    error: Option<CallError>,
}

impl<T: Clone + PartialEq> Delivery<T> {
    pub fn new(wanted: T, applied: Option<T>) -> Self {
        Self {
            wanted,
            last_taken: applied.clone(),
            applied,
            pace: Pace::due_at_once(),
            error: None,
        }
    }

    pub fn wanted(&self) -> &T {
        &self.wanted
    }

    pub fn last_taken(&self) -> Option<&T> {
        self.last_taken.as_ref()
    }

    pub fn is_in_flight(&self) -> bool {
        self.pace.is_in_flight()
    }

    pub fn want(&mut self, value: &T) {
        if *value != self.wanted {
            self.wanted = value.clone();
            self.error = None;
            self.pace.restart();
        }
    }

    pub fn hurry(&mut self) {
        self.pace.hurry();
    }

    pub fn is_applied(&self) -> bool {
        self.applied.as_ref() == Some(&self.wanted) && !self.pace.is_in_flight()
    }

    pub fn error(&self) -> Option<&CallError> {
        self.error.as_ref()
    }

    /// The value to give to QEMU now, if any.
    pub fn take(&mut self, now: Time) -> Option<T> {
        if self.is_applied() {
            self.pace.cancel();
        }
        self.pace.take(now).then(|| self.wanted.clone())
    }

    /// Returns what is worth a line in the log: success, or an error unlike the last.
    pub fn finished(
        &mut self,
        value: T,
        result: Result<Answer, CallError>,
        now: Time,
    ) -> Option<Result<(), CallError>> {
        self.pace.finished();
        self.pace.back_off(now);
        self.applied = result.is_ok().then_some(value);
        self.last_taken = self.applied.clone().or(self.last_taken.take());
        let last = std::mem::replace(&mut self.error, result.err());
        match &self.error {
            None => Some(Ok(())),
            Some(error) => (self.error != last).then(|| Err(error.clone())),
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.pace.next()
    }
}
