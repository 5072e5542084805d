//! The event loop, and the threads that keep work which can hang out of it.

use std::io;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::reaper;
use crate::api::Failure;

/// Runs the loop, with the reaper in it. Its end waits for no other thread.
pub fn run<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(unready)?;
    let result = runtime.block_on(async {
        reaper::start().map_err(unready)?;
        work.await
    });
    runtime.shutdown_background();
    result
}

/// A further loop, on a thread of its own, for tasks whose libraries read files as they go.
pub fn second_loop() -> Result<Handle, Failure> {
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = &*Box::leak(Box::new(runtime.map_err(unready)?));
    let serve = || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new().spawn(serve).map_err(no_thread)?;
    Ok(runtime.handle().clone())
}

fn unready(error: io::Error) -> Failure {
    Failure::host(format!("cannot set up an event loop: {error}"))
}

pub(super) fn no_thread(error: io::Error) -> Failure {
    Failure::host(format!(
        "cannot start a thread: {error}; raise the limit on processes"
    ))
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
    thread::Builder::new().spawn(thread).map_err(no_thread)?;
    Ok(result)
}

/// Waits for a call that has no timeout of its own. One that hangs is left behind on its thread.
pub fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, result) = mpsc::channel();
    let thread = thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    let result = (result.recv_timeout(patience)).map_err(|_| io::ErrorKind::TimedOut)?;
    let _ = thread.join();
    result
}

/// Beside the loop, for what another process is about to give up. Returns the last try's result.
pub fn retry<T, E>(patience: Duration, mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < patience => {
                thread::sleep((began.elapsed() / 16).max(Duration::from_micros(500)));
            }
            result => return result,
        }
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

/// Beside the loop. It needs none of the loop's timers, which panic once the loop has ended.
pub(super) fn wait_at_most<T>(patience: Duration, future: impl Future<Output = T>) -> Option<T> {
    struct Sleeper(Thread);
    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Sleeper(thread::current())));
    let (mut future, began) = (std::pin::pin!(future), Instant::now());
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        thread::park_timeout(patience.checked_sub(began.elapsed())?);
    }
}
