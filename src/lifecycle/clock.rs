//! Has the guest agent set the guest's clock, which falls behind while the guest stands still.

use super::event::{Answer, Call, CallError, Step, Time};
use super::pace::Pace;
use crate::spec::VmSpec;

#[derive(Debug)]
pub(super) struct Clock {
    follows_host: bool,
    stands_still: bool,
    set: Pace,
    has_warned: bool,
}

impl Clock {
    pub fn new(spec: &VmSpec) -> Self {
        Self {
            // With the others, the user has asked for a time that is not the host's.
            follows_host: spec.rtc_clock != "vm" && ["utc", "localtime"].contains(&&*spec.rtc_base),
            stands_still: false,
            set: Pace::default(),
            has_warned: false,
        }
    }

    pub fn stopped(&mut self) {
        self.stands_still = true;
        self.set.cancel();
    }

    pub fn resumed(&mut self) {
        if std::mem::take(&mut self.stands_still) && self.follows_host {
            self.set.restart();
        }
    }

    /// A guest that boots reads the time anew.
    pub fn was_reset(&mut self) {
        self.set.cancel();
    }

    pub fn was_set(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.set.finished();
        match result {
            Ok(_) => {}
            Err(CallError::Refused(why)) => {
                if !std::mem::replace(&mut self.has_warned, true) {
                    step.warn(format!(
                        "the guest's clock may be behind after the pause, as its agent says: {why}"
                    ));
                }
            }
            Err(_) if self.stands_still => {}
            Err(_) => self.set.back_off(step.now),
        }
    }

    /// Only while the agent answers, like [`Self::next`].
    pub fn reconcile(&mut self, step: &mut Step) {
        if self.set.take(step.now) {
            step.call(Call::AgentSetTime);
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.set.next()
    }
}
