//! The VM's part in a snapshot: what begins one, what it is told, and what ends it.

use super::shot::{Shot, Stage};
use crate::api::Refusal;
use crate::api::snapshot::{Order, Taken};
use crate::lifecycle::event::{Action, Step};
use crate::lifecycle::transit::chore::{Chore, Reply};
use crate::lifecycle::vm::Vm;

impl Vm {
    pub fn asked_for_snapshot(&mut self, order: Order, step: &mut Step) -> Result<(), Refusal> {
        self.takes_changes()?;
        self.execution.check_resumable()?;
        if self.snapshot.is_some() {
            return Err(Refusal::InSnapshot);
        }
        if order.with_memory && !self.execution.has_run() {
            let text =
                "the guest has not run yet, and so has no memory to keep; leave out --memory";
            return Err(Refusal::Failed(text.into()));
        }
        if let (true, Err(why)) = (order.with_memory, self.check_untied()) {
            let text = format!("the guest's memory is of no use, as {why}; leave out --memory");
            return Err(Refusal::Failed(text));
        }
        step.info(match order.with_memory {
            true => "taking a snapshot with memory",
            false => "taking a snapshot",
        });
        self.devices.hurry_unsteady();
        self.snapshot = Some(Shot::new(order, self.devices.count_job(), step.now));
        Ok(())
    }

    /// The thaw is on its way after this, ahead of whatever else the agent is asked.
    pub fn cancel_snapshot(&mut self, why: &str, step: &mut Step) {
        if let Some(shot) = &mut self.snapshot {
            shot.fail(why, step);
            self.freeze.end(step);
        }
    }

    /// For what the description of the machine does not tell of.
    pub fn spoil_snapshot(&mut self, why: &str, step: &mut Step) {
        let shot = self.snapshot.as_ref();
        if shot.is_some_and(|it| it.stage != Stage::Settling && !it.is_past_its_instant()) {
            self.cancel_snapshot(why, step);
        }
    }

    /// A debugger can start the CPUs. The copies would then be of several instants.
    pub fn check_instant(&mut self, step: &mut Step) {
        let stage = self.snapshot.as_ref().map(|it| it.stage);
        if matches!(
            stage,
            Some(Stage::Streaming | Stage::Fixing | Stage::Reading)
        ) {
            self.cancel_snapshot("someone else has let the guest go on", step);
        }
    }

    pub fn snapshot_replied(
        &mut self,
        chore: &Chore,
        result: Result<Reply, String>,
        step: &mut Step,
    ) {
        if let Some(shot) = &mut self.snapshot {
            shot.replied(chore, result, &mut self.lanes, step);
        }
    }

    pub fn advance_snapshot(&mut self, step: &mut Step) {
        let Some(mut shot) = self.snapshot.take() else {
            return;
        };
        let is_up = self.children.qemu_is_up();
        if !is_up {
            shot.qemu_is_leaving(step);
        }
        if shot.stage == Stage::Settling && self.freeze.is_at_rest() && self.settle(step) {
            let mut disks = self.wanted.running.disks();
            disks.retain(|it| !it.read_only);
            shot.begin(disks, &mut self.lanes, step);
        }
        if shot.stage == Stage::Describing {
            self.describe_for(&mut shot, step);
        }
        if shot.stage == Stage::Freezing && !self.freeze.is_freezing() {
            shot.take_guest(
                self.execution.is_meant_to_stand_still(),
                &mut self.lanes,
                step,
            );
        }
        shot.advance(&mut self.freeze, &mut self.lanes, step);
        let awaits_thaw = is_up && shot.failure.is_none() && self.freeze.is_thawing();
        match shot.stage == Stage::Over && !awaits_thaw {
            true => self.deliver(shot, step),
            false => self.snapshot = Some(shot),
        }
    }

    fn describe_for(&mut self, shot: &mut Shot, step: &mut Step) {
        match self.carried(std::mem::take(&mut shot.particulars)) {
            Ok(machine) => shot.machine = serde_json::json!(machine),
            Err(why) => return shot.fail(&why, step),
        }
        shot.stage = Stage::Freezing;
        let can_freeze = self.guest_agent.answers() && !self.execution.stands_still();
        if can_freeze && !shot.order.with_memory && !self.freeze.is_owed() {
            shot.has_asked_agent = true;
            self.freeze.begin(step);
        }
    }

    fn deliver(&mut self, shot: Shot, step: &mut Step) {
        self.execution.look_again();
        self.devices.start_over(&self.wanted, false);
        if let Some(why) = shot.failure {
            let text = format!("the snapshot has failed: {why}");
            step.warn(&text);
            return step.act(Action::DeliverSnapshot(Err(text)));
        }
        let why_unfrozen = match shot.has_asked_agent {
            true => self.freeze.doubt(),
            false if shot.order.with_memory => None,
            false if self.execution.is_meant_to_stand_still() => Some("the guest is paused"),
            false => Some("no guest agent answers"),
        };
        let unfrozen = why_unfrozen.map(|why| {
            format!(
                "the file systems were not frozen ({why}), so the disks are as after a power cut"
            )
        });
        step.info("the snapshot is taken");
        step.act(Action::DeliverSnapshot(Ok(Box::new(Taken {
            name: self.base.name.clone(),
            spec: self.wanted.latest.text.base64(),
            machine: shot.machine,
            is_frozen: shot.has_asked_agent && unfrozen.is_none(),
            warnings: unfrozen.into_iter().chain(self.freeze.warning()).collect(),
            ..*shot.taken.unwrap_or_default()
        }))));
    }
}
