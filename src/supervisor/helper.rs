//! Keeps a device's helper: starts passt anew whenever it ends, and tells when a virtiofsd has.
//!
//! Both end by themselves when QEMU closes their socket. So they get no signal when the runner
//! dies, and serve the guest for as long as QEMU does.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::SIGKILL;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::run::Run;
use super::words::Words;
use crate::api::AilmentKind;
use crate::host::helper_sockets::knock;
use crate::host::programs::is_helpers_noise;
use crate::lifecycle::{ChildEnd, ChildEvent, Event};
use crate::machine::{Descriptor, HelperCommand};
use crate::sys::reaper::Process;
use crate::sys::runtime::beside;
use crate::sys::spawn::{Helper, Started};

/// A helper may see QEMU go before the runner does, and that is no fault.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A guest can make it talk without end.
const MOST_LINES: usize = 100;

/// Its helper ends when it is dropped.
pub(super) struct Keeper {
    _stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

pub(super) struct Charge {
    pub run: Arc<Run>,
    pub command: HelperCommand,
    /// The NIC's label.
    pub label: String,
    pub events: mpsc::Sender<Event>,
    /// Held until the helper has ended for good.
    pub _leases: Vec<OwnedFd>,
    /// Its end tells that.
    pub _alive: std::sync::mpsc::Sender<()>,
}

impl Keeper {
    /// `socket` is what was made together with QEMU's.
    pub fn start(charge: Charge, socket: OwnedFd) -> Self {
        let (_stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let mut running = None;
            tokio::select! {
                () = charge.keep(socket, &mut running) => {}
                _ = stopped => {}
            }
            // The next passt would skip each port that this one still has.
            if let Some(Running { process, events }) = &mut running {
                process.signal(SIGKILL);
                while events.recv().await.is_some() {}
            }
        });
        Self { _stop, task }
    }

    pub async fn end(self) {
        drop(self._stop);
        let _ = self.task.await;
    }
}

struct Running {
    process: Process,
    events: mpsc::UnboundedReceiver<ChildEvent>,
}

impl Charge {
    async fn keep(&self, socket: OwnedFd, running: &mut Option<Running>) {
        let Descriptor::ToVirtiofsd(share) = &self.command.socket else {
            return self.keep_passt(socket, running).await;
        };
        let how = self.serve(socket, running, None).await;
        sleep(FIRST_PAUSE).await;
        let fault = format!(
            "share {share} is lost, as {how}, and the guest hangs when it uses it; restart the VM"
        );
        let event = Event::Attachment {
            kind: AilmentKind::ShareLost,
            subject: share.clone(),
            fault: Some(fault),
        };
        let _ = self.events.send(event).await;
    }

    async fn keep_passt(&self, door: OwnedFd, running: &mut Option<Running>) {
        let state = |fault| Event::Network {
            nic: self.label.clone(),
            fault,
        };
        let (mut pause, mut last_end) = (Duration::ZERO, None);
        loop {
            let socket = match knock(door.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return,
                socket => socket,
            };
            if let Some(how) = &last_end {
                sleep(FIRST_PAUSE).await;
                let fault = format!("{how}; it is being started again");
                let _ = self.events.send(state(Some(fault))).await;
                sleep(pause).await;
            }
            let began = Instant::now();
            let recovery = last_end.is_some().then(|| state(None));
            last_end = Some(match socket {
                Ok(socket) => self.serve(socket.into(), running, recovery).await,
                Err(error) => format!("QEMU takes no new passt: {error}"),
            });
            pause = match began.elapsed() < LONGEST_PAUSE {
                true => (pause * 2).clamp(FIRST_PAUSE / 4, LONGEST_PAUSE),
                false => Duration::ZERO,
            };
        }
    }

    /// Returns how it has ended.
    async fn serve(
        &self,
        socket: OwnedFd,
        running: &mut Option<Running>,
        once_started: Option<Event>,
    ) -> String {
        let name = self.command.name;
        let started = match self.spawn(socket).await {
            Ok(started) => started,
            Err(error) => return format!("{name} cannot be started: {error}"),
        };
        tracing::debug!("{name} is process {}", started.process.id());
        let Running { events, .. } = running.insert(Running {
            process: started.process,
            events: started.events,
        });
        if let Some(event) = once_started {
            let _ = self.events.send(event).await;
        }
        tokio::spawn(log_words(name, started.output));
        let mut end = ChildEnd::Code(0);
        while let Some(event) = events.recv().await {
            if let ChildEvent::Ended(how) = event {
                end = how;
            }
        }
        end.in_brief(name)
    }

    async fn spawn(&self, socket: OwnedFd) -> io::Result<Started> {
        let (run, argv) = (Arc::clone(&self.run), self.command.argv.clone());
        let start = move || {
            let helper = Helper {
                descriptors: vec![socket],
                account: run.settings.account.as_ref(),
                ..Helper::default()
            };
            helper.start(&argv)
        };
        let started = beside(start).map_err(|it| io::Error::other(it.message))?;
        started.await.map_err(io::Error::other)?
    }
}

async fn log_words(name: &'static str, output: io::PipeReader) -> io::Result<()> {
    let (mut words, mut lines) = (Words::new(output)?, 0..MOST_LINES);
    while let Some(line) = words.next().await {
        if !is_helpers_noise(&line) && lines.next().is_some() {
            tracing::warn!("{name}: {line}");
        }
    }
    Ok(())
}
