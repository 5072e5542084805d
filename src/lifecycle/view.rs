//! The lifecycle's state as others see it.

use super::event::{Child, Step};
use super::vm::{Phase, Vm};
use crate::api::Exit;
use crate::api::status::{Level, Started, State, Status};

pub(super) const HUNG: &str = "QEMU does not answer: it hangs, waits for storage, or was suspended";

impl Vm {
    pub fn status(&self) -> Status {
        let mut status = self.base.clone();
        (status.state, status.state_reason) = self.state();
        status.responsive = self.responsive;
        status.stop_deadline = (self.stopping_since().and(self.deadline()))
            .map(|at| status.start_time + at.as_secs() + 1);
        status.forced_off =
            matches!(&self.forced, Some(Err(failure)) if failure.exit == Exit::ForcedOff);
        status.cpus = self.cpus.level();
        status.ram = self.ram.level();
        status.cdroms = self.media.status();
        status
            .pids
            .qemu
            .take_if(|_| self.children.has_ended(Child::Qemu));
        status
            .pids
            .swtpm
            .take_if(|_| self.children.has_ended(Child::Swtpm));
        self.wanted.describe(&mut status);
        status.pending = self.pending(&status);
        self.devices.describe(&self.wanted, &mut status);
        status.on_termination = self.on_termination().name().into();
        let is_held = self.snapshot.as_ref().is_some_and(|it| it.has_the_guest());
        status.is_in_transit = self.departure.is_some() || self.arrival.is_some() || is_held;
        let departure = self.departure.as_ref().map(|it| it.job(self.now));
        let arrival = self.arrival.as_ref().map(|it| it.job(self.now));
        let snapshot = self.snapshot.as_ref().map(|it| it.job(self.now));
        status.job = departure.or(arrival).or(snapshot).or(status.job);
        status.is_rereading = !self.reread.is_idle() && self.takes_changes().is_ok();
        self.guest_agent.describe(&mut status.guest);
        self.login.describe(&mut status.guest);
        if let Some(spice) = &mut status.spice {
            self.display.describe(spice);
        }
        let problems = [
            (!self.responsive).then(|| HUNG.to_owned()),
            self.fault.as_ref().map(|fault| fault.message.clone()),
            (status.guest.panics > 0)
                .then(|| "the guest's kernel has panicked in this run".to_owned()),
            (status.guest.watchdog_expiries > 0)
                .then(|| "the guest's watchdog has expired in this run".to_owned()),
            self.display.warning(),
            self.login.warning(),
            self.freeze.warning(),
        ];
        status.warnings.extend(problems.into_iter().flatten());
        status.guest.resets = self.health.resets.count;
        status.ailments = self.health.ailments().to_vec();
        let ailments = self.health.ailments().iter();
        (status.warnings).extend(ailments.map(|it| it.message.clone()));
        let can_examine = self.has_moved_in() && self.departure.is_none() && !is_held;
        status.is_examining = can_examine && self.talks_to_qemu() && self.health.is_examining();
        status
    }

    fn pending(&self, status: &Status) -> Vec<String> {
        let unmet = |level: &Level| level.reason.clone().filter(|_| !level.needs_restart);
        let discs = status.cdroms.iter().map(|it| ("CD", it.pending.clone()));
        let others = [
            ("CPUs", unmet(&status.cpus)),
            ("RAM", unmet(&status.ram)),
            (
                "display",
                self.display
                    .is_pending()
                    .then(|| "setting the password".into()),
            ),
        ];
        let all = others.into_iter().chain(discs);
        all.filter_map(|(what, why)| Some(format!("{what}: {}", why?)))
            .collect()
    }

    fn state(&self) -> (State, Option<String>) {
        if let Some(how) = self.has_left {
            return (State::Stopping, Some(how.to_owned()));
        }
        let is_up = self.children.qemu_is_up();
        if let Some(departure) = self.departure.as_ref().filter(|_| is_up) {
            let state = match departure.stopping_since() {
                Some(_) => State::Stopping,
                None if departure.pauses() || self.execution.stands_still() => State::Paused,
                None => State::Running,
            };
            return (state, Some(departure.reason()));
        }
        // A standby that fails to get the guest is starting still.
        if let Some(arrival) = self
            .arrival
            .as_ref()
            .filter(|it| is_up || it.leaves_a_standby())
        {
            return (State::Starting, arrival.reason());
        }
        match (&self.forced, &self.stop) {
            (Some(Ok(why)), _) => (State::Stopping, Some((*why).to_owned())),
            (Some(Err(failure)), _) => (State::Stopping, Some(failure.message.clone())),
            (None, Some(stop)) => {
                let held_up = self
                    .execution
                    .pause_reason()
                    .map(|why| format!("; paused: {why}"));
                (
                    State::Stopping,
                    Some(stop.cause.clone() + &held_up.unwrap_or_default()),
                )
            }
            _ if self.children.qemu_is_leaving() => {
                (State::Stopping, Some("QEMU is exiting".into()))
            }
            _ if self.phase != Phase::Started => (State::Starting, Some("waiting for QEMU".into())),
            _ => match (self.execution.pause_reason(), &self.snapshot) {
                (_, Some(shot)) if shot.order.with_memory && shot.stops_the_guest() => {
                    (State::Paused, Some(shot.reason()))
                }
                (Some(reason), _) => (State::Paused, Some(reason)),
                (None, shot) => (State::Running, shot.as_ref().map(|it| it.reason())),
            },
        }
    }

    /// The log's lines for a finished start.
    pub(super) fn announce(&self, step: &mut Step) {
        let (major, minor, micro) = self.qemu_version;
        let held = if self.execution.has_run() {
            ""
        } else {
            ", held before its first instruction"
        };
        let started = match self.base.started {
            Started::Resumed => "resumed",
            Started::TakenOver => "took over",
            Started::Forked => "forked",
            _ => "started",
        };
        step.info(format!(
            "{started} {}{held}: QEMU {major}.{minor}.{micro} with {}, {}, {}",
            self.base.name, self.base.accelerator, self.base.machine_type, self.summary
        ));
        if let Some(spice) = &self.base.spice {
            step.info(format!("display: {}", spice.url()));
        }
        if let Some(vnc) = &self.base.vnc {
            step.info(format!("display: {}", vnc.url()));
        }
        for forward in self.status().forwards {
            step.info(format!("forwarding {forward}"));
        }
    }
}
