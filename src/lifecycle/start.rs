//! All that comes before QEMU runs: the lock, the disks, the identity and the launch.

use std::collections::VecDeque;
use std::time::Duration;

use super::event::{Action, Event, Outcome, Step, Time};
use super::vm::STOPPED_EARLY;
use super::work::{Done, Launch, Occupant, Work};
use crate::api::status::{Job, Status};
use crate::api::{Change, Failure, Refusal};
use crate::machine::record::nearest_machine_type;

/// How long the QEMU of a killed runner may take to flush and exit.
pub const FLUSH_PATIENCE: Duration = Duration::from_secs(20);
const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// `kill` returns before its victim has let go of its locks.
const RUNNER_PATIENCE: Duration = Duration::from_millis(250);
const BETWEEN_CLAIMS: Duration = Duration::from_millis(50);
/// A standby cannot count on being told of an offer, as that may come from another host.
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);
/// For all work but jobs, which show their progress and can be stopped.
const WORK_TIMEOUT: Duration = Duration::from_secs(120);
/// After a stop, for the work under way to clean up.
const LAST_WORK: Duration = Duration::from_secs(5);

pub(super) enum Started {
    Launched(Box<Launch>),
    Ended(Outcome),
}

/// A machine type that QEMU does not know, and the outcome if it knows no other either.
pub(super) type Dropped = (String, Outcome);

#[derive(Default)]
pub(super) struct Start {
    /// What follows the work under way.
    queue: VecDeque<Work>,
    under_way: Option<Work>,
    /// When that work is given up, or else when the next begins.
    due: Option<Time>,
    is_stopped: bool,
    warning: Option<String>,
    speaks_for_vm: bool,
    stands_by: bool,
    is_waiting: bool,
    /// It is starting a QEMU for the holder's guest.
    is_answering: bool,
    leftover_since: Option<Time>,
    has_killed: bool,
    dropped: Option<Dropped>,
    /// Its id, and when it began.
    last_job: (u64, Time),
    job: Option<(Job, String)>,
}

impl Start {
    pub fn new(stands_by: bool) -> Self {
        Self {
            queue: [Work::Claim].into(),
            due: Some(Time::ZERO),
            stands_by,
            ..Self::default()
        }
    }

    /// Asking QEMU for its machine types only now spares every other start a run of it.
    pub fn again(dropped: Dropped) -> Self {
        Self {
            queue: [Work::ListMachineTypes].into(),
            speaks_for_vm: true,
            dropped: Some(dropped),
            ..Self::new(false)
        }
    }

    /// For a standby that has not got the guest.
    pub fn stand_back(why: String, step: &mut Step) -> Self {
        step.warn(format!("the guest was not taken over: {why}"));
        Self {
            queue: [Work::StandBack(why), Work::Claim].into(),
            ..Self::new(true)
        }
    }

    pub fn step(&mut self, event: Event, step: &mut Step) -> Option<Started> {
        match event {
            Event::Terminate | Event::Interrupt => self.stop(step),
            Event::Change(Change::Stop { .. }) => {
                self.stop(step);
                step.act(Action::Respond(Ok(())));
            }
            Event::Change(_) | Event::Snapshot(_) => {
                step.act(Action::Respond(Err(Refusal::Starting)))
            }
            Event::Progress(progress, text) => {
                let (id, began) = self.last_job;
                let seconds = (step.now - began).as_secs();
                self.job = Some((
                    Job {
                        id,
                        seconds,
                        progress,
                    },
                    text,
                ));
            }
            Event::Done(result) => {
                (self.under_way, self.job, self.due) = (None, None, Some(step.now));
                match result {
                    Ok(Done::Launched(mut launch)) => {
                        launch.warnings.extend(self.warning.take());
                        return Some(Started::Launched(launch));
                    }
                    Ok(Done::Claimed(_)) if self.is_stopped => self.speak_for_vm(step),
                    _ if self.is_stopped => {}
                    Ok(done) => {
                        if let Some(outcome) = self.done(done, step) {
                            return Some(Started::Ended(outcome));
                        }
                    }
                    Err(failure) if self.is_answering => {
                        *self = Self::stand_back(failure.message, step);
                    }
                    Err(failure) => return Some(Started::Ended(self.fail(failure, step))),
                }
            }
            _ => {}
        }
        self.advance(step).map(Started::Ended)
    }

    fn stop(&mut self, step: &mut Step) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            step.act(Action::CancelJob);
            self.due = Some(step.now + self.under_way.as_ref().map_or(Time::ZERO, |_| LAST_WORK));
        }
    }

    fn done(&mut self, done: Done, step: &mut Step) -> Option<Outcome> {
        match done {
            Done::Occupied(occupant) => return self.wait_for(occupant, step),
            Done::Offered => {
                (self.is_answering, self.is_waiting) = (true, false);
                self.queue.push_back(Work::Launch(None));
            }
            Done::Claimed(disks) => {
                self.is_waiting = false;
                self.speak_for_vm(step);
                self.queue.extend(disks.into_iter().map(Work::MakeDisk));
                self.queue.extend([Work::Settle, Work::Launch(None)]);
            }
            Done::MachineTypes(help) => {
                let (dropped, outcome) = self.dropped.take()?;
                let Some(nearest) = nearest_machine_type(&dropped, &help) else {
                    return Some(outcome);
                };
                let warning = format!(
                    "this QEMU lacks the VM's machine type {dropped}; using {nearest} from now on, \
                     which the guest may see as new hardware"
                );
                step.warn(&warning);
                self.warning = Some(warning);
                self.queue.push_back(Work::Launch(Some(nearest.to_owned())));
            }
            Done::Launched(_) | Done::Recorded | Done::Stored(_) | Done::Nothing => {}
        }
        None
    }

    fn wait_for(&mut self, occupant: Occupant, step: &mut Step) -> Option<Outcome> {
        let waited = self.leftover_since.map(|since| step.now - since);
        let mut pause = BETWEEN_CLAIMS;
        match occupant {
            Occupant::Unproven(message) => return Some(Err(Failure::host(message)).into()),
            Occupant::Runner(_) if self.stands_by => {
                if !std::mem::replace(&mut self.is_waiting, true) {
                    step.info("standing by until the holder lets go of the guest");
                }
                (self.leftover_since, pause) = (None, BETWEEN_LOOKS);
            }
            // The clock's zero is the runner's start, which is when this wait began.
            Occupant::Runner(message) if step.now > RUNNER_PATIENCE => {
                return Some(Err(Failure::host(message)).into());
            }
            Occupant::Leftover(message) if waited > Some(FLUSH_PATIENCE + KILL_PATIENCE) => {
                return Some(self.fail(Failure::host(message), step));
            }
            // Its runner would have done the same.
            Occupant::Leftover(_) if waited > Some(FLUSH_PATIENCE) && !self.has_killed => {
                self.has_killed = true;
                self.queue.push_back(Work::KillLeftovers);
            }
            Occupant::Leftover(_) if waited.is_none() => {
                self.leftover_since = Some(step.now);
                step.info("waiting for the QEMU of an earlier run to exit");
            }
            Occupant::Runner(_) | Occupant::Leftover(_) => {}
        }
        self.queue.push_back(Work::Claim);
        self.due = Some(step.now + pause);
        None
    }

    fn speak_for_vm(&mut self, step: &mut Step) {
        if !std::mem::replace(&mut self.speaks_for_vm, true) {
            step.act(Action::SpeakForVm);
        }
    }

    /// Only where no other runner has the VM, so that the cluster should hear of the failure.
    fn fail(&mut self, failure: Failure, step: &mut Step) -> Outcome {
        self.speak_for_vm(step);
        Err(failure).into()
    }

    fn advance(&mut self, step: &mut Step) -> Option<Outcome> {
        self.due.take_if(|due| *due <= step.now)?;
        if self.is_stopped {
            return Some(Ok(STOPPED_EARLY).into());
        }
        if let Some(work) = &self.under_way {
            let (task, seconds) = (describe(work), WORK_TIMEOUT.as_secs());
            let text = format!("{task} has taken over {seconds} s; check the host's storage");
            return Some(Err(Failure::host(text)).into());
        }
        let work = self.queue.pop_front()?;
        let is_job = matches!(work, Work::MakeDisk(_));
        if is_job {
            self.last_job = (self.last_job.0 + 1, step.now);
        }
        self.due = (!is_job).then_some(step.now + WORK_TIMEOUT);
        step.act(Action::Begin(self.under_way.insert(work).clone()));
        None
    }

    pub fn jobs(&self) -> u64 {
        self.last_job.0
    }

    pub fn next_tick(&self) -> Option<Time> {
        self.due
    }

    pub fn describe(&self, status: &mut Status) {
        (status.job, status.state_reason) = self.job.clone().unzip();
        if self.is_waiting {
            status.state_reason = Some("standing by for the holder".into());
        }
    }
}

fn describe(work: &Work) -> &'static str {
    match work {
        Work::Claim | Work::KillLeftovers => "checking the host and locking the data directory",
        Work::Settle => "writing the data directory",
        _ => "starting QEMU",
    }
}
