//! Releases memory each time that the VM has come to rest.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::host::memory::ProgramPages;
use crate::report::status::Status;

/// Long enough for the reports of a change to have gone out.
const CALM: Duration = Duration::from_millis(500);

pub(super) fn start(mut status: watch::Receiver<Status>) {
    let pages = ProgramPages::find();
    tokio::spawn(async move {
        while status.changed().await.is_ok() {
            while let Ok(Ok(())) = timeout(CALM, status.changed()).await {}
            pages.release();
        }
    });
}
