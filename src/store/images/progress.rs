//! Tells the status, the log and a terminal how far a long step is.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use super::Job;
use crate::api::Failure;

/// The longest that any wait goes without looking for a cancel.
pub const TICK: Duration = Duration::from_millis(50);
const SHOW_EVERY: Duration = Duration::from_millis(500);
const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Meter<'a> {
    job: &'a Job<'a>,
    task: String,
    shown: Instant,
    logged: Instant,
    drawn: bool,
}

impl<'a> Meter<'a> {
    pub fn start(job: &'a Job<'a>, task: String) -> Self {
        tracing::info!("{task}");
        Self::quiet(job, task)
    }

    /// For a step that is usually too short to be worth a line in the log.
    pub fn quiet(job: &'a Job<'a>, task: String) -> Self {
        (job.progress)(Default::default(), &task);
        Self {
            job,
            task,
            shown: Instant::now(),
            logged: Instant::now(),
            drawn: false,
        }
    }

    /// Fails once the job is cancelled. `amount` may be empty.
    pub fn tick(&mut self, amount: impl FnOnce() -> String) -> Result<(), Failure> {
        self.job.go_on()?;
        if self.shown.elapsed() < SHOW_EVERY {
            return Ok(());
        }
        self.shown = Instant::now();
        let amount = amount();
        let separator = if amount.is_empty() { "" } else { ": " };
        let line = format!("{}{separator}{amount}", self.task);
        (self.job.progress)(Default::default(), &line);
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
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if self.drawn {
            let _ = write!(stderr(), "\x1b[K");
        }
    }
}

pub fn amount(done: u64, total: Option<u64>) -> String {
    match total.filter(|total| *total > 0) {
        Some(total) => {
            let percent = u128::from(done) * 100 / u128::from(total);
            format!("{} of {} MiB ({percent}%)", done >> 20, total >> 20)
        }
        None => format!("{} MiB", done >> 20),
    }
}
