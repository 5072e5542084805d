//! The stages of one snapshot.

use std::sync::Arc;
use std::time::Duration;

use super::freeze::Freeze;
use crate::api::snapshot::{Order, Taken};
use crate::api::status::{Job, Progress};
use crate::lifecycle::event::{Action, Step, Time};
use crate::lifecycle::transit::chore::{Chore, Copies, Reply, Stream};
use crate::lifecycle::transit::lanes::Lanes;
use crate::lifecycle::transit::timer::{Timer, Wait};
use crate::machine::carried::Particulars;
use crate::machine::disk::{Attached, WRITE_PATIENCE_SECONDS};

/// For a target that holds up nothing but the snapshot.
const LONGEST_STALL: Duration = Duration::from_secs(60);
const HUNG_TARGET: &str = "nothing could be written to its folder for too long; check that storage";
const HELD_UP: &str =
    "QEMU waits too long for its folder or for the VM's disks; check that storage";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Settling,
    Connecting,
    Preparing,
    Inspecting,
    /// The VM is to describe its machine.
    Describing,
    Freezing,
    Stopping,
    Streaming,
    Fixing,
    Reading,
    Releasing,
    Launching,
    Copying,
    Clearing,
    Over,
}

#[derive(Debug)]
pub struct Shot {
    pub order: Arc<Order>,
    pub(super) stage: Stage,
    pub(super) particulars: Particulars,
    pub(super) machine: serde_json::Value,
    pub(super) taken: Option<Box<Taken>>,
    pub(super) failure: Option<String>,
    pub(super) has_asked_agent: bool,
    is_paused: bool,
    disks: Vec<Attached>,
    timer: Timer,
    copies: Copies,
    /// Since when the copies have not moved.
    stalled: Option<Time>,
    job: (u64, Time),
}

impl Shot {
    pub fn new(order: Order, job: u64, now: Time) -> Self {
        Self {
            order: Arc::new(order),
            stage: Stage::Settling,
            particulars: Particulars::default(),
            machine: serde_json::Value::Null,
            taken: None,
            failure: None,
            has_asked_agent: false,
            is_paused: false,
            disks: Vec::new(),
            timer: Timer::new(wait(Stage::Settling), now),
            copies: Copies::default(),
            stalled: None,
            job: (job, now),
        }
    }

    /// Nothing else may start or stop the guest's CPUs. QEMU 10.0 aborts if they stop just as a
    /// copy is taken away.
    pub fn has_the_guest(&self) -> bool {
        self.stops_the_guest() || self.stage == Stage::Clearing
    }

    pub fn stops_the_guest(&self) -> bool {
        use Stage::{Fixing, Reading, Releasing, Stopping, Streaming};
        matches!(
            self.stage,
            Stopping | Streaming | Fixing | Reading | Releasing
        )
    }

    /// CPUs and RAM may change again.
    pub fn is_past_its_instant(&self) -> bool {
        use Stage::{Clearing, Copying, Launching, Over};
        matches!(self.stage, Launching | Copying | Clearing | Over)
    }

    fn enter(&mut self, stage: Stage, chore: Chore, lanes: &mut Lanes, step: &mut Step) {
        self.stage = stage;
        lanes.begin(chore, step);
    }

    /// Once the machine is at rest, with these writable disks.
    pub(super) fn begin(&mut self, disks: Vec<Attached>, lanes: &mut Lanes, step: &mut Step) {
        let ordered = self.order.tasks.iter().map(|it| &it.node);
        if !ordered.eq(disks.iter().map(|it| &it.node)) {
            return self.fail("a disk has come or gone meanwhile; try again", step);
        }
        self.disks = disks;
        self.enter(
            Stage::Connecting,
            Chore::Connect(self.order.clone()),
            lanes,
            step,
        );
    }

    /// `is_paused` is whether the guest is to stand still afterwards.
    pub(super) fn take_guest(&mut self, is_paused: bool, lanes: &mut Lanes, step: &mut Step) {
        self.is_paused = is_paused;
        self.enter(Stage::Stopping, Chore::Stop, lanes, step);
    }

    /// It is too late once the copies are whole.
    pub fn fail(&mut self, why: &str, step: &mut Step) {
        if self.failure.is_some() || matches!(self.stage, Stage::Clearing | Stage::Over) {
            return;
        }
        self.failure = Some(why.to_owned());
        self.stage = match self.stage {
            Stage::Settling => return self.stage = Stage::Over,
            _ if self.stops_the_guest() => Stage::Releasing,
            _ => Stage::Clearing,
        };
        step.act(Action::CutStream);
        self.timer.hurry();
    }

    /// There is nothing left to release or to clear.
    pub(super) fn qemu_is_leaving(&mut self, step: &mut Step) {
        self.fail("the VM has stopped", step);
        self.stage = Stage::Over;
    }

    pub fn hurry(&mut self) {
        self.timer.hurry();
    }

    pub(super) fn replied(
        &mut self,
        chore: &Chore,
        result: Result<Reply, String>,
        lanes: &mut Lanes,
        step: &mut Step,
    ) {
        self.timer.answered();
        let order = Arc::clone(&self.order);
        match (self.stage, chore, result) {
            (Stage::Connecting, Chore::Connect(_), Ok(_)) => {
                self.enter(Stage::Preparing, Chore::Prepare(order), lanes, step);
            }
            (Stage::Preparing, Chore::Prepare(_), Ok(_)) if order.with_memory => {
                self.enter(Stage::Inspecting, Chore::Inspect, lanes, step);
            }
            (Stage::Preparing, Chore::Prepare(_), Ok(_)) => self.stage = Stage::Describing,
            (Stage::Inspecting, _, Ok(Reply::Particulars(particulars))) => {
                (self.particulars, self.stage) = (particulars, Stage::Describing);
            }
            (Stage::Stopping, Chore::Stop, Ok(_)) if order.with_memory => {
                lanes.begin(Chore::Send(None), step)
            }
            (Stage::Stopping, Chore::Stop, Ok(_)) => self.fix(lanes, step),
            (Stage::Stopping, Chore::Send(_), Ok(_)) => self.stage = Stage::Streaming,
            (Stage::Streaming, _, Ok(Reply::Stream(Stream::Whole))) => self.fix(lanes, step),
            (Stage::Streaming, _, Ok(Reply::Stream(Stream::Flowing { done, total }))) => {
                if done != self.copies.done {
                    self.timer.progressed(step.now);
                }
                (self.copies.done, self.copies.total) = (done, total);
            }
            (Stage::Fixing, Chore::Fix(_), Ok(_)) if self.taken.is_some() => {
                self.release(lanes, step)
            }
            (Stage::Fixing, Chore::Fix(_), Ok(_)) => self.stage = Stage::Reading,
            (Stage::Fixing, _, Ok(Reply::Taken(taken))) => self.taken = Some(taken),
            (Stage::Reading, _, Ok(Reply::Taken(taken))) => {
                self.taken = Some(taken);
                self.release(lanes, step);
            }
            (Stage::Releasing, Chore::Release | Chore::TakeBack { .. }, Ok(_)) => {
                self.released(lanes, step);
            }
            (Stage::Launching, Chore::BeginCopies(_), Ok(_)) => self.stage = Stage::Copying,
            (Stage::Copying, _, Ok(Reply::Copies(copies))) => self.copied(copies, lanes, step),
            (Stage::Clearing, Chore::Clear { .. }, Ok(_)) => self.stage = Stage::Over,
            // The next poll tries again. Before the first chore, a reply is to another's.
            (Stage::Settling | Stage::Releasing | Stage::Clearing, _, Err(_)) | (_, _, Ok(_)) => {}
            (_, _, Err(why)) => self.fail(&why, step),
        }
    }

    fn fix(&mut self, lanes: &mut Lanes, step: &mut Step) {
        self.enter(Stage::Fixing, Chore::Fix(self.order.clone()), lanes, step);
        lanes.begin(Chore::ReadIdentity, step);
    }

    fn release(&mut self, lanes: &mut Lanes, step: &mut Step) {
        self.stage = Stage::Releasing;
        match (self.order.with_memory, self.is_paused) {
            (true, _) => self.poll(lanes, step),
            (false, false) => lanes.begin(Chore::Release, step),
            (false, true) => self.released(lanes, step),
        }
    }

    fn released(&mut self, lanes: &mut Lanes, step: &mut Step) {
        self.copies = Copies::default();
        match self.failure {
            None => self.enter(
                Stage::Launching,
                Chore::BeginCopies(self.order.clone()),
                lanes,
                step,
            ),
            Some(_) => self.stage = Stage::Clearing,
        }
    }

    fn copied(&mut self, copies: Copies, lanes: &mut Lanes, step: &mut Step) {
        let before = std::mem::replace(&mut self.copies, copies);
        if self.copies.are_whole {
            self.stage = Stage::Clearing;
            step.act(Action::CutStream);
            return self.poll(lanes, step);
        }
        self.stalled = (before.done == self.copies.done).then(|| self.stalled.unwrap_or(step.now));
        // QEMU limits how long a write waits for the target, but not a flush.
        let holds_up_guest = self.copies.busy.iter().any(|it| before.busy.contains(it));
        let is_harmless = |since| !holds_up_guest && step.now < since + LONGEST_STALL;
        if self.stalled.is_none_or(is_harmless) {
            self.timer.progressed(step.now);
        }
    }

    pub(super) fn advance(&mut self, freeze: &mut Freeze, lanes: &mut Lanes, step: &mut Step) {
        self.timer.follow(wait(self.stage), step.now);
        if self.timer.has_expired(step.now) {
            let in_vain = wait(self.stage).in_vain();
            match self.stage {
                Stage::Streaming | Stage::Copying => self.fail(HUNG_TARGET, step),
                Stage::Launching => self.fail(HELD_UP, step),
                // The guest must not be left standing, however long QEMU takes.
                Stage::Releasing => {
                    self.fail(HELD_UP, step);
                    self.timer.progressed(step.now);
                }
                Stage::Clearing => {
                    step.warn(in_vain);
                    self.stage = Stage::Over;
                }
                _ => self.fail(&in_vain, step),
            }
        }
        if self.timer.take_poll(step.now) {
            self.poll(lanes, step);
        }
        if self.is_past_its_instant() {
            freeze.end(step);
        }
    }

    /// Not before the reply to an earlier chore, whose commands could otherwise come after these.
    fn poll(&mut self, lanes: &mut Lanes, step: &mut Step) {
        let chore = match self.stage {
            Stage::Streaming => Chore::QueryStream,
            Stage::Releasing => Chore::TakeBack {
                is_paused: self.is_paused,
            },
            Stage::Copying => Chore::QueryCopies {
                count: self.disks.len(),
                watched: self.stalled.map(|_| self.disks.clone()).unwrap_or_default(),
            },
            Stage::Clearing => Chore::Clear {
                failed: self.failure.as_ref().map(|_| self.order.clone()),
            },
            _ => return,
        };
        lanes.begin_if_free(chore, step);
    }

    pub fn next(&self) -> Time {
        self.timer.next()
    }

    pub fn job(&self, now: Time) -> Job {
        Job {
            id: self.job.0,
            seconds: now.saturating_sub(self.job.1).as_secs(),
            progress: Progress {
                kind: "snapshot".to_owned(),
                done: self.copies.done,
                total: Some(self.copies.total).filter(|total| *total > 0),
            },
        }
    }

    pub fn reason(&self) -> String {
        format!("snapshot: waiting for {}", wait(self.stage).what)
    }
}

/// Those are short in which the guest may be waiting for another's storage.
fn wait(stage: Stage) -> Wait {
    match stage {
        Stage::Settling => Wait::new("QEMU and the devices to come to rest", 130),
        Stage::Connecting => Wait::new("the targets", 60),
        Stage::Preparing | Stage::Inspecting | Stage::Describing => Wait::new("QEMU", 120),
        Stage::Freezing => Wait::new("the guest to freeze its file systems", 120),
        Stage::Stopping | Stage::Fixing => Wait::new("QEMU to flush the disks", 120),
        Stage::Streaming => Wait::new("the memory to be written", 8),
        Stage::Reading => Wait::new("the data directory", 5),
        // Both together end before a write can give up on the target. QEMU before 10.0.10 can hang
        // for good if one does while the copies are beginning.
        Stage::Releasing | Stage::Launching => {
            Wait::new("QEMU to go on with the guest", WRITE_PATIENCE_SECONDS - 1)
        }
        Stage::Copying => Wait::new("the disks to be copied", 5),
        Stage::Clearing | Stage::Over => Wait::new("QEMU to let go of the targets", 120),
    }
}
