//! The signals by which people and service managers talk to the runner, and those that would
//! end it, and the guest with it, by accident.

use futures_util::StreamExt;
use nix::libc::{self, SIGHUP, SIGINT, SIGTERM, SIGXFSZ, c_int};
use nix::sys::signal::{SigSet, Signal as UnixSignal};

use super::raw;
use crate::api::Failure;

/// Caught rather than ignored, which children would inherit. Not among them are SIGPIPE, which
/// Rust ignores, the signals of a crash, and SIGTSTP, so that Ctrl-Z and `bg` work.
const STRAY: [c_int; 12] = [
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGSTKFLT,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGXCPU,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
];
/// A timer can send them without end.
const MOST_LOGGED: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Interrupt,
    Hangup,
}

pub struct Signals {
    caught: signal_hook_tokio::Signals,
    logged: u32,
}

impl Signals {
    pub fn catch() -> Result<Self, Failure> {
        let numbers = [SIGTERM, SIGINT, SIGHUP]
            .into_iter()
            .chain(STRAY)
            .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
            // Whoever has it ignored wants QEMU to survive a limit on the size of files.
            .chain((!raw::is_ignored(SIGXFSZ)).then_some(SIGXFSZ));
        // A blocked signal is inherited, from our parent and by our children.
        let unblock = || SigSet::all().thread_unblock().map_err(Into::into);
        signal_hook_tokio::Signals::new(numbers)
            .and_then(|caught| unblock().map(|()| Self { caught, logged: 0 }))
            .map_err(|error| Failure::host(format!("cannot catch signals: {error}")))
    }

    pub async fn next(&mut self) -> Signal {
        loop {
            match self.caught.next().await {
                Some(SIGTERM) => return Signal::Terminate,
                Some(SIGINT) => return Signal::Interrupt,
                Some(SIGHUP) => return Signal::Hangup,
                Some(stray) if self.logged < MOST_LOGGED => {
                    self.logged += 1;
                    let name = UnixSignal::try_from(stray)
                        .map_or_else(|_| format!("signal {stray}"), |it| it.to_string());
                    tracing::warn!("ignoring {name}; SIGTERM or SIGINT powers the guest down");
                }
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }
}
