//! Releases memory each time that the VM has come to rest.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::host::memory::ProgramPages;
use crate::report::status::Status;

/// Long enough for the reports of a change to have gone out.
const CALM: Duration = Duration::from_millis(500);

/// Returns the pages, for work that changes no status and is not worth a timer.
pub(super) fn start(mut status: watch::Receiver<Status>) -> Arc<ProgramPages> {
    let pages = Arc::new(ProgramPages::find());
    let shared = Arc::clone(&pages);
    tokio::spawn(async move {
        while status.changed().await.is_ok() {
            while let Ok(Ok(())) = timeout(CALM, status.changed()).await {}
            pages.release();
        }
    });
    shared
}
