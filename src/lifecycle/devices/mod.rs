//! Adds, removes and grows NICs and disks, and follows their forwards, while the guest runs.
//!
//! The diff says what is to come and to go. It is made anew whenever the spec or the running
//! machine has changed, so no step rests on an earlier edit.

mod forwards;
mod results;
mod tracked;
mod view;

use std::collections::BTreeMap;

use self::forwards::Forwards;
use self::tracked::{Circumstances, Stage, Tracked};
use super::errand::{Errand, Found};
use super::event::{Action, Step, Time};
use super::wanted::Wanted;
use crate::api::Failure;
use crate::api::status::{Job, Progress, Status};
use crate::machine::{Device, DeviceId};

#[derive(Debug)]
pub(super) struct Devices {
    all: BTreeMap<DeviceId, Tracked>,
    jobs: u64,
}

impl Devices {
    /// `jobs` counts those that the start has had.
    pub fn new(wanted: &Wanted, jobs: u64) -> Self {
        let present = |device: &Device| {
            let facts = wanted.host.networks.get(&device.id);
            let actual = facts.map_or(&[][..], |it| &it.forwards);
            let tracked = Tracked {
                stage: Stage::Present,
                forwards: Forwards::new(device.forwards(), actual),
                ..Tracked::default()
            };
            (device.id.clone(), tracked)
        };
        let listed = wanted
            .running
            .devices
            .iter()
            .filter(|it| it.entry.is_some());
        Self {
            all: listed.map(present).collect(),
            jobs,
        }
    }

    /// After the spec was read. All that has failed is tried again at once.
    pub fn start_over(&mut self, wanted: &Wanted, is_thorough: bool) {
        for (id, tracked) in &mut self.all {
            tracked.pace.restart();
            tracked.forwards.start_over();
            tracked
                .problem
                .take_if(|_| tracked.stage != Stage::Plugging);
            tracked.may_leave = false;
            if !wanted.changes.departures.contains(id) {
                tracked.mount = None;
            }
            if let Some(device) = wanted.running.device(id) {
                tracked.look_at_size(device, wanted, is_thorough);
            }
        }
    }

    /// The guest may hear a request that it has missed.
    pub fn ask_again(&mut self, wanted: &Wanted) {
        for id in &wanted.changes.departures {
            self.all
                .get_mut(id)
                .into_iter()
                .for_each(|it| it.pace.restart());
        }
    }

    pub fn deleted(&mut self, qemu_id: &str, wanted: &Wanted) {
        let mut devices = wanted.running.devices.iter();
        let device = devices.find(|it| it.qemu_id() == Some(qemu_id));
        let tracked = device.and_then(|it| self.all.get_mut(&it.id));
        // It may be of the last device that had this id.
        if let Some(tracked) = tracked.filter(|it| it.stage != Stage::Recording) {
            tracked.is_in_doubt = true;
            tracked.pace.hurry();
        }
    }

    pub fn progressed(&mut self, id: &DeviceId, progress: Progress, text: String, now: Time) {
        let Some(tracked) = self.all.get_mut(id).filter(|it| it.errand.is_some()) else {
            return;
        };
        let (id, began) = match &tracked.job {
            Some((job, began, _)) => (job.id, *began),
            None => (self.jobs + 1, now),
        };
        self.jobs = self.jobs.max(id);
        let seconds = (now - began).as_secs();
        let job = Job {
            id,
            seconds,
            progress,
        };
        tracked.job = Some((job, began, text));
    }

    pub fn finished(
        &mut self,
        id: &DeviceId,
        result: Result<Found, Failure>,
        wanted: &mut Wanted,
        step: &mut Step,
    ) {
        let tracked = self.all.get_mut(id);
        if tracked.is_some_and(|it| it.finished(result, wanted, step)) {
            // What it has given up may be what another was waiting for.
            for other in self.all.iter_mut().filter(|(other, _)| *other != id) {
                other.1.retry_unless_leaving(other.0, wanted);
            }
        }
    }

    pub fn reconcile(&mut self, wanted: &mut Wanted, has_agent: bool, step: &mut Step) {
        self.await_record(wanted, step);
        self.follow_arrivals(wanted, step);
        self.begin_errands(wanted, has_agent, |_| true, step);
    }

    /// Finishes what is half done, and begins nothing. Returns whether QEMU has exactly the devices
    /// of the running machine.
    pub fn settle(&mut self, wanted: &mut Wanted, step: &mut Step) -> bool {
        self.await_record(wanted, step);
        self.begin_errands(wanted, false, |it| !it.is_steady(), step);
        self.all.values().all(Tracked::is_steady)
    }

    pub fn hurry_unsteady(&mut self) {
        let unsteady = self.all.values_mut().filter(|it| !it.is_steady());
        unsteady.for_each(|it| it.pace.hurry());
    }

    /// Returns the id of a new job.
    pub fn count_job(&mut self) -> u64 {
        self.jobs += 1;
        self.jobs
    }

    fn begin_errands(
        &mut self,
        wanted: &Wanted,
        has_agent: bool,
        may_go: fn(&Tracked) -> bool,
        step: &mut Step,
    ) {
        let is_due = |it: &Tracked| it.pace.next().is_some_and(|due| due <= step.now);
        if !self.all.values().any(is_due) {
            return;
        }
        let is_closing = |(id, tracked): (&DeviceId, &Tracked)| {
            let forwards = wanted.running.device(id).map(Device::forwards);
            (tracked.forwards.next_to_close(forwards.unwrap_or_default())).is_some()
                && !wanted.changes.departures.contains(id)
        };
        let now = Circumstances {
            wanted,
            has_agent,
            a_forward_is_closing: self.all.iter().any(is_closing),
        };
        for (id, tracked) in &mut self.all {
            if !may_go(tracked) || !tracked.pace.take(step.now) {
                continue;
            }
            let next = |device: &Device| Some((device.clone(), tracked.next_errand(device, &now)?));
            tracked.errand = wanted.device(id).and_then(next);
            match &tracked.errand {
                Some(errand) => step.act(Action::Errand(Box::new(errand.clone()))),
                None => {
                    tracked.pace.finished();
                    if tracked.forwards.end_round() {
                        tracked.pace.back_off(step.now);
                    }
                }
            }
        }
    }

    fn follow_arrivals(&mut self, wanted: &Wanted, step: &mut Step) {
        for device in wanted
            .changes
            .arrivals
            .iter()
            .filter_map(|id| wanted.device(id))
        {
            let tracked = self.all.entry(device.id.clone()).or_default();
            let is_waiting = tracked.pace.is_idle() && tracked.problem.is_none();
            if is_waiting && wanted.in_the_way_of(device).is_none() {
                tracked.pace.hurry();
            }
        }
        self.all.retain(|id, tracked| match &tracked.errand {
            _ if tracked.stage != Stage::Coming => true,
            None => wanted.changes.arrivals.contains(id),
            Some((device, _)) => {
                if !wanted.still_awaits(device) {
                    tracked.call_off(step);
                }
                true
            }
        });
    }

    fn await_record(&mut self, wanted: &mut Wanted, step: &mut Step) {
        let recording = self.all.iter_mut();
        for (id, tracked) in recording.filter(|(_, it)| it.stage == Stage::Recording) {
            if wanted.changes.departures.contains(id) {
                tracked.leave(id, wanted, step);
            } else if wanted.is_stored() {
                tracked.stage = Stage::Plugging;
                tracked.pace.hurry();
            }
        }
    }

    /// Those that wait for the record give back what they have taken.
    pub fn record_failed(&mut self, why: &str, wanted: &mut Wanted, step: &mut Step) {
        let recording = self.all.iter_mut();
        for (id, tracked) in recording.filter(|(_, it)| it.stage == Stage::Recording) {
            let title = wanted.device(id).map(Device::title).unwrap_or_default();
            tracked.leave(id, wanted, step);
            tracked.fail(&title, &Failure::host(why), step);
        }
    }

    /// For a stop, during which nothing is begun.
    pub fn call_off_jobs(&mut self, step: &mut Step) {
        for tracked in self.all.values_mut() {
            if matches!(tracked.errand, Some((_, Errand::Prepare(_)))) {
                tracked.call_off(step);
            }
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.all.values().filter_map(|it| it.pace.next()).min()
    }

    pub fn describe(&self, wanted: &Wanted, status: &mut Status) {
        view::describe(&self.all, wanted, status);
    }
}
