//! Brings the guest's RAM to its target: with virtio-mem above the boot RAM, and the balloon below.

use super::event::{Answer, Call, CallError, Step, Time};
use super::pace::Pace;
use crate::api::status::Level;
use crate::machine::ram_sizes::{Bounds, Shares};
use crate::spec::Bytes;

/// The balloon moves in pages of this size.
const PAGE: u64 = 4096;
/// A target that is still unmet after this many tries, about a minute, gets one warning.
const PATIENCE: u32 = 7;

#[derive(Debug)]
pub(super) struct Ram {
    desired: Bytes,
    bounds: Bounds,
    current: Option<Shares>,
    /// A reset empties the balloon, but QEMU gives this old size until a driver moves it again.
    before_reset: Option<Bytes>,
    /// The target that QEMU is known to hold.
    told: Option<Shares>,
    query: Pace,
    set: Pace,
    refusal: Option<String>,
    warned: bool,
}

impl Ram {
    pub fn new(desired: Bytes, bounds: Bounds) -> Self {
        Self {
            desired: bounds.nearest(desired),
            bounds,
            current: None,
            before_reset: None,
            told: Some(bounds.shares(bounds.boot)),
            query: Pace::due_at_once(),
            set: Pace::due_at_once(),
            refusal: None,
            warned: false,
        }
    }

    /// Returns whether the target is a new one.
    pub fn want(&mut self, target: Bytes, step: &mut Step) -> bool {
        let target = self.bounds.nearest(target);
        let is_new = std::mem::replace(&mut self.desired, target) != target;
        if is_new {
            step.info(format!("RAM: changing from {} to {target}", self.total()));
            self.set.restart();
            self.warned = false;
        }
        is_new
    }

    fn target(&self) -> Shares {
        self.bounds.shares(self.desired)
    }

    fn total(&self) -> Bytes {
        self.current.map_or(self.bounds.boot, Shares::total)
    }

    pub fn look_again(&mut self) {
        self.query.hurry();
    }

    pub fn was_reset(&mut self) {
        self.before_reset = self.before_reset.or(self.current.map(|it| it.boot));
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
        self.current.is_some() && (self.told == Some(self.target()) || self.refusal.is_some())
    }

    fn is_met(&self) -> bool {
        let target = self.target();
        self.current.is_some_and(|current| {
            current.boot.0.abs_diff(target.boot.0) < PAGE && current.plugged == target.plugged
        })
    }

    pub fn queried(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.query.finished();
        let Ok(Answer::Ram(mut shares)) = result else {
            return self.query.back_off(step.now);
        };
        self.before_reset.take_if(|old| *old != shares.boot);
        shares.boot = self.before_reset.map_or(shares.boot, |_| self.bounds.boot);
        let moved = (self.current.replace(shares)).is_some_and(|before| before != shares);
        if moved && self.is_met() {
            step.info(format!("RAM: now {}", self.target().total()));
        } else if !self.is_met() && self.set.is_idle() {
            self.set.back_off(step.now);
        }
    }

    pub fn was_set(&mut self, target: Shares, result: Result<Answer, CallError>, now: Time) {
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
            let can_plug = self.bounds.can_plug();
            step.call(Call::QueryRam { can_plug });
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        let believed_met =
            self.is_met() || (self.current.is_none() && self.desired == self.bounds.boot);
        if believed_met && self.told == Some(self.target()) && !self.set.is_in_flight() {
            return self.set.cancel();
        }
        if self.set.take(step.now) {
            step.call(Call::SetRam(self.target()));
            if let (PATIENCE.., false, Some(reason)) =
                (self.set.attempts(), self.warned, self.reason())
            {
                self.warned = true;
                let (current, desired) = (self.total(), self.desired);
                step.warn(format!("RAM: {current} instead of {desired}: {reason}"));
            }
        }
    }

    fn reason(&self) -> Option<String> {
        let target = self.target();
        let under_way = match self.current {
            _ if self.is_met() => return None,
            None => "QEMU is starting",
            Some(Shares { plugged, .. }) if plugged > target.plugged => {
                "the guest has not given up all the memory yet; it can only give what it can move"
            }
            Some(Shares { plugged, .. }) if plugged < target.plugged => match plugged {
                Some(Bytes(0)) => {
                    "the guest has taken no memory; it needs a running virtio-mem driver"
                }
                _ => {
                    "the guest has not taken all the memory yet; it must bring added memory online"
                }
            },
            Some(current) if current.boot == self.bounds.boot => {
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
            current: self.current.map_or(0, |current| current.total().0),
            desired: self.desired.0,
            maximum: self.bounds.maximum.0,
            reason: self.reason(),
            needs_restart: false,
        }
    }
}
