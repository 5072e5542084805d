//! How long a start and a stop may take, and what happens when that time is up.

use std::time::Duration;

use super::{Phase, START_TIMEOUT, Vm};
use crate::lifecycle::event::{Step, Time};
use crate::lifecycle::transit::arrival::Arrival;
use crate::lifecycle::transit::departure::Departure;

const DISCARDED: &str = "the guest was switched off, as an ephemeral run has nothing to keep";
/// With QEMU's exit, it fits into the few seconds that CI systems give a cancelled job.
const DISPOSABLE_TIMEOUT: Duration = Duration::from_secs(5);

impl Vm {
    /// When `powerdownTimeout` began to run.
    pub fn stopping_since(&self) -> Option<Time> {
        let departure = self.departure.as_ref().and_then(Departure::stopping_since);
        let arrival = self.arrival.as_ref().and_then(|it| it.stopped_at);
        departure
            .or(arrival)
            .or(self.stop.as_ref().map(|it| it.began))
    }

    /// Nothing is lost if it does not power off, and nobody has asked to wait for that.
    fn is_disposable(&self) -> bool {
        let has_timeout = self.wanted.latest.spec.has_powerdown_timeout;
        self.is_ephemeral && !self.writes_past_overlays && !has_timeout
    }

    pub(super) fn stop_timeout(&self) -> Duration {
        match self.is_disposable() {
            true => DISPOSABLE_TIMEOUT,
            false => self.wanted.powerdown_timeout(),
        }
    }

    /// Of the stop, or else of the start.
    pub fn deadline(&self) -> Option<Time> {
        match self.stopping_since() {
            _ if self.forced.is_some() || self.children.qemu_is_done_for() => None,
            // The spec's present timeout, which may change during the stop.
            Some(since) => Some(since + self.stop_timeout()),
            // A guest that has arrived is a running one, whose QEMU may hang for as long as it likes.
            None if self.phase == Phase::Arriving
                || self.arrival.as_ref().is_some_and(Arrival::is_owned) =>
            {
                None
            }
            None => (self.phase != Phase::Started).then_some(self.start_deadline),
        }
    }

    pub(super) fn enforce_deadline(&mut self, step: &mut Step) {
        if self.deadline().is_some_and(|deadline| deadline <= step.now) {
            if self.stopping_since().is_some() && self.is_disposable() {
                self.end_qemu(Ok(DISCARDED), step);
            } else if self.stopping_since().is_some() {
                let seconds = self.wanted.powerdown_timeout().as_secs();
                self.force_off(&format!("within its powerdownTimeout of {seconds} s"), step);
            } else {
                let hint = if self.base.pids.swtpm.is_some() {
                    ", or swtpm did not answer it"
                } else {
                    ""
                };
                let seconds = START_TIMEOUT.as_secs();
                self.fail(
                    format!("QEMU did not get ready within {seconds} s{hint}"),
                    step,
                );
            }
        }
    }
}
