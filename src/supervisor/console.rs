//! `run --console`: the runner as a client of its own serial port.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SIGINT, kill};
use tokio::sync::Notify;

use crate::qemu::serial::Serial;
use crate::sys::terminal::{self, ESCAPE_NAME, Event, RawTerminal};

pub(super) struct Console {
    _terminal: Option<RawTerminal>,
    all_shown: Arc<Notify>,
}

impl Console {
    pub fn attach(serial: &Serial) -> Option<Self> {
        Self::try_attach(serial)
            .inspect_err(|error| tracing::error!("cannot attach the console: {error}"))
            .ok()
    }

    fn try_attach(serial: &Serial) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        let theirs = tokio::net::UnixStream::from_std(theirs)?;
        tokio::spawn(serial.clone().attach(theirs));
        let terminal = RawTerminal::enter();
        if terminal.is_some() {
            tracing::info!("keys go to the guest, Ctrl-C too; {ESCAPE_NAME} powers it down");
        }
        let all_shown = Arc::new(Notify::new());
        let notify = Arc::clone(&all_shown);
        terminal::relay(ours, move |event| match event {
            Event::Escape => drop(kill(nix::unistd::getpid(), SIGINT)),
            Event::PortClosed | Event::OutputClosed => notify.notify_one(),
        })?;
        Ok(Self {
            _terminal: terminal,
            all_shown,
        })
    }

    /// Shows the guest's last words, unless nobody reads them.
    pub async fn detach(self) {
        let _ = tokio::time::timeout(Duration::from_secs(2), self.all_shown.notified()).await;
    }
}
