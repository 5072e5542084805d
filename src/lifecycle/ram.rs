//! Brings the guest's RAM to its target with the balloon.

use super::event::{Answer, Call, CallError, Step, Time};
use super::pace::Pace;
use crate::api::status::Level;
use crate::spec::Bytes;

/// The balloon moves in pages of this size.
const PAGE: u64 = 4096;
/// A target that is still unmet after this many tries, about a minute, gets one warning.
const PATIENCE: u32 = 7;

#[derive(Debug)]
pub(super) struct Ram {
    desired: Bytes,
    maximum: Bytes,
    current: Option<Bytes>,
    /// A reset empties the balloon, but QEMU gives this old size until a driver moves it again.
    before_reset: Option<Bytes>,
    /// The target that QEMU is known to hold.
    told: Option<Bytes>,
    query: Pace,
    set: Pace,
    refusal: Option<String>,
    warned: bool,
}

impl Ram {
    pub fn new(desired: Bytes, maximum: Bytes) -> Self {
        Self {
            desired,
            maximum,
            current: None,
            before_reset: None,
            told: Some(maximum),
            query: Pace::due_at_once(),
            set: Pace::due_at_once(),
            refusal: None,
            warned: false,
        }
    }

    pub fn want(&mut self, target: Bytes, step: &mut Step) {
        let target = target.min(self.maximum);
        if target != self.desired {
            step.info(format!(
                "RAM: changing from {} to {target}",
                self.current.unwrap_or(self.maximum)
            ));
            self.desired = target;
            self.set.restart();
            self.warned = false;
        }
    }

    pub fn look_again(&mut self) {
        self.query.hurry();
    }

    pub fn was_reset(&mut self) {
        self.before_reset = self.before_reset.or(self.current);
        self.look_again();
    }

    /// These events lag, so one may be from before a reset. A driver moves the balloon in steps,
    /// and so gives other sizes even on its way back to the old one.
    pub fn balloon_moved(&mut self, size: Bytes) {
        self.before_reset.take_if(|old| *old != size);
        self.look_again();
    }

    /// QEMU has the target, or has refused it.
    pub fn is_prepared(&self) -> bool {
        self.current.is_some() && (self.told == Some(self.desired) || self.refusal.is_some())
    }

    fn is_met(&self) -> bool {
        self.current
            .is_some_and(|current| current.0.abs_diff(self.desired.0) < PAGE)
    }

    pub fn queried(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.query.finished();
        let Ok(Answer::Balloon(size)) = result else {
            return self.query.back_off(step.now);
        };
        self.before_reset.take_if(|old| *old != size);
        let size = self.before_reset.map_or(size, |_| self.maximum);
        let moved = self
            .current
            .replace(size)
            .is_some_and(|before| before != size);
        if moved && self.is_met() {
            step.info(format!("RAM: now {}", self.desired));
        } else if !self.is_met() && self.set.is_idle() {
            self.set.back_off(step.now);
        }
    }

    pub fn was_set(&mut self, target: Bytes, result: Result<Answer, CallError>, now: Time) {
        self.set.finished();
        self.set.back_off(now);
        // Size events lag, and may be all that a stuck guest never sends.
        self.query.hurry();
        self.told = result.is_ok().then_some(target);
        self.refusal = result
            .err()
            .map(|error| format!("QEMU did not take the target: {error}"));
    }

    pub fn observe(&mut self, step: &mut Step) {
        if self.query.take(step.now) {
            step.call(Call::QueryBalloon);
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        let believed_met =
            self.is_met() || (self.current.is_none() && self.desired == self.maximum);
        if believed_met && self.told == Some(self.desired) && !self.set.is_in_flight() {
            return self.set.cancel();
        }
        if self.set.take(step.now) {
            step.call(Call::SetBalloon(self.desired));
            if let (PATIENCE.., false, Some(reason)) =
                (self.set.attempts(), self.warned, self.reason())
            {
                self.warned = true;
                let current = self.current.unwrap_or(self.maximum);
                step.warn(format!(
                    "RAM: {current} instead of {}: {reason}",
                    self.desired
                ));
            }
        }
    }

    fn reason(&self) -> Option<String> {
        let under_way = match self.current {
            _ if self.is_met() => return None,
            None => "QEMU is starting",
            Some(current) if current == self.maximum => {
                "the guest has given back no memory; it needs a running virtio balloon driver"
            }
            Some(_) => "the guest's balloon has not reached the target",
        };
        self.refusal.clone().or(Some(under_way.to_owned()))
    }

    pub fn next_query(&self) -> Option<Time> {
        self.query.next()
    }

    pub fn next_change_at(&self) -> Option<Time> {
        self.set.next()
    }

    pub fn level(&self) -> Level {
        Level {
            current: self.current.map_or(0, |current| current.0),
            desired: self.desired.0,
            maximum: self.maximum.0,
            reason: self.reason(),
            needs_restart: false,
        }
    }
}
