//! The VM's part in a resume or a take-over.

use super::chore::{Chore, Reply};
use super::taking::Taking;
use super::timer::Timer;
use crate::api::{Exit, Failure, Way};
use crate::lifecycle::event::{Action, Step};
use crate::lifecycle::vm::{Phase, STOPPED_EARLY, Vm};

impl Vm {
    /// Once QEMU has its password and its discs.
    pub fn begin_arrival(&mut self, step: &mut Step) {
        if let Some(arrival) = &mut self.arrival {
            self.phase = Phase::Arriving;
            let taking = Taking::begin(arrival.incoming.way, &mut self.lanes, step);
            let timer = Timer::new(taking.wait(), step.now);
            arrival.taking = Some((taking, timer));
        }
    }

    pub(super) fn arrival_replied(
        &mut self,
        chore: &Chore,
        result: Result<Reply, String>,
        step: &mut Step,
    ) {
        if let Some((taking, timer)) = self.arrival.as_mut().and_then(|it| it.taking.as_mut()) {
            if chore.is_for_qemu() {
                timer.answered();
            }
            taking.replied(chore, result, &mut self.lanes, step);
        }
    }

    /// A stop must not cost the guest, and so waits while that is half-way here.
    pub fn stop_or_defer(&mut self, cause: &str, is_sigterm: bool, step: &mut Step) {
        let Some(arrival) = &mut self.arrival else {
            return self.begin_stop(cause, step);
        };
        if !is_sigterm || arrival.stop.is_none() {
            arrival.stop = Some((cause.to_owned(), is_sigterm));
        }
        arrival.stopped_at.get_or_insert(step.now);
        if !arrival.is_bound() && self.forced.is_none() {
            self.forced = Some(Ok(STOPPED_EARLY));
            step.act(Action::CancelJob);
            self.children.kill_both(step);
        }
    }

    pub fn advance_arrival(&mut self, step: &mut Step) {
        let Some(arrival) = self
            .arrival
            .as_mut()
            .filter(|_| self.phase == Phase::Arriving)
        else {
            return;
        };
        let Some((taking, timer)) = &mut arrival.taking else {
            return;
        };
        timer.follow(taking.wait(), step.now);
        let is_due = timer.take_poll(step.now);
        if !self.children.qemu_is_up() {
            taking.give_up("QEMU has ended".into());
        } else if timer.has_expired(step.now) {
            taking.give_up(taking.wait().in_vain());
        } else if is_due {
            taking.poll(&mut self.lanes, step);
        }
        if taking.is_owned() {
            let is_paused = arrival.incoming.machine.moment.is_paused;
            self.take_possession(is_paused, step);
        } else if taking.refusal().is_some() && self.children.qemu_is_up() {
            if arrival.stop.is_some() && arrival.incoming.way == Way::Handover {
                self.forced = Some(Ok(STOPPED_EARLY));
            }
            self.children.kill_both(step);
        }
    }

    fn take_possession(&mut self, is_paused: bool, step: &mut Step) {
        self.phase = Phase::AwaitingFirstState;
        self.clock.stopped();
        (self.owes_announcement, self.owes_address) = (true, true);
        if self.execution.inherit(is_paused) {
            self.lanes.begin(Chore::Blink, step);
        }
        step.act(Action::SpeakForVm);
        self.execution.begin();
    }

    /// The guest runs, or is paused as it was.
    pub fn finish_arrival(&mut self, step: &mut Step) {
        let Some(arrival) = self.arrival.take() else {
            return;
        };
        self.lanes.begin(Chore::MoveIn, step);
        let moment = &arrival.incoming.machine.moment;
        (self.login).inherit(moment.has_vmop_agent, moment.logged_in_user.clone(), step);
        if moment.may_be_frozen {
            self.freeze.inherit();
        }
        self.wanted.recording.doubt();
        self.wanted.forget_first_spec();
        for edit in arrival.edits {
            self.spec_edited(edit, step);
        }
        match arrival.stop {
            Some((_, true)) => self.terminated(step),
            Some((cause, false)) => self.begin_stop(&cause, step),
            None => {}
        }
    }

    /// A state that QEMU has choked on is still being read, for its checksum.
    pub fn awaits_checksum(&self, step: &Step) -> bool {
        let arrival = self.arrival.as_ref().filter(|it| it.stop.is_none());
        let arrival = arrival.filter(|it| it.incoming.way == Way::Save && !it.is_owned());
        let timer = arrival.and_then(|it| it.taking.as_ref());
        timer.is_some_and(|it| !it.1.has_expired(step.now)) && !self.lanes.host_is_free()
    }

    /// Of a run in which the guest has not arrived. `failure` is what else is known.
    pub fn explain_arrival(&self, failure: Failure) -> Failure {
        let Some(arrival) = self.arrival.as_ref().filter(|it| !it.is_owned()) else {
            return failure;
        };
        let refusal = arrival.taking.as_ref().and_then(|it| it.0.refusal());
        let is_qemus_own = |why: &&str| why.starts_with("QEMU has ended");
        let (exit, cause) = match refusal.filter(|why| !is_qemus_own(why)) {
            Some(why) if self.fault.is_none() => (Exit::HostNotReady, why.to_owned()),
            _ if self.children.qemu_has_given_up() => (Exit::HostNotReady, failure.message),
            _ => (failure.exit, failure.message),
        };
        Failure::new(exit, arrival.incoming.explain(&cause))
    }
}
