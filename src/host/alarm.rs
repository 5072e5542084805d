//! A long sleep that takes one wake-up. tokio's timer wheel takes one for each of its levels.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;

/// A shorter sleep is not an idle runner's, and is left to tokio, where it takes no system call.
const LONG: Duration = Duration::from_secs(5);

pub(super) struct Timer(TimerFd);

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// Works without a timer of its own too, at the cost of those wake-ups.
pub struct Alarm(io::Result<AsyncFd<Timer>>);

impl Alarm {
    pub fn new() -> Self {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC);
        Self(match timer {
            Ok(timer) => super::sys::watch_timer(Timer(timer)),
            Err(error) => Err(error.into()),
        })
    }

    /// Safe to cancel.
    pub async fn sleep_until(&mut self, deadline: Instant) {
        let left = || deadline.saturating_duration_since(Instant::now());
        // The timer may still be ready from a sleep that was cancelled.
        while left() > LONG && self.ring_after(left()).await.is_some() {
            if left().is_zero() {
                return;
            }
        }
        tokio::time::sleep_until(deadline).await;
    }

    async fn ring_after(&mut self, time: Duration) -> Option<()> {
        let timer = self.0.as_ref().ok()?;
        let once = Expiration::OneShot(time.into());
        let Timer(inner) = timer.get_ref();
        inner.set(once, TimerSetTimeFlags::empty()).ok()?;
        timer.readable().await.ok()?.clear_ready();
        Some(())
    }
}
