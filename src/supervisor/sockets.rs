//! The sockets on which the runner serves clients. A standby may have to wait for its holder's.

use std::time::Duration;

use tokio::net::TcpListener;

use super::desk::{Desk, Report};
use super::run::Listener;
use crate::api::Failure;
use crate::host::ports::listen_on;
use crate::host::runtime_dir::{self, RuntimeDir};
use crate::store::owner;
use crate::sys::runtime::retry;

/// For a holder that has let go of the guest to exit.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Sockets {
    runtime_dir: Option<RuntimeDir>,
    has_http: bool,
}

impl Sockets {
    /// `None` if none is wanted, or it is served already.
    pub fn bind_http(&self, desk: &Desk) -> Result<Option<TcpListener>, Failure> {
        let address = desk.run.listen.filter(|_| !self.has_http);
        address.map(listen_on).transpose()
    }

    pub fn serve_http(&mut self, listener: Option<TcpListener>, desk: &Desk) {
        if let Some(listener) = listener {
            self.has_http = true;
            desk.report(Report::Listener(Listener::Http(listener)));
        }
    }

    fn open_control(&mut self, desk: &Desk) -> Result<&mut RuntimeDir, Failure> {
        let directory = match self.runtime_dir.take() {
            Some(directory) => directory,
            None => {
                let (directory, control) = RuntimeDir::open(&desk.run.settings.runtime_dir)?;
                if let Some(file) = owner::file_behind(&desk.run.config) {
                    directory.link_spec(&file);
                }
                desk.report(Report::Listener(Listener::Control(control)));
                directory
            }
        };
        Ok(self.runtime_dir.insert(directory))
    }

    /// Only the runner that has the guest is listed, so that commands find that one.
    pub fn open_as_owner(&mut self, name: &str, desk: &Desk) -> Result<(), Failure> {
        let (settings, name) = (&desk.run.settings, runtime_dir::link_name(name));
        let (is_ephemeral, is_chosen) = (settings.scratch.is_some(), settings.name.is_some());
        match (self.open_control(desk)?).register(name, is_ephemeral && !is_chosen) {
            // A script would go on to use that name, and reach the other VM.
            Some(known_as) if known_as != name && is_chosen && !desk.run.takes_over => {
                self.close();
                return Err(Failure::host(format!(
                    "a VM named `{name}` is running already; stop it, or choose another --name"
                )));
            }
            Some(known_as) if known_as != name => {
                tracing::info!("reach this run with --name {known_as}")
            }
            Some(_) => {}
            None => tracing::debug!("`vmrunner list` will not show this VM; use --runtime-dir"),
        }
        Ok(())
    }

    /// Those that are not the holder's too.
    pub fn open_as_standby(&mut self, desk: &Desk) {
        let _ = self.open_control(desk);
        self.serve_http(self.bind_http(desk).unwrap_or_default(), desk);
    }

    /// The guest runs by now, and a port is no reason to stop it.
    pub fn await_http(&mut self, desk: &Desk) {
        match retry(PATIENCE, || self.bind_http(desk)) {
            Ok(listener) => self.serve_http(listener, desk),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }

    pub fn close(&mut self) {
        self.runtime_dir = None;
    }
}
