//! Decides when the status is written.

use std::future::pending;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{Api, Error, Retry};
use super::observer::{Observer, Passwords, Phase, Report, passwords};
use super::patch::Ledger;
use crate::api::status::{State, Status};

/// The manager may write back a copy from before our change. That is likeliest right after one,
/// so the checks that mend it start soon and grow rare.
const FIRST_CHECK: Duration = Duration::from_secs(2);
const RAREST_CHECK: Duration = Duration::from_secs(300);
/// Bounds the load that a guest can cause by toggling its agents.
const PAUSE: Duration = Duration::from_millis(200);

pub struct Writer<'a> {
    api: &'a Api,
    status: watch::Receiver<Status>,
    observer: Observer,
    ledger: Ledger,
    retry: Retry,
    terminating_written: bool,
}

impl<'a> Writer<'a> {
    pub fn new(api: &'a Api, status: watch::Receiver<Status>) -> Self {
        Self {
            api,
            status,
            observer: Observer::default(),
            ledger: Ledger::default(),
            retry: Retry::new("write the VirtualMachine's status"),
            terminating_written: false,
        }
    }

    /// Never returns, and may be cancelled anywhere.
    pub async fn follow(&mut self) {
        // However quick the start was, this comes first: it clears what a crashed run left.
        let mut phase = Phase::RunnerStarted;
        let mut check = FIRST_CHECK;
        loop {
            let report = self.report(phase);
            let may_be_overtaken = phase != Phase::RunnerStarted;
            let result = tokio::select! {
                () = new_password(self.status.clone(), report.passwords), if may_be_overtaken => None,
                result = self.write(&report) => Some(result),
            };
            let (wait, next_check) = match result {
                None => (Duration::ZERO, FIRST_CHECK),
                Some(Err(error)) => (self.retry.failed(&error), FIRST_CHECK),
                Some(Ok(())) => {
                    self.retry.succeeded();
                    self.terminating_written = report.phase == Phase::VmTerminating;
                    (check, (check * 4).min(RAREST_CHECK))
                }
            };
            check = tokio::select! {
                () = new_password(self.status.clone(), report.passwords) => FIRST_CHECK,
                () = self.news(&report) => FIRST_CHECK,
                () = sleep(wait) => next_check,
            };
            // A report that was made before the pause would be stale after it.
            self.api.ready().await;
            phase = Phase::of(&self.status.borrow());
        }
    }

    pub async fn finish(&mut self) {
        let has_run = self.status.borrow().state != State::Starting;
        if has_run && !self.terminating_written {
            // The next write replaces it, so only a conflict is worth another try: a write that
            // the end of the run cut off may still land in between.
            let terminating = self.report(Phase::VmTerminating);
            for _ in 0..5 {
                if !matches!(self.write(&terminating).await, Err(Error::Conflict)) {
                    break;
                }
            }
        }
        let stopped = self.report(Phase::VmStopped);
        loop {
            let result = self.write(&stopped).await;
            if !self.retry.worth_another_try(result).await {
                return;
            }
        }
    }

    fn report(&mut self, phase: Phase) -> Report {
        let status = self.status.borrow_and_update();
        self.observer.report(&status, phase, Instant::now())
    }

    async fn write(&mut self, report: &Report) -> Result<(), Error> {
        let vm = self.api.read_vm().await?;
        let now = format!("{:.0}", Timestamp::now());
        let operations = self.ledger.patch(report, &vm, &now);
        if operations.is_empty() {
            return Ok(());
        }
        self.api.patch_status(operations).await
    }

    /// Returns when there is more to tell than `told`.
    async fn news(&mut self, told: &Report) {
        let earliest = Instant::now() + PAUSE;
        loop {
            let phase = Phase::of(&self.status.borrow());
            let report = self.report(phase);
            if report != *told {
                // A guest that does not run yet cannot be the cause.
                if told.phase != Phase::RunnerStarted {
                    sleep_until(earliest).await;
                }
                return;
            }
            let ram_due = self.observer.ram_due(&self.status.borrow().ram);
            let ram_due = ram_due.filter(|_| phase != Phase::RunnerStarted);
            tokio::select! {
                Ok(()) = self.status.changed() => {}
                () = sleep_until(ram_due.unwrap_or(earliest)), if ram_due.is_some() => {}
                else => pending().await,
            }
        }
    }
}

/// The manager waits for the serial of a new password, so nothing else may come before it.
async fn new_password(mut status: watch::Receiver<Status>, told: Passwords) {
    let is_new = |status: &Status| {
        let now = passwords(status);
        matches!(now, Passwords::Accepted(_)) && now != told
    };
    let closed = status.wait_for(is_new).await.is_err();
    if closed {
        pending().await
    }
}
