//! Long work on a disk: tells the status, the log and a terminal how far it is, and can be stopped.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::api::Failure;
use crate::api::status::Progress;
use crate::sys::account::Account;

/// The longest that any wait goes without looking for a cancel.
pub const TICK: Duration = Duration::from_millis(50);
const SHOW_EVERY: Duration = Duration::from_millis(500);
const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Job<'a> {
    /// Runs qemu-img, and gets the new files.
    pub account: Option<&'a Account>,
    pub cancelled: &'a AtomicBool,
    /// Gets a line about twice a second while work goes on, even if that is stalled.
    pub progress: &'a dyn Fn(Progress, &str),
}

impl Job<'_> {
    pub fn go_on(&self) -> Result<(), Failure> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err(Failure::failed("stopped before the disk was ready"));
        }
        Ok(())
    }
}

/// One step of a job.
pub struct Meter<'a> {
    job: &'a Job<'a>,
    kind: &'static str,
    task: String,
    shown: Instant,
    logged: Instant,
    drawn: bool,
}

impl<'a> Meter<'a> {
    pub fn start(job: &'a Job<'a>, kind: &'static str, task: String) -> Self {
        tracing::info!("{task}");
        Self::quiet(job, kind, task)
    }

    /// For a step that is usually too short to be worth a line in the log.
    pub fn quiet(job: &'a Job<'a>, kind: &'static str, task: String) -> Self {
        let meter = Self {
            job,
            kind,
            task,
            shown: Instant::now(),
            logged: Instant::now(),
            drawn: false,
        };
        meter.report(0, None, &meter.task);
        meter
    }

    /// Shows another task from here on, and returns the one before.
    pub fn retitle(&mut self, task: String) -> String {
        std::mem::replace(&mut self.task, task)
    }

    /// Takes bytes, and fails once the job is cancelled.
    pub fn tick(&mut self, done: u64, total: Option<u64>) -> Result<(), Failure> {
        self.job.go_on()?;
        if self.shown.elapsed() < SHOW_EVERY {
            return Ok(());
        }
        self.shown = Instant::now();
        let amount = amount(done, total);
        let separator = if amount.is_empty() { "" } else { ": " };
        let line = format!("{}{separator}{amount}", self.task);
        self.report(done, total, &line);
        if stderr().is_terminal() && tracing::enabled!(tracing::Level::INFO) {
            // The cursor goes back, so that a log line overwrites this one.
            let _ = write!(stderr(), "\x1b[K  {amount}\r");
            self.drawn = true;
        } else if self.logged.elapsed() >= LOG_EVERY {
            self.logged = Instant::now();
            tracing::info!("{line}");
        }
        Ok(())
    }

    fn report(&self, done: u64, total: Option<u64>, line: &str) {
        let kind = self.kind.to_owned();
        (self.job.progress)(Progress { kind, done, total }, line);
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if self.drawn {
            let _ = write!(stderr(), "\x1b[K");
        }
    }
}

fn amount(done: u64, total: Option<u64>) -> String {
    match total.filter(|total| *total > 0) {
        Some(total) => {
            let percent = u128::from(done) * 100 / u128::from(total);
            format!("{} of {} MiB ({percent}%)", done >> 20, total >> 20)
        }
        None if done == 0 => String::new(),
        None => format!("{} MiB", done >> 20),
    }
}
