//! Carries out one run: [`prepare`] gets the host ready, [`launch`] starts the processes, and
//! [`event_loop`] serves the lifecycle until they have ended.

mod console;
mod diagnosis;
mod event_loop;
mod launch;
mod output;
mod prepare;
mod rest;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use self::console::Console;
use self::prepare::{Held, Prepared};
use crate::control::access::{Access, Machine, Submission};
use crate::failure::Failure;
use crate::host::memory::ProgramPages;
use crate::host::signals::Signals;
use crate::host::survey::Settings;
use crate::lifecycle::Outcome;
use crate::report::board::{Board, Ending};
use crate::report::status::{Level, Pids, Status};
use crate::report::systemd;
use crate::spec::Loaded;

pub struct Run {
    pub config: PathBuf,
    pub loaded: Loaded,
    pub settings: Settings,
    pub paused: bool,
    pub console: bool,
    pub log_serial: bool,
    pub trace_qmp: bool,
    pub listen: Option<SocketAddr>,
}

struct Supervisor {
    run: Run,
    /// The zero of the lifecycle's clock.
    started: Instant,
    signals: Signals,
    board: Board,
    access: Access,
    requests: mpsc::Receiver<Submission>,
    machine: watch::Sender<Option<Arc<Machine>>>,
    held: Held,
    pages: Arc<ProgramPages>,
    /// A stop that one launch has taken in must keep another from following it.
    stop_asked: bool,
}

const STOPPED_EARLY: Outcome = Outcome {
    result: Ok("stopped before the guest's first instruction"),
    stops_vm: false,
};

pub async fn run(run: Run, signals: Signals) -> Result<(), Failure> {
    let board = Board::new(first_status(&run));
    let (submitter, requests) = mpsc::channel(16);
    let machine = watch::Sender::new(None);
    let access = Access {
        status: board.subscribe(),
        requests: submitter,
        machine: machine.subscribe(),
        serial: Default::default(),
    };
    systemd::start(board.subscribe());
    let pages = rest::start(board.subscribe());
    let held = Held::default();
    let mut supervisor = Supervisor {
        run,
        started: Instant::now(),
        signals,
        board,
        access,
        requests,
        machine,
        held,
        pages,
        stop_asked: false,
    };
    let cluster = supervisor.report_to_cluster();

    let Outcome { result, stops_vm } = match supervisor.prepare().await {
        Ok(Some(prepared)) => supervisor.run_machine(prepared).await,
        Ok(None) => STOPPED_EARLY,
        Err(failure) => Outcome {
            result: Err(failure),
            stops_vm: false,
        },
    };
    if let Ok(why) = result {
        tracing::info!("ended: {why}");
    }
    supervisor.requests.close();
    cluster(Ending {
        failure: result.clone().err().map(|failure| failure.message),
        stops_vm,
    })
    .await;
    result.map(drop)
}

impl Supervisor {
    async fn run_machine(&mut self, mut prepared: Prepared) -> Outcome {
        let console = self
            .run
            .console
            .then(|| Console::attach(&self.access.serial))
            .flatten();
        let outcome = loop {
            let (outcome, qemu_said) = match self.launch(&prepared).await {
                Ok(launched) => self.serve(launched, &prepared).await,
                Err(failure) => {
                    break Outcome {
                        result: Err(failure),
                        stops_vm: false,
                    };
                }
            };
            if outcome.result.is_ok() || !self.take_nearest_machine_type(&qemu_said, &mut prepared)
            {
                break outcome;
            }
            if self.stop_asked {
                break STOPPED_EARLY;
            }
        };
        self.access.serial.close();
        if let Some(console) = console {
            console.detach().await;
        }
        outcome
    }

    /// Returns what makes the last report.
    #[cfg(feature = "kubernetes")]
    fn report_to_cluster(&mut self) -> impl AsyncFnOnce(Ending) + use<> {
        // A second runner for a VM must not overwrite the first one's status.
        let occupied = matches!(
            crate::host::data_dir::occupant(&self.run.settings.data_dir),
            crate::host::data_dir::Occupant::Runner(_)
        );
        let cluster = self
            .run
            .loaded
            .spec
            .cluster
            .as_ref()
            .filter(|_| !occupied && self.run.settings.scratch.is_none());
        let reporter = cluster.map(|cluster| {
            crate::report::kubernetes::start(
                &cluster.namespace,
                self.board.subscribe(),
                self.board.transitions(),
                Arc::clone(&self.pages),
            )
        });
        async |ending| {
            if let Some(reporter) = reporter {
                reporter.finish(&ending).await;
            }
        }
    }

    #[cfg(not(feature = "kubernetes"))]
    fn report_to_cluster(&mut self) -> impl AsyncFnOnce(Ending) + use<> {
        if self.run.loaded.spec.cluster.is_some() {
            tracing::warn!(
                "this vmrunner was built without Kubernetes, so it reports no status there"
            );
        }
        async |_| {}
    }
}

fn first_status(run: &Run) -> Status {
    let spec = &run.loaded.spec;
    let level = |desired, maximum| Level {
        desired,
        maximum,
        reason: Some("QEMU is starting".into()),
        ..Level::default()
    };
    Status {
        name: spec.name.to_string(),
        responsive: true,
        runner_version: env!("CARGO_PKG_VERSION").into(),
        config: std::path::absolute(&run.config)
            .unwrap_or_default()
            .display()
            .to_string(),
        start_time: SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs(),
        cpus: level(spec.cpus.current.into(), spec.cpus.maximum.into()),
        ram: level(
            spec.ram.current.unwrap_or(spec.ram.maximum).0,
            spec.ram.maximum.0,
        ),
        specs_applied: 1,
        pids: Pids {
            runner: std::process::id(),
            ..Pids::default()
        },
        ..Status::default()
    }
}
