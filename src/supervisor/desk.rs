//! What all work beside the loop has at hand.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::sync::mpsc::Sender;

use super::launch::Link;
use super::run::{Listener, Run};
use crate::api::status::Progress;
use crate::host::Leases;
use crate::lifecycle::{Event, Launch};

/// What the site sends to the loop.
pub(super) enum Report {
    Listener(Listener),
    Launched(Box<Link>, Box<Launch>),
    /// That disks have got after the launch.
    Leases(Leases),
    Event(Event),
}

pub(super) struct Desk {
    pub run: Arc<Run>,
    pub reports: Sender<Report>,
    pub cancelled: Arc<AtomicBool>,
}

impl Desk {
    pub fn report(&self, report: Report) {
        let _ = self.reports.blocking_send(report);
    }

    pub fn progress(&self, progress: Progress, text: &str) {
        self.report(Report::Event(Event::Progress(progress, text.into())));
    }
}
