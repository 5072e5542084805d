//! Keeps the record in the data directory as the running machine has it.

use super::event::{Action, Step, Time};
use super::pace::Pace;
use super::work::Work;
use crate::machine::record::Record;

#[derive(Debug)]
pub(super) struct Recording {
    /// `None` after a write that may have gone either way.
    stored: Option<Record>,
    under_way: Option<Record>,
    pace: Pace,
}

impl Recording {
    pub fn new(stored: Record) -> Self {
        Self {
            stored: Some(stored),
            under_way: None,
            pace: Pace::default(),
        }
    }

    pub fn has(&self, record: &Record) -> bool {
        self.under_way.is_none() && self.stored.as_ref() == Some(record)
    }

    /// Another runner has written it last.
    pub fn doubt(&mut self) {
        self.stored = None;
    }

    /// A device waits for it.
    pub fn hurry(&mut self) {
        self.pace.hurry();
    }

    pub fn reconcile(&mut self, record: &Record, step: &mut Step) {
        if self.has(record) {
            return self.pace.cancel();
        }
        if self.pace.is_idle() {
            self.pace.hurry();
        }
        if self.pace.take(step.now) {
            self.under_way = Some(record.clone());
            step.act(Action::Begin(Work::Store(Box::new(record.clone()))));
        }
    }

    pub fn finished(&mut self, problem: Option<&str>, step: &mut Step) {
        self.pace.finished();
        let written = self.under_way.take().filter(|_| problem.is_none());
        if let (Some(problem), Some(_)) = (problem, std::mem::replace(&mut self.stored, written)) {
            step.error(problem);
        }
        if problem.is_some() {
            self.pace.back_off(step.now);
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.pace.next()
    }
}
