//! A guest that comes from a saved state or from its holder, until it runs here.

use super::taking::Taking;
use super::timer::Timer;
use crate::api::Way;
use crate::api::status::{Job, Progress};
use crate::lifecycle::event::Time;
use crate::lifecycle::work::Incoming;
use crate::spec::{Loaded, SpecErrors};

pub struct Arrival {
    pub(super) incoming: Incoming,
    /// `None` until QEMU is ready for it.
    pub(super) taking: Option<(Taking, Timer)>,
    /// The runner's own spec and what has become of it, to be applied once the guest runs.
    pub(super) edits: Vec<Result<Loaded, SpecErrors>>,
    /// A stop that has to wait, and whether it is SIGTERM.
    pub(super) stop: Option<(String, bool)>,
    pub stopped_at: Option<Time>,
    pub(super) progress: Progress,
    pub(super) began: Time,
}

impl Arrival {
    pub fn new(incoming: Incoming, own: Loaded, now: Time) -> Self {
        let kind = match incoming.way {
            Way::Save => "resume",
            Way::Handover => "takeover",
        };
        Self {
            incoming,
            taking: None,
            edits: vec![Ok(own)],
            stop: None,
            stopped_at: None,
            progress: Progress {
                kind: kind.to_owned(),
                ..Progress::default()
            },
            began: now,
        }
    }

    pub fn edited(&mut self, result: Result<Loaded, SpecErrors>) {
        self.edits.truncate(usize::from(result.is_err()));
        self.edits.push(result);
    }

    pub fn progressed(&mut self, progress: Progress, now: Time) {
        self.progress = progress;
        self.taking.iter_mut().for_each(|it| it.1.progressed(now));
    }

    pub(super) fn hurry(&mut self) {
        self.taking.iter_mut().for_each(|it| it.1.hurry());
    }

    pub fn is_owned(&self) -> bool {
        self.taking.as_ref().is_some_and(|it| it.0.is_owned())
    }

    /// QEMU has all of the guest, and it would be lost if this runner left.
    pub fn is_bound(&self) -> bool {
        self.taking.as_ref().is_some_and(|it| it.0.is_bound())
    }

    /// A standby that has failed to get the guest goes on waiting.
    pub fn leaves_a_standby(&self) -> bool {
        self.incoming.way == Way::Handover && !self.is_owned() && self.stop.is_none()
    }

    pub(super) fn next(&self) -> Option<Time> {
        let (_, timer) = self.taking.as_ref().filter(|_| !self.is_owned())?;
        Some(timer.next())
    }

    pub fn job(&self, now: Time) -> Job {
        Job {
            id: 1,
            seconds: now.saturating_sub(self.began).as_secs(),
            progress: self.progress.clone(),
        }
    }

    pub fn reason(&self) -> Option<String> {
        let (taking, _) = self.taking.as_ref()?;
        Some(format!("waiting for {}", taking.wait().what))
    }
}
