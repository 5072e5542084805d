//! The ways in which a run is brought to its end, and which of them counts as its outcome.

use std::time::Duration;

use super::{FLUSH_GRACE, Phase, STOPPED_EARLY, Vm};
use crate::api::{Exit, Failure};
use crate::lifecycle::event::{Child, Outcome, Step, Time};
use crate::lifecycle::stop::Stop;

/// In place of `FLUSH_GRACE` where the guest has never run, and so has written nothing.
const UNUSED_GRACE: Duration = Duration::from_secs(1);

impl Vm {
    pub fn begin_stop(&mut self, cause: &str, step: &mut Step) {
        self.cancel_snapshot("the VM is being stopped", step);
        if !self.stop_departure(cause, step.now) {
            self.begin_stop_at(cause, step.now, step);
        }
    }

    pub fn begin_stop_at(&mut self, cause: &str, began: Time, step: &mut Step) {
        if self.stop.is_some() || self.forced.is_some() || self.children.has_ended(Child::Qemu) {
            return;
        }
        if self.execution.has_run() {
            let ask_agent = self.guest_agent.is_connected();
            self.stop = Some(Stop::begin(
                cause,
                began,
                self.stop_timeout(),
                ask_agent,
                step,
            ));
            self.execution.keep_running();
            self.devices.call_off_jobs(step);
            // Once QEMU is on its way out, it can no longer say which disk holds it up.
            self.health.stalls.examine();
        } else {
            self.end_qemu(Ok(STOPPED_EARLY), step);
        }
    }

    pub fn force_off(&mut self, when: &str, step: &mut Step) {
        let cause = match self.execution.recent_io_error(step.now) {
            _ if !self.responsive => "; QEMU was not answering".to_owned(),
            Some(cause) => format!("; it was paused, as {cause}"),
            None => String::new(),
        };
        let obstacles = self.health.obstacles().map(|text| format!("; {text}"));
        let cause = cause + &obstacles.collect::<String>();
        let message =
            format!("the guest did not power off {when}, and was stopped by force{cause}");
        self.end_qemu(Err(Failure::new(Exit::ForcedOff, message)), step);
    }

    /// For a guest that cannot be asked to power off.
    pub fn fail(&mut self, message: impl std::fmt::Display, step: &mut Step) {
        let failure = self.fault.get_or_insert(Failure::failed(message)).clone();
        self.end_qemu(Err(failure), step);
    }

    pub fn end_qemu(&mut self, why: Result<&'static str, Failure>, step: &mut Step) {
        if self.forced.is_none() && !self.children.has_ended(Child::Qemu) {
            self.forced = Some(why);
            let grace = if self.execution.has_run() {
                FLUSH_GRACE
            } else {
                UNUSED_GRACE
            };
            self.children.terminate_qemu(step.now, grace);
        }
    }

    pub(super) fn outcome(&self) -> Outcome {
        let powered_off = self.children.guest_powered_off();
        if let Some(how) = self.has_left {
            return Ok(how).into();
        }
        let result = match (&self.fault, &self.forced) {
            (Some(fault), _) => Err(fault.clone()),
            _ if powered_off => Ok("the guest powered off"),
            _ if self.children.hung_after_power_off() => Err(Failure::failed(
                "the guest powered off, but QEMU hung in its exit and was killed; check the host's \
                 storage",
            )),
            (None, Some(forced)) => forced.clone(),
            (None, None) => Err(self.children.failure()),
        };
        let is_off = powered_off || self.children.hung_after_power_off();
        let unasked = is_off && self.fault.is_none() && self.left_unasked;
        Outcome {
            result: result.map_err(|failure| {
                let was_starting = self.phase != Phase::Started;
                self.explain_arrival(self.last_words.explain(failure, was_starting))
            }),
            stops_vm: unasked && self.wanted.latest.spec.guest_shutdown_stops,
        }
    }
}
