//! Keeps a VM-Operator `VirtualMachine` up to date: its status, its events, and the stop that
//! `guestShutdownStops` asks for.
//!
//! ```text
//! latest status ──> report ──> patch (against the object as read) ──> PATCH .../status
//! transitions ────> queue of events ─────────────────────────────────> POST events
//! ```
//!
//! The two lines never wait for each other, and the VM waits for neither.

mod api;
mod events;
mod hold;
mod observer;
mod patch;
mod writer;

use std::time::Duration;

use tokio::sync::{broadcast, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::api::Handle;
use crate::api::board::Transition;
use crate::api::status::{State, Status};
use crate::lifecycle::Outcome;
use api::{Api, Retry};
use events::{Poster, Queue};
use writer::Writer;

/// A quick start gets the thread to itself; a slow one is reported while it lasts.
const HEAD_START: Duration = Duration::from_millis(500);
/// The manager's pods are killed 5 s after the stop deadline.
const LAST_WRITES: Duration = Duration::from_secs(3);
/// A longer `Retry-After` is cut to this at the end, which leaves time for one try: without it, a
/// VM that is to stay off would be started again.
const LAST_PAUSE: Duration = Duration::from_secs(2);

pub struct Reporter {
    ending: oneshot::Sender<Outcome>,
    task: JoinHandle<()>,
}

impl Reporter {
    /// Returns at once. The work is done by a task on the current runtime.
    pub fn start(namespace: &str, vm: &Handle) -> Self {
        let api = Api::new(namespace, &vm.status().name);
        let (ending, ended) = oneshot::channel();
        let task = tokio::spawn(run(api, vm.watch(), vm.transitions(), ended));
        Self { ending, task }
    }

    /// Makes the last writes, or gives up on them after a few seconds.
    pub async fn finish(mut self, ending: &Outcome) {
        let _ = self.ending.send(ending.clone());
        if timeout(LAST_WRITES, &mut self.task).await.is_err() {
            self.task.abort();
            tracing::warn!("Kubernetes was not told in time that the VM has stopped");
        }
    }
}

async fn run(
    api: Api,
    mut status: watch::Receiver<Status>,
    transitions: broadcast::Receiver<Transition>,
    ended: oneshot::Receiver<Outcome>,
) {
    let mut writer = Writer::new(&api, status.clone());
    let (mut queue, queued) = Queue::new(transitions);
    let mut poster = Poster::new(&api, queued);

    let write = async {
        let started = status.wait_for(|status| status.state != State::Starting);
        let _ = timeout(HEAD_START, started).await;
        tokio::join!(writer.follow(), poster.follow())
    };
    let ending = tokio::select! {
        ending = ended => ending,
        _ = async { tokio::join!(write, queue.follow()) } => return,
    };
    let Ok(ending) = ending else { return };

    api.resume_by(Instant::now() + LAST_PAUSE);
    queue.close(ending.result.as_ref().err().map(|it| it.message.as_str()));
    let stop = async {
        let mut retry = Retry::new("set the VirtualMachine's state to Stopped");
        while ending.stops_vm && retry.worth_another_try(api.stop_vm().await).await {}
    };
    tokio::join!(stop, writer.finish(), poster.finish());
}
