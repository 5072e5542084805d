//! Long work of a command itself, with a progress bar, which Ctrl-C calls off.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::stat::{Mode, umask};

use super::output;
use crate::api::Failure;
use crate::api::status::Progress;
use crate::store::images::Job;
use crate::sys::runtime;
use crate::sys::signals::{Signal, Signals};

/// For the work to clean up. It may be stuck on its storage.
const LAST_WORK: Duration = Duration::from_secs(10);
const BAR: usize = 30;

pub fn run<T: Send + 'static>(
    work: impl FnOnce(&Job) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    // What it writes holds the guest's secrets.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let result = runtime::run(async {
        let (mut signals, flag) = (Signals::catch()?, Arc::new(AtomicBool::new(false)));
        let cancelled = Arc::clone(&flag);
        let progress = |progress, text: &str| output::show_line(&bar(&progress, text));
        let mut result = runtime::beside(move || {
            work(&Job {
                account: None,
                cancelled: &cancelled,
                progress: &progress,
            })
        })?;
        let given_up = async {
            while signals.next().await == Signal::Hangup {}
            flag.store(true, Ordering::Relaxed);
            tokio::time::sleep(LAST_WORK).await;
        };
        tokio::select! {
            result = &mut result => result.map_err(Failure::failed)?,
            () = given_up => Err(Failure::failed("it was called off, and could not clean up; its storage may hang")),
        }
    });
    output::show_line("");
    result
}

fn bar(progress: &Progress, text: &str) -> String {
    let task = text.split(':').next().unwrap_or_default();
    let Some(total) = progress.total.filter(|total| *total > 0) else {
        return task.to_owned();
    };
    let share = u128::from(progress.done.min(total)) * BAR as u128 / u128::from(total);
    let filled = "#".repeat(share.try_into().unwrap_or(BAR));
    let (done, total) = (progress.done >> 20, total.div_ceil(1 << 20));
    format!(
        "[{filled:BAR$}] {done} of {total} MiB, {}",
        task.split(' ').next().unwrap_or_default()
    )
}
