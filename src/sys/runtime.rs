//! The event loop, and the threads that keep work which can hang out of it.

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::reaper;
use crate::api::Failure;

/// Runs the loop, with the reaper in it. Its end waits for no other thread.
pub fn run<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let unready = |error| Failure::host(format!("cannot set up an event loop: {error}"));
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(unready)?;
    let result = runtime.block_on(async {
        reaper::start().map_err(unready)?;
        work.await
    });
    runtime.shutdown_background();
    result
}

/// Starts `work` on a thread of its own, from which it may wait for the loop's sockets.
pub fn beside<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>, Failure> {
    let (sender, result) = oneshot::channel();
    let runtime = Handle::current();
    let thread = move || {
        let _context = runtime.enter();
        drop(sender.send(work()));
    };
    match std::thread::Builder::new().spawn(thread) {
        Ok(_) => Ok(result),
        Err(error) => Err(Failure::host(format!(
            "cannot start a thread: {error}; raise the limit on processes"
        ))),
    }
}

/// For a command that has nothing to do meanwhile.
pub fn run_beside<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    run(async { beside(work)?.await.map_err(Failure::failed)? })
}

/// On a thread from [`beside`].
pub fn wait_for<T>(future: impl Future<Output = T>) -> T {
    Handle::current().block_on(future)
}
