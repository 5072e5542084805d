//! Finds a disk whose storage hangs: one of its queues holds requests, and completes none.

use std::time::Duration;

use crate::api::{Ailment, AilmentKind};
use crate::lifecycle::event::{Answer, Call, CallError, Step, Time};
use crate::lifecycle::observation::BusyQueue;
use crate::lifecycle::pace::Pace;
use crate::machine::disk::Attached;

/// Storage that has not answered for this long is reported.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// A disk that is merely busy has moved on by the second look, so a client is not kept waiting.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Suspect {
    queue: BusyQueue,
    since: Time,
    is_stalled: bool,
}

#[derive(Debug, Default)]
pub struct Stalls {
    suspects: Vec<Suspect>,
    /// The next look may add suspects. Others only follow them up, so that the looks come to an end.
    is_asked: bool,
    look: Pace,
}

impl Stalls {
    pub fn examine(&mut self) {
        if !self.is_examining() {
            self.is_asked = true;
            self.look.hurry();
        }
    }

    pub fn is_examining(&self) -> bool {
        self.is_asked || self.suspects.iter().any(|it| !it.is_stalled)
    }

    pub fn seen(&mut self, result: Result<Answer, CallError>, now: Time) {
        self.look.finished();
        let is_asked = std::mem::take(&mut self.is_asked);
        match result {
            Ok(Answer::BusyQueues(mut busy)) => {
                self.suspects.retain(|it| busy.contains(&it.queue));
                busy.retain(|new| is_asked && self.suspects.iter().all(|old| old.queue != *new));
                self.suspects.extend(busy.into_iter().map(|queue| Suspect {
                    queue,
                    since: now,
                    is_stalled: false,
                }));
            }
            // A pause or a reset makes QEMU wait for these very requests.
            Err(CallError::Timeout) => {}
            _ => self.suspects.clear(),
        }
        for suspect in &mut self.suspects {
            suspect.is_stalled = now >= suspect.since + PATIENCE;
        }
        let next_look = |suspect: &Suspect| {
            let later = now + (now - suspect.since).clamp(SHORTEST_WAIT, LONGEST_WAIT);
            let verdict = (!suspect.is_stalled).then_some(suspect.since + PATIENCE);
            later.min(verdict.unwrap_or(later))
        };
        if let Some(time) = self.suspects.iter().map(next_look).min() {
            self.look.repeat_at(time);
        }
    }

    /// A guest that `stands_still` has only the request that QEMU holds back after an error.
    pub fn reconcile(&mut self, disks: &[Attached], stands_still: bool, step: &mut Step) {
        if disks.is_empty() || stands_still {
            self.is_asked = false;
            self.suspects.clear();
            self.look.cancel();
        } else if self.look.take(step.now) {
            step.call(Call::QueryDiskQueues(disks.to_vec()));
        }
    }

    pub fn ailments(&self, disks: &[Attached]) -> Vec<Ailment> {
        let is_stalled = |disk: &&Attached| {
            (self.suspects.iter()).any(|it| it.is_stalled && it.queue.node == disk.node)
        };
        disks.iter().filter(is_stalled).map(stalled).collect()
    }

    pub fn next(&self) -> Option<Time> {
        self.look.next()
    }
}

pub fn stalled(disk: &Attached) -> Ailment {
    let text = format!(
        "the storage of disk {} does not answer; check what holds {}",
        disk.label,
        disk.path.display()
    );
    AilmentKind::DiskStalled.of(&disk.label, text)
}
