//! Counts the guest's resets, and knows a loop of them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::api::{Ailment, AilmentKind};
use crate::lifecycle::event::{Step, Time};

/// This many within [`WINDOW`] are a loop. One reboot can take two: BIOS resets the machine again.
const LOOP: usize = 8;
const WINDOW: Duration = Duration::from_secs(180);
/// A loop is over when it has missed three turns, and at the earliest after this long.
const QUIET: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Resets {
    pub count: u64,
    latest: VecDeque<Time>,
    loops_until: Option<Time>,
}

impl Resets {
    pub fn happened(&mut self, by_guest: bool, step: &mut Step) {
        self.count += 1;
        if self.loops_until.is_none() {
            let what = if by_guest {
                "has reset itself"
            } else {
                "was reset"
            };
            step.info(format!(
                "the guest {what} (reset {} of this run)",
                self.count
            ));
        }
        self.latest.push_back(step.now);
        self.latest.retain(|at| step.now <= *at + WINDOW);
        self.latest.drain(..self.latest.len().saturating_sub(LOOP));
        if self.latest.len() == LOOP {
            let pairs = self.latest.iter().zip(self.latest.iter().skip(1));
            let turn = pairs.map(|(first, next)| *next - *first).max();
            self.loops_until = Some(step.now + QUIET.max(turn.unwrap_or_default() * 3));
        }
    }

    pub fn forget(&mut self, now: Time) {
        if self.loops_until.take_if(|until| *until <= now).is_some() {
            self.latest.clear();
        }
    }

    pub fn ailment(&self) -> Option<Ailment> {
        let text = "the guest resets again and again; `vmrunner console` or `vmrunner screenshot` \
                    may show why";
        (self.loops_until).map(|_| AilmentKind::ResetLoop.of("", text))
    }

    pub fn next(&self) -> Option<Time> {
        self.loops_until
    }
}
