//! Has the guest agent freeze the guest's file systems, and owes their thaw from that moment on.

use std::time::Duration;

use crate::lifecycle::event::{Answer, Call, CallError, Step, Time};
use crate::lifecycle::pace::Pace;

const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// An agent that refuses has as a rule thawed all the same, and only a hook of it has failed.
const MOST_REFUSALS: u32 = 3;

#[derive(Debug, Default)]
pub struct Freeze {
    is_owed: bool,
    is_freezing: bool,
    /// Why the file systems may not have been frozen from the freeze until the thaw.
    doubt: Option<String>,
    refusals: u32,
    thaw: Pace,
}

impl Freeze {
    pub fn begin(&mut self, step: &mut Step) {
        (self.is_owed, self.is_freezing) = (true, true);
        (self.doubt, self.refusals, self.thaw) = (None, 0, Pace::default());
        step.call(Call::AgentFreeze);
    }

    /// For a guest that another runner has failed to thaw.
    pub fn inherit(&mut self) {
        self.is_owed = true;
        self.thaw.restart();
    }

    pub fn is_owed(&self) -> bool {
        self.is_owed
    }

    pub fn is_freezing(&self) -> bool {
        self.is_freezing
    }

    /// The first thaw has neither been confirmed nor failed.
    pub fn is_thawing(&self) -> bool {
        self.is_owed && self.thaw.attempts() == 0
    }

    /// No late reply can be taken for that of another freeze.
    pub fn is_at_rest(&self) -> bool {
        !self.is_freezing && !self.thaw.is_in_flight()
    }

    pub fn doubt(&self) -> Option<&str> {
        self.doubt.as_deref()
    }

    pub fn frozen(&mut self, result: Result<Answer, CallError>) {
        self.is_freezing = false;
        if let Err(error) = result {
            // It undoes a freeze that fails, and one that was there before is not ours to thaw.
            self.is_owed &= !matches!(error, CallError::Refused(_));
            self.doubt = Some(format!("the guest agent: {error}"));
        }
    }

    /// It need not wait for the freeze, as the agent takes its commands in order.
    pub fn end(&mut self, step: &mut Step) {
        if self.is_owed && self.thaw.is_idle() {
            self.thaw.hurry();
        }
        self.reconcile(step);
    }

    pub fn thawed(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.thaw.finished();
        let Err(error) = result else {
            if std::mem::take(&mut self.is_owed) && self.thaw.attempts() > 0 {
                step.info("the guest's file systems are thawed");
            }
            return;
        };
        // That is how Windows says that it has thawed too early.
        if let CallError::Refused(why) = &error {
            self.doubt.get_or_insert(format!("the guest agent: {why}"));
            self.refusals += 1;
        }
        if self.is_owed && self.thaw.attempts() == 0 {
            step.warn(format!(
                "the guest agent has not confirmed the thaw: {error}"
            ));
        }
        self.is_owed &= self.refusals < MOST_REFUSALS;
        self.thaw.back_off_at_most(step.now, LONGEST_DELAY);
    }

    pub fn guest_was_reset(&mut self) {
        if std::mem::take(&mut self.is_owed) {
            self.doubt = Some("the guest was reset".into());
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        if !self.is_owed {
            self.thaw.cancel();
        } else if self.thaw.take(step.now) {
            step.call(Call::AgentThaw);
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.thaw.next()
    }

    pub fn warning(&self) -> Option<String> {
        (self.is_owed && self.thaw.attempts() > 0).then(|| {
            "the guest's file systems may still be frozen, as its agent does not confirm the thaw; \
             the runner keeps asking, and a reset ends the freeze"
                .to_owned()
        })
    }
}
