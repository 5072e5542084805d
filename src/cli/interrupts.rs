//! Holds Ctrl-C back from a command that has something to put right in the guest first.

use std::cell::Cell;

use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM, SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::api::Failure;

pub struct Interrupts {
    held: SigSet,
    pending: SignalFd,
    caught: Cell<Option<Signal>>,
}

impl Interrupts {
    /// A signal that comes during `work` ends the process after it, so that a shell sees the cause.
    pub fn held_during<T>(work: impl FnOnce(&Self) -> Result<T, Failure>) -> Result<T, Failure> {
        let ignored = ignored_signals();
        let held: SigSet = [SIGINT, SIGTERM, SIGHUP]
            .into_iter()
            .filter(|signal| ignored & (1 << (*signal as i32 - 1)) == 0)
            .collect();
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let pending = (held.thread_block())
            .and_then(|()| SignalFd::with_flags(&held, flags))
            .map_err(|error| Failure::failed(format!("cannot catch signals: {error}")))?;
        let interrupts = Self {
            held,
            pending,
            caught: Cell::new(None),
        };
        let result = work(&interrupts);
        if let Some(signal) = interrupts.caught.get() {
            let _ = raise(signal);
        }
        let _ = held.thread_unblock();
        result
    }

    /// Once this is true, a second signal ends the process at once.
    pub fn has_come(&self) -> bool {
        if let Ok(Some(signal)) = self.pending.read_signal() {
            let signal = Signal::try_from(signal.ssi_signo.cast_signed());
            self.caught.set(signal.ok());
            let _ = self.held.thread_unblock();
        }
        self.caught.get().is_some()
    }
}

/// As a mask. One that `nohup` has us ignore would still arrive if it were blocked.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}
