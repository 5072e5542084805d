//! The signals by which people and service managers talk to the runner.

use futures_util::StreamExt;
use nix::libc::{SIGHUP, SIGINT, SIGTERM};
use nix::sys::signal::SigSet;

use crate::api::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Interrupt,
    Hangup,
}

pub struct Signals(signal_hook_tokio::Signals);

impl Signals {
    pub fn catch() -> Result<Self, Failure> {
        // A blocked signal is inherited, from our parent and by our children.
        let unblock = || SigSet::all().thread_unblock().map_err(Into::into);
        signal_hook_tokio::Signals::new([SIGTERM, SIGINT, SIGHUP])
            .and_then(|signals| unblock().map(|()| Self(signals)))
            .map_err(|error| Failure::host(format!("cannot catch signals: {error}")))
    }

    pub async fn next(&mut self) -> Signal {
        match self.0.next().await {
            Some(SIGTERM) => Signal::Terminate,
            Some(SIGINT) => Signal::Interrupt,
            Some(_) => Signal::Hangup,
            None => std::future::pending().await,
        }
    }
}
