//! All that comes before QEMU. Nothing is written until every check has passed.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;
use uuid::Uuid;

use super::Supervisor;
use crate::control::server;
use crate::failure::Failure;
use crate::host::backstop::FLUSH_PATIENCE;
use crate::host::data_dir::{self, DataDir, Occupant};
use crate::host::provision::{self, Job};
use crate::host::runtime_dir::RuntimeDir;
use crate::host::scratch::Scratch;
use crate::host::signals::Signal;
use crate::host::survey::{Survey, Verdict};
use crate::lifecycle::Request;
use crate::report::{http, systemd};
use crate::spec::Disk;

const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// `kill` returns before its victim has let go of its locks.
const RUNNER_PATIENCE: Duration = Duration::from_millis(250);

/// Released in this order when the run ends.
#[derive(Default)]
pub(super) struct Held {
    pub runtime_dir: Option<RuntimeDir>,
    pub scratch: Option<Scratch>,
}

pub(super) struct Prepared {
    pub survey: Survey,
    pub data_dir: DataDir,
    pub uuid: Uuid,
}

impl Supervisor {
    /// `None` if a stop came first.
    pub(super) async fn prepare(&mut self) -> Result<Option<Prepared>, Failure> {
        let path = self.run.settings.data_dir.clone();
        if self
            .unless_stopped(await_vacancy(path.clone()))
            .await
            .transpose()?
            .is_none()
        {
            return Ok(None);
        }
        let mut survey = self.survey().await?;
        let listener = match self.run.listen {
            Some(address) => Some(http::listen(address).await?),
            None => None,
        };

        self.held.scratch = self
            .run
            .settings
            .scratch
            .as_deref()
            .map(Scratch::create)
            .transpose()?;
        let data_dir = DataDir::lock(&path)?;
        self.open_control_socket()?;
        if let Some(listener) = listener {
            tokio::spawn(http::serve(listener, self.access.clone()));
        }
        survey
            .findings
            .texts(Verdict::Note)
            .for_each(|text| tracing::info!("{text}"));
        let warnings = self
            .run
            .loaded
            .warnings
            .iter()
            .chain(survey.findings.texts(Verdict::Warning));
        warnings.for_each(|text| tracing::warn!("{text}"));

        let Some(overlays) = self.provision(&survey).await? else {
            return Ok(None);
        };
        // Another runner may have come and gone before we had the lock.
        if !overlays.is_empty() || data_dir::Stored::read(&path)? != survey.stored {
            drop(survey);
            survey = self.survey().await?;
        }
        for (index, overlay) in overlays {
            survey.facts.disks[index].overlay = overlay;
        }

        let uuid = survey
            .facts
            .uuid
            .map_or_else(|| data_dir.create_uuid(), Ok)?;
        survey.facts.uuid = Some(uuid);
        if let Some(template) = &survey.variables_template {
            data_dir.create_variables(template)?;
        }
        if self.run.loaded.spec.use_tpm {
            data_dir.check_room_for_tpm()?;
        }
        if let Some(account) = &self.run.settings.account {
            data_dir.give_to(account)?;
            self.held
                .scratch
                .iter()
                .try_for_each(|scratch| scratch.give_to(account))?;
        }
        // A signal that came during all this is still waiting.
        let nothing = tokio::task::yield_now();
        Ok(self.unless_stopped(nothing).await.map(|()| Prepared {
            survey,
            data_dir,
            uuid,
        }))
    }

    async fn survey(&self) -> Result<Survey, Failure> {
        let survey = Survey::take(&self.run.loaded.spec, &self.run.settings).await?;
        survey.findings.check().map(|()| survey)
    }

    fn open_control_socket(&mut self) -> Result<(), Failure> {
        let (mut directory, listener) = RuntimeDir::open(&self.run.settings.runtime_dir)?;
        let name = self.run.loaded.spec.name.as_str();
        match directory.register(name, self.run.settings.scratch.is_some()) {
            Some(known_as) if known_as != name => {
                tracing::info!("reach this run with --name {known_as}")
            }
            Some(_) => {}
            None => tracing::debug!("`vmrunner list` will not show this VM; use --runtime-dir"),
        }
        self.held.runtime_dir = Some(directory);
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| tokio::net::UnixListener::from_std(listener));
        let listener = listener
            .map_err(|error| Failure::host(format!("cannot serve the control socket: {error}")))?;
        tokio::spawn(server::serve(listener, self.access.clone()));
        Ok(())
    }

    /// Returns the index of each disk that was worked on, with its overlay if it got one.
    async fn provision(
        &mut self,
        survey: &Survey,
    ) -> Result<Option<Vec<(usize, Option<PathBuf>)>>, Failure> {
        let mut done = Vec::new();
        for (index, disk) in self.run.loaded.spec.disks.clone().into_iter().enumerate() {
            let folder = match (&self.held.scratch, &survey.facts.disks[index].overlay) {
                (Some(scratch), Some(_)) => Some(scratch.disk_folder(index)?),
                (None, _) if provision::has_work(&disk) => None,
                _ => continue,
            };
            let Some(overlay) = self.work_on(disk, folder).await? else {
                return Ok(None);
            };
            done.push((index, overlay));
        }
        Ok(Some(done))
    }

    /// On a thread of its own, so that signals and clients are served meanwhile.
    async fn work_on(
        &mut self,
        disk: Disk,
        folder: Option<PathBuf>,
    ) -> Result<Option<Option<PathBuf>>, Failure> {
        enum Report {
            Progress(String),
            Done(Result<Option<PathBuf>, Failure>),
        }
        let cancelled = Arc::new(AtomicBool::new(false));
        let (reporter, mut reports) = mpsc::channel(4);
        let flag = Arc::clone(&cancelled);
        let owner = self.run.settings.account.clone();
        let work = move || {
            let progress = |text: &str| drop(reporter.try_send(Report::Progress(text.to_owned())));
            let job = Job {
                cancelled: &flag,
                progress: &progress,
            };
            let _ = reporter.blocking_send(Report::Done(match folder {
                Some(folder) => provision::overlay(&disk, &folder, &job).map(Some),
                None => provision::prepare(&disk, owner.as_ref(), &job).map(|()| None),
            }));
        };
        std::thread::Builder::new()
            .spawn(work)
            .map_err(|error| Failure::host(format!("cannot start a thread: {error}")))?;
        loop {
            match self.unless_stopped(reports.recv()).await {
                // The thread cleans up before it is done.
                None => cancelled.store(true, Ordering::Relaxed),
                Some(Some(Report::Progress(text))) => {
                    systemd::still_working(&text);
                    self.board.amend(|status| status.state_reason = Some(text));
                }
                Some(_) if cancelled.load(Ordering::Relaxed) => return Ok(None),
                Some(Some(Report::Done(result))) => return result.map(Some),
                Some(None) => {
                    return Err(Failure::failed("the work on a disk ended without a result"));
                }
            }
        }
    }

    /// `None` if a signal or a client asks for a stop first.
    async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    if matches!(signal, Signal::Terminate | Signal::Interrupt) {
                        return None;
                    }
                }
                Some((request, responder)) = self.requests.recv() => {
                    if matches!(request, Request::Stop { .. }) {
                        let _ = responder.send(Ok(()));
                        return None;
                    }
                    let _ = responder.send(Err(crate::lifecycle::STILL_STARTING.into()));
                }
                result = &mut work => return Some(result),
            }
        }
    }
}

/// Before any other check, as a VM that runs already would fail those too, and less clearly.
async fn await_vacancy(path: PathBuf) -> Result<(), Failure> {
    let began = tokio::time::Instant::now();
    let (mut announced, mut killed) = (false, false);
    loop {
        match data_dir::occupant(&path) {
            Occupant::Nobody => return Ok(()),
            Occupant::Runner(message) if began.elapsed() > RUNNER_PATIENCE => {
                return Err(Failure::host(message));
            }
            Occupant::Leftover if began.elapsed() > FLUSH_PATIENCE + KILL_PATIENCE => {
                return Err(data_dir::left_over(&path));
            }
            // Its runner would have done the same.
            Occupant::Leftover if began.elapsed() > FLUSH_PATIENCE && !killed => {
                killed = true;
                for pid in data_dir::kill_leftovers(&path) {
                    tracing::warn!(
                        "process {pid} of an earlier run did not end on SIGTERM; killing it"
                    );
                }
            }
            Occupant::Leftover if !std::mem::replace(&mut announced, true) => {
                tracing::info!("waiting for the QEMU of an earlier run to exit");
            }
            Occupant::Runner(_) | Occupant::Leftover => {}
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
