//! The VM's part in a save or a hand-over: what begins one, and what follows from its end.

use std::sync::Arc;

use super::chore::{Chore, Reply, Stream};
use super::departure::{Departure, Stage};
use super::giving::{Given, Giving};
use crate::api::{Failure, Refusal, Way};
use crate::lifecycle::event::{Action, HANDED_OVER, Step, Time};
use crate::lifecycle::vm::{Phase, Vm};
use crate::machine::blockers;
use crate::machine::carried::{Carried, Moment, Origin, Particulars};
use crate::spec::OnTermination;

const SAVED: &str = "the guest was saved";

impl Vm {
    pub fn on_termination(&self) -> OnTermination {
        match self.is_ephemeral {
            true => OnTermination::Powerdown,
            false => (self.termination_flag).unwrap_or(self.wanted.latest.spec.on_termination),
        }
    }

    pub fn terminated(&mut self, step: &mut Step) {
        let way = match self.on_termination() {
            OnTermination::Powerdown => None,
            OnTermination::Save => Some(Way::Save),
            OnTermination::Handover => Some(Way::Handover),
        };
        let can_leave = self.stop.is_none() && self.children.qemu_is_up() && self.arrival.is_none();
        let Some(way) = way.filter(|_| {
            can_leave && self.execution.has_run() && self.execution.check_resumable().is_ok()
        }) else {
            return self.stop_or_defer("SIGTERM", true, step);
        };
        self.cancel_snapshot("the runner has got SIGTERM", step);
        if self.departure.is_none() {
            let seconds = self.wanted.powerdown_timeout().as_secs();
            self.depart(way, &format!("SIGTERM; there are {seconds} s"), step);
        }
        if let Some(departure) = self.departure.as_mut().filter(|it| it.stop.is_none()) {
            departure.signalled.get_or_insert(step.now);
        }
    }

    pub fn asked_to_leave(&mut self, way: Way, step: &mut Step) -> Result<(), Refusal> {
        if self.is_ephemeral {
            return Err(Refusal::Ephemeral);
        }
        if self.snapshot.is_some() {
            return Err(Refusal::InSnapshot);
        }
        self.execution.check_resumable()?;
        let tied = |why| Refusal::Failed(format!("the guest stays, as {why}"));
        self.check_untied().map_err(tied)?;
        self.depart(way, "on request", step);
        Ok(())
    }

    fn depart(&mut self, way: Way, cause: &str, step: &mut Step) {
        step.info(match way {
            Way::Save => format!("saving the guest ({cause})"),
            Way::Handover => format!("handing the guest over ({cause})"),
        });
        self.devices.call_off_jobs(step);
        self.devices.hurry_unsteady();
        self.departure = Some(Departure::new(way, self.devices.count_job(), step.now));
    }

    pub fn call_off_departure(&mut self) {
        if let Some(departure) = self.departure.as_mut().filter(|it| it.signalled.is_none()) {
            departure.is_called_off = true;
        }
    }

    /// Returns whether the stop has to wait until the guest is back.
    pub fn stop_departure(&mut self, cause: &str, now: Time) -> bool {
        let departure = self.departure.as_mut();
        (departure.map(|it| it.stop.get_or_insert((cause.to_owned(), now)))).is_some()
    }

    pub fn machine_changed(&mut self) {
        if let Some(departure) = &mut self.departure {
            departure.is_outdated |= !matches!(departure.stage, Stage::Settling);
        }
    }

    /// A debugger can do that. What was sent is then out of date.
    pub fn guest_resumed(&mut self) {
        let stage = self.departure.as_ref().map(|it| &it.stage);
        if matches!(stage, Some(Stage::Giving(giving)) if giving.is_sent()) {
            self.machine_changed();
        }
    }

    pub fn stream_changed(&mut self) {
        self.snapshot.iter_mut().for_each(|it| it.hurry());
        self.departure.iter_mut().for_each(|it| it.timer.hurry());
        self.arrival.iter_mut().for_each(|it| it.hurry());
    }

    pub fn chore_done(&mut self, chore: &Chore, result: Result<Reply, String>, step: &mut Step) {
        self.lanes.finished(chore);
        if let (Chore::Hold | Chore::Blink | Chore::MoveIn | Chore::LetGo, Err(why)) =
            (chore, &result)
        {
            return step.warn(why);
        }
        if self.snapshot.is_some() {
            return self.snapshot_replied(chore, result, step);
        }
        let Some(departure) = &mut self.departure else {
            return self.arrival_replied(chore, result, step);
        };
        if chore.is_for_qemu() {
            departure.timer.answered();
        }
        if let Ok(Reply::Stream(Stream::Flowing { done, total })) = result {
            departure.progressed(done, total, step.now);
        }
        match (&mut departure.stage, chore, result) {
            (Stage::Giving(giving), _, result) => {
                giving.replied(chore, result, &mut self.lanes, step)
            }
            (Stage::Inspecting, _, Ok(Reply::Particulars(particulars))) => {
                if let Err(why) = self.open(particulars, step) {
                    self.stayed(why, step);
                }
            }
            (Stage::Inspecting, Chore::Inspect, Err(why)) => self.stayed(why, step),
            _ => {}
        }
    }

    /// For what takes the guest's memory elsewhere.
    pub fn check_untied(&self) -> Result<(), String> {
        match blockers::of_host(&self.wanted.first).join(" and ") {
            ties if ties.is_empty() => Ok(()),
            ties => Err(format!(
                "it has {ties}, whose state cannot be saved or moved"
            )),
        }
    }

    pub fn carried(&self, particulars: Particulars) -> Result<Carried, String> {
        let wanted = &self.wanted;
        let is_paused = self.execution.is_meant_to_stand_still();
        let (has_vmop_agent, logged_in_user) = self.login.state();
        Carried::new(Origin {
            spec: &wanted.first,
            machine: &wanted.running,
            host: &wanted.host,
            machine_type: &self.base.machine_type,
            discs: self.media.inserted(),
            particulars,
            moment: Moment {
                is_paused,
                cpus: wanted.cpus,
                ram: wanted.ram.0,
                reset_counter: wanted.reset_counter,
                has_vmop_agent,
                logged_in_user,
                may_be_frozen: self.freeze.is_owed(),
            },
        })
    }

    fn open(&mut self, particulars: Particulars, step: &mut Step) -> Result<(), String> {
        self.check_untied()?;
        let carried = Arc::new(self.carried(particulars)?);
        let is_paused = carried.moment.is_paused;
        if let Some(departure) = &mut self.departure {
            departure.stage = Stage::Giving(Giving::new(departure.way, is_paused));
            let chore = match departure.way {
                Way::Save => Chore::OpenState(carried),
                Way::Handover => Chore::Offer(carried),
            };
            self.lanes.begin(chore, step);
        }
        Ok(())
    }

    /// A way that fails may give way to another, which may be overdue at once.
    pub fn advance_departure(&mut self, step: &mut Step) {
        while let Some(given) = self.try_to_leave(step) {
            match given {
                Given::Gone => self.gone(step),
                Given::Stayed(why) => self.stayed(why, step),
                Given::OnlySaved(why) => {
                    step.info(format!("the guest goes by way of a save, as {why}"));
                    let departure = self.departure.iter_mut();
                    departure.for_each(|it| it.try_again(Way::Save, step.now));
                }
                Given::Unclear(why) => {
                    let text = format!(
                        "the record may have given the guest away ({why}), so this \
                         copy was ended; check the storage, and start the VM again"
                    );
                    self.note_failed_move(text.clone());
                    self.departure = None;
                    self.fault.get_or_insert(Failure::failed(text));
                    self.children.kill_both(step);
                }
            }
        }
    }

    fn try_to_leave(&mut self, step: &mut Step) -> Option<Given> {
        let is_settling = matches!(self.departure.as_ref()?.stage, Stage::Settling);
        let is_free = self.snapshot.is_none() && !self.freeze.is_thawing();
        let is_at_rest = is_settling && is_free && self.settle(step);
        let (timeout, is_up) = (self.wanted.powerdown_timeout(), self.children.qemu_is_up());
        let (departure, lanes) = (self.departure.as_mut()?, &mut self.lanes);
        departure.timer.follow(departure.wait(), step.now);
        let obstacle = match (&departure.stop, departure.is_called_off) {
            _ if !is_up => Some("QEMU has ended".to_owned()),
            (Some(_), _) => Some("the guest is to be powered down".to_owned()),
            (None, true) => Some("it was called off".to_owned()),
            (None, false) => departure.overdue(timeout, step.now),
        };
        departure.is_outdated &= obstacle.is_none();
        let obstacle = obstacle.or((departure.is_outdated).then(|| "the machine changed".into()));
        let (is_due, has_expired) = (
            departure.timer.take_poll(step.now),
            departure.has_waited_in_vain(step.now),
        );
        let in_vain = has_expired.then(|| departure.wait().in_vain());
        match &mut departure.stage {
            Stage::Parting => {
                self.departure
                    .take_if(|_| has_expired || lanes.host_is_free());
                None
            }
            Stage::Giving(giving) => {
                if let Some(why) = obstacle {
                    giving.give_up(&why, lanes, step);
                }
                if !is_up {
                    giving.qemu_has_ended();
                }
                if has_expired {
                    giving.expire(lanes, step);
                } else if is_due {
                    giving.poll(lanes, step);
                }
                giving.outcome().cloned()
            }
            _ if obstacle.is_some() || has_expired => obstacle.or(in_vain).map(Given::Stayed),
            stage => {
                if is_at_rest {
                    lanes.begin(Chore::Inspect, step);
                    *stage = Stage::Inspecting;
                }
                None
            }
        }
    }

    /// Returns whether the machine is as the lifecycle believes it to be.
    pub fn settle(&mut self, step: &mut Step) -> bool {
        if self.phase != Phase::Started || !self.children.qemu_is_up() {
            return false;
        }
        let are_steady = self.devices.settle(&mut self.wanted, step);
        let wanted = &mut self.wanted;
        if !are_steady {
            wanted.recording.reconcile(&wanted.running.record, step);
        }
        are_steady && self.lanes.are_free() && self.media.is_steady() && self.cpus.is_steady()
    }

    fn gone(&mut self, step: &mut Step) {
        let Some(departure) = &mut self.departure else {
            return;
        };
        departure.stage = Stage::Parting;
        self.children.kill_both(step);
        self.fault = None;
        self.has_left = Some(match departure.way {
            Way::Save => SAVED,
            Way::Handover => HANDED_OVER,
        });
        if departure.way == Way::Handover {
            let disks = self.wanted.running.devices.iter();
            for disk in disks.filter(|it| it.disk().is_some()) {
                step.act(Action::LetGo(disk.id.clone()));
            }
            self.lanes.begin(Chore::LetGo, step);
        }
    }

    fn stayed(&mut self, why: String, step: &mut Step) {
        let Some(mut departure) = self.departure.take() else {
            return;
        };
        self.execution.look_again();
        self.devices.start_over(&self.wanted, false);
        let goes_on = departure.stop.is_none() && self.children.qemu_is_up();
        let is_wanted_again =
            std::mem::take(&mut departure.is_called_off) && departure.signalled.is_some();
        if (departure.is_outdated || is_wanted_again) && goes_on {
            departure.try_again(departure.way, step.now);
            return self.departure = Some(departure);
        }
        let text = format!("the {} has failed: {why}", departure.title());
        self.note_failed_move(text.clone());
        match (departure.stopping_since(), departure.way) {
            (None, _) => step.error(format!("{text}; the guest stays with this runner")),
            (Some(_), Way::Handover) if goes_on => {
                step.warn(format!("{text}; saving the guest instead"));
                departure.try_again(Way::Save, step.now);
                self.departure = Some(departure);
            }
            (Some(since), _) => {
                step.warn(format!("{text}; powering the guest down instead"));
                let cause = departure.stop.map_or("SIGTERM".into(), |it| it.0);
                self.begin_stop_at(&cause, since, step);
            }
        }
    }

    fn note_failed_move(&mut self, text: String) {
        self.base.failed_moves += 1;
        self.base.move_error = Some(text);
    }

    /// The start has done this for the spec that it had.
    pub fn hold_if_needed(&mut self, step: &mut Step) {
        let is_needed = self.on_termination() == OnTermination::Handover;
        if is_needed && !std::mem::replace(&mut self.is_recorded_as_holder, true) {
            self.lanes.begin(Chore::Hold, step);
        }
    }

    pub fn next_transit_tick(&self) -> Option<Time> {
        let departure = self.departure.as_ref().map(|it| it.timer.next());
        let others = departure.or(self.arrival.as_ref().and_then(|it| it.next()));
        let snapshot = self.snapshot.as_ref().map(|it| it.next());
        others.into_iter().chain(snapshot).min()
    }
}
