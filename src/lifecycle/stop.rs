//! Asks the guest to power off, until one deadline.

use std::time::Duration;

use super::event::{Call, Step, Time};

const AGENT_GRACE: Duration = Duration::from_secs(3);
/// A press during firmware or early boot is lost.
const PRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Stop {
    pub cause: String,
    pub began: Time,
    asked: Time,
    next_press: Time,
}

impl Stop {
    /// `timeout` has been running since `began`.
    pub fn begin(
        cause: &str,
        began: Time,
        timeout: Duration,
        ask_agent: bool,
        step: &mut Step,
    ) -> Self {
        let timeout = timeout.saturating_sub(step.now - began);
        let how = if ask_agent {
            "asking the guest agent"
        } else {
            "pressing the power button"
        };
        step.info(format!(
            "stopping ({cause}): {how}; the guest has {} s",
            timeout.as_secs()
        ));
        let mut next_press = step.now;
        if ask_agent {
            step.call(Call::AgentShutdown);
            next_press += AGENT_GRACE.min(timeout / 2);
        }
        Self {
            cause: cause.to_owned(),
            began,
            asked: step.now,
            next_press,
        }
    }

    pub fn agent_failed(&mut self, now: Time) {
        if now < self.asked + AGENT_GRACE {
            self.next_press = self.next_press.min(now);
        }
    }

    pub fn press_if_due(&mut self, step: &mut Step) {
        if self.next_press <= step.now {
            self.next_press = step.now + PRESS_INTERVAL;
            step.call(Call::PowerButton);
        }
    }

    pub fn next_press(&self) -> Time {
        self.next_press
    }
}
