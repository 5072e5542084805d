//! Joins the supervisor to all that speaks for its VM: the sockets, systemd and Kubernetes.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::oneshot;

use super::detach::Caller;
use crate::api::{Failure, Handle};
#[cfg(feature = "kubernetes")]
use crate::kube::report::Reporter;
use crate::lifecycle::HANDED_OVER;
use crate::supervisor::{Listener, Run, Supervisor};
use crate::sys::runtime;
use crate::sys::signals::Signals;
use crate::{control, http, systemd};

/// For the log of a detached run that has ended at once to reach its file.
const LOG_PATIENCE: Duration = Duration::from_secs(5);

pub async fn supervise(run: Run, signals: Signals, caller: Option<Caller>) -> Result<(), Failure> {
    let runtime_dir = run.settings.runtime_dir.clone();
    let is_ephemeral = run.settings.scratch.is_some();
    let cluster = run.loaded.spec.cluster.clone().filter(|_| !is_ephemeral);
    let (mut supervisor, vm) = Supervisor::new(run, signals)?;
    systemd::start(&vm)?;
    let (going, ended) = oneshot::channel::<()>();
    let detaching = caller.map(|it| tokio::spawn(it.await_guest(&vm, runtime_dir, ended)));
    // kube reads its configuration and token, and runs credential plugins, in its caller's thread.
    let reporting = (cluster.is_some().then(runtime::second_loop)).transpose()?;
    let mut reporter = None;
    let speak = || {
        let _context = reporting.as_ref().map(|it| it.enter());
        reporter = (cluster.as_ref()).map(|cluster| Reporter::start(&cluster.namespace, &vm));
    };
    let outcome = supervisor.run(|it| listen(it, &vm), speak).await;
    drop(going);
    if let Some(detaching) = detaching {
        let _ = tokio::time::timeout(LOG_PATIENCE, detaching).await;
    }
    if let Ok(why) = outcome.result {
        tracing::info!("ended: {why}");
    }
    // Under the lock, so that the last report cannot follow the next runner's first. After a
    // hand-over, that one is speaking already.
    if let Some(reporter) = reporter.filter(|_| outcome.result != Ok(HANDED_OVER)) {
        reporter.finish(&outcome).await;
    }
    supervisor.release().await;
    outcome.result.map(drop)
}

fn listen(listener: Listener, vm: &Handle) {
    match listener {
        Listener::Control(socket) => {
            let next = move |task: &mut Context| socket.poll_accept(task);
            let server = Arc::new(control::server::Server::new(vm.clone()));
            tokio::spawn(accept(next, move |client| {
                let server = Arc::clone(&server);
                async move { drop(server.converse(client).await) }
            }));
        }
        Listener::Http(socket) => {
            if let Ok(address) = socket.local_addr() {
                tracing::info!("serving /healthz, /readyz and /metrics on http://{address}");
            }
            let next = move |task: &mut Context| socket.poll_accept(task);
            let server = Arc::new(http::Server::new(vm.clone()));
            tokio::spawn(accept(next, move |client| {
                let server = Arc::clone(&server);
                async move { server.converse(client).await }
            }));
        }
    }
}

/// Takes every connection, as a probe may be behind any number of idle ones. The servers see to it
/// that not too many stay.
async fn accept<Client, Address, Talk: Future<Output = ()> + Send + 'static>(
    mut next: impl FnMut(&mut Context) -> Poll<io::Result<(Client, Address)>>,
    converse: impl Fn(Client) -> Talk,
) {
    loop {
        let Ok((client, _)) = poll_fn(&mut next).await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        tokio::spawn(converse(client));
        // So that its request is read before those behind it can push it out.
        tokio::task::yield_now().await;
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
