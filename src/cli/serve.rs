//! Joins the supervisor to all that speaks for its VM: the sockets, systemd and Kubernetes.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::api::{Failure, Handle};
use crate::control::server;
#[cfg(feature = "kubernetes")]
use crate::kube::report::Reporter;
use crate::supervisor::{Listeners, Run, Supervisor};
use crate::sys::signals::Signals;
use crate::{http, systemd};

pub async fn supervise(run: Run, signals: Signals) -> Result<(), Failure> {
    let is_ephemeral = run.settings.scratch.is_some();
    let cluster = run.loaded.spec.cluster.clone().filter(|_| !is_ephemeral);
    let (mut supervisor, vm) = Supervisor::new(run, signals)?;
    systemd::start(&vm);
    let mut reporter = None;
    let speak = |listeners: Option<Listeners>| {
        if let Some(listeners) = listeners {
            listen(listeners, &vm);
        }
        reporter = (cluster.as_ref()).map(|cluster| Reporter::start(&cluster.namespace, &vm));
    };
    let outcome = supervisor.run(speak).await;
    if let Ok(why) = outcome.result {
        tracing::info!("ended: {why}");
    }
    // Under the lock, so that the last report cannot follow the next runner's first.
    if let Some(reporter) = reporter {
        reporter.finish(&outcome).await;
    }
    supervisor.release().await;
    outcome.result.map(drop)
}

fn listen(listeners: Listeners, vm: &Handle) {
    let next = move |task: &mut Context| listeners.control.poll_accept(task);
    let clients = accept(next, server::MOST_CLIENTS, server::converse, vm.clone());
    tokio::spawn(clients);
    if let Some(socket) = listeners.http {
        if let Ok(address) = socket.local_addr() {
            tracing::info!("serving /healthz, /readyz and /metrics on http://{address}");
        }
        let next = move |task: &mut Context| socket.poll_accept(task);
        tokio::spawn(accept(next, http::MOST_CLIENTS, http::converse, vm.clone()));
    }
}

/// Each connection has a task of its own, so a stalled client holds up nothing but itself.
async fn accept<Client: Send + 'static, Address, Talk: Future + Send + 'static>(
    mut next: impl FnMut(&mut Context) -> Poll<io::Result<(Client, Address)>>,
    most_clients: usize,
    converse: fn(Client, Handle) -> Talk,
    vm: Handle,
) {
    let places = Arc::new(Semaphore::new(most_clients));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((client, _)) = poll_fn(&mut next).await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let vm = vm.clone();
        tokio::spawn(async move {
            converse(client, vm).await;
            drop(place);
        });
    }
}

#[cfg(not(feature = "kubernetes"))]
struct Reporter;

#[cfg(not(feature = "kubernetes"))]
impl Reporter {
    fn start(_namespace: &str, _: &Handle) -> Self {
        tracing::warn!("this vmrunner was built without Kubernetes, so it reports no status there");
        Self
    }

    async fn finish(self, _: &crate::lifecycle::Outcome) {}
}
