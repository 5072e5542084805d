//! The only loop. It feeds events to the lifecycle and carries out its actions, and decides
//! nothing. It waits for no reply and no file, so neither QEMU nor storage can delay a signal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGTERM, Signal as UnixSignal};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use super::console::Console;
use super::desk::{Desk, Report};
use super::errand::Runner;
use super::launch::Link;
use super::preview::preview;
use super::run::{Listener, Run};
use super::site::Site;
use super::vigil;
use crate::api::board::Board;
use crate::api::status::{Pids, State, Status};
use crate::api::{Failure, Handle, Message, Question, Refusal, Responder};
use crate::host::bell::Ring;
use crate::host::bridge;
use crate::lifecycle::{Action, Child, Done, Event, Lifecycle, Outcome, QemuEvent, Setup, Work};
use crate::qemu::snapshot::outline::outline;
use crate::qemu::transit::stream::explain;
use crate::qemu::{self, serial::Serial};
use crate::store::extra_drives;
use crate::sys::signals::{Signal, Signals};
use crate::sys::{log, runtime};

/// For the directories to be cleaned up. On storage that hangs, the process exits without that.
const RELEASE_PATIENCE: Duration = Duration::from_secs(5);
/// The same for the jobs of devices that were being added.
const JOB_PATIENCE: Duration = Duration::from_secs(2);

pub struct Supervisor {
    run: Arc<Run>,
    lifecycle: Lifecycle,
    /// The zero of the lifecycle's clock.
    started: Instant,
    signals: Signals,
    board: Board,
    inbox: mpsc::Receiver<(Message, Responder)>,
    /// Of the change that the lifecycle is deciding on.
    responder: Option<Responder>,
    snapshot_client: Option<Responder>,
    work: std::sync::mpsc::Sender<Work>,
    reports: mpsc::Receiver<Report>,
    cancelled: Arc<AtomicBool>,
    released: oneshot::Receiver<()>,
    link: Option<Link>,
    calls: FuturesUnordered<BoxFuture<'static, Event>>,
    serial: Serial,
    console: Option<Console>,
}

impl Supervisor {
    pub fn new(run: Run, signals: Signals) -> Result<(Self, Handle), Failure> {
        let setup = Setup {
            loaded: run.loaded.clone(),
            paused: run.paused,
            is_ephemeral: run.settings.scratch.is_some(),
            writes_past_overlays: extra_drives::writes_past_overlays(
                &run.loaded.spec,
                &run.settings.extras.arguments,
            ),
            stands_by: run.takes_over,
            on_termination: run.settings.on_termination,
        };
        let lifecycle = Lifecycle::new(setup, about_this_process(&run));
        let board = Board::new(lifecycle.status());
        let (handle, inbox) = Handle::new(board.clone());
        let (run, cancelled) = (Arc::new(run), Arc::default());
        let (work, queue) = std::sync::mpsc::channel();
        let (reporter, reports) = mpsc::channel(4);
        let desk = Desk {
            run: Arc::clone(&run),
            reports: reporter,
            cancelled: Arc::clone(&cancelled),
        };
        let supervisor = Self {
            run,
            lifecycle,
            started: Instant::now(),
            signals,
            board,
            inbox,
            responder: None,
            snapshot_client: None,
            work,
            reports,
            cancelled,
            released: runtime::beside(move || Site::serve(desk, &queue))?,
            link: None,
            calls: FuturesUnordered::new(),
            serial: Serial::default(),
            console: None,
        };
        Ok((supervisor, handle))
    }

    /// `listen` gets each socket as it is opened. `speak` is called once it is sure that no other
    /// runner has this VM.
    pub async fn run(&mut self, listen: impl Fn(Listener), mut speak: impl FnMut()) -> Outcome {
        let mut event = Event::Tick;
        let outcome = loop {
            let actions = self.lifecycle.step(event, self.started.elapsed());
            let outcome = actions.into_iter().find_map(|it| self.act(it, &mut speak));
            self.board.post(self.lifecycle.status());
            if let Some(outcome) = outcome {
                break outcome;
            }
            event = self.next_event(&listen).await;
        };
        // For those who watch to be sent the last status.
        tokio::task::yield_now().await;
        self.inbox.close();
        while self.inbox.try_recv().is_ok() {}
        self.serial.close();
        OptionFuture::from(self.console.take().map(Console::detach)).await;
        outcome
    }

    /// Lets go of the data directory, and of all else that the run has taken.
    pub async fn release(self) {
        if let Some(link) = self.link {
            let _ = timeout(JOB_PATIENCE, link.errands.finish()).await;
        }
        drop((self.work, self.reports));
        let _ = timeout(RELEASE_PATIENCE, self.released).await;
    }

    async fn next_event(&mut self, listen: &impl Fn(Listener)) -> Event {
        loop {
            let tick = self
                .lifecycle
                .next_tick()
                .map(|time| sleep_until(self.started + time));
            let link = self.link.as_mut();
            let (from_children, errand) =
                link.map(|it| (it.events.recv(), it.errands.next())).unzip();
            tokio::select! {
                biased;
                signal = self.signals.next() => match signal {
                    Signal::Terminate => return Event::Terminate,
                    Signal::Interrupt => return Event::Interrupt,
                    Signal::Hangup => {
                        self.link.iter().for_each(|link| _ = link.spec_bell.ring(Ring::TakeNow));
                        return Event::Hangup;
                    }
                },
                Some((message, responder)) = self.inbox.recv() => match message {
                    Message::Change(change) => {
                        self.responder = Some(responder);
                        return Event::Change(change);
                    }
                    Message::Snapshot(order) => {
                        self.responder = Some(responder);
                        return Event::Snapshot(order);
                    }
                    Message::Question(question) => self.answer(question, responder),
                    Message::Console(socket) => {
                        let attached = self.serial.clone().attach(socket);
                        tokio::spawn(async { (attached.await, responder.send(Ok(Value::Null))) });
                    }
                },
                Some(report) = self.reports.recv() => match report {
                    Report::Listener(listener) => listen(listener),
                    Report::Leases(leases) => {
                        if let Some(link) = &mut self.link {
                            link.errands.add_leases(leases);
                        }
                    }
                    Report::Launched(link, launch) => {
                        self.take_link(*link);
                        return Event::Done(Ok(Done::Launched(launch)));
                    }
                    Report::Event(event) => return event,
                },
                // Before replies, so that they are seen in the order in which QEMU sent them.
                Some(Some(event)) = OptionFuture::from(from_children) => {
                    if let (Event::Qemu(QemuEvent::ShuttingDown { .. }), Some(link)) = (&event, &self.link) {
                        // Removing watches takes the kernel some milliseconds, which can pass
                        // while QEMU exits.
                        link.spec_bell.close();
                    }
                    return event;
                }
                Some(reply) = self.calls.next() => return reply,
                Some(Some(result)) = OptionFuture::from(errand) => return result,
                Some(()) = OptionFuture::from(tick) => return Event::Tick,
            }
        }
    }

    fn take_link(&mut self, mut link: Link) {
        if self.run.console && self.console.is_none() {
            self.console = Console::attach(&self.serial);
        }
        if let Some((port, events)) = link.serial.take() {
            let panics = self.run.settings.scratch.as_ref().map(|_| events.clone());
            let served = self.serial.clone().serve(port, self.run.log_serial, panics);
            tokio::spawn(async move { (served.await, events.send(Event::Drained).await.ok()) });
        }
        self.calls.clear();
        self.link = Some(link);
    }

    fn act(&mut self, action: Action, speak: &mut impl FnMut()) -> Option<Outcome> {
        match action {
            Action::Begin(work) => drop(self.work.send(work)),
            Action::LookAtFiles(paths) => {
                vigil::look_at_files(paths, self.link.as_ref()?.sender.clone());
            }
            Action::WatchFiles(paths) => _ = self.link.as_ref()?.spec_bell.ring(Ring::Keep(paths)),
            Action::Reread if self.link.as_ref()?.spec_bell.ring(Ring::Reread) => {}
            // The thread hangs, so there is nothing new to be read.
            Action::Reread => self.calls.push(Box::pin(async { Event::Reread })),
            Action::Errand(assignment) => {
                let (link, (device, errand)) = (self.link.as_mut()?, *assignment);
                let runner = Runner {
                    run: Arc::clone(&self.run),
                    qemu: Arc::clone(&link.connection),
                    events: link.sender.clone(),
                    is_called_off: Arc::default(),
                    device: Arc::new(device),
                };
                link.errands.begin(runner, errand);
            }
            Action::Chore(chore) if chore.is_for_qemu() => {
                let qemu = Arc::clone(&self.link.as_ref()?.connection);
                self.calls.push(Box::pin(async move {
                    let result = match chore.is_for_copies() {
                        true => qemu::snapshot::perform(&chore, &qemu).await,
                        false => qemu::transit::perform(&chore, &qemu).await,
                    };
                    Event::Chore(chore, result)
                }));
            }
            Action::Chore(chore) => drop(self.work.send(Work::Chore(chore))),
            Action::CutStream => self.link.as_ref()?.connection.cut_stream(),
            Action::CallOff(id) => self.link.as_ref()?.errands.call_off(&id),
            Action::LetGo(id) => self.link.as_mut()?.errands.let_go(&id),
            Action::CancelJob => self.cancelled.store(true, Ordering::Relaxed),
            Action::SpeakForVm => speak(),
            Action::Call(call) => {
                let qemu = Arc::clone(&self.link.as_ref()?.connection);
                self.calls.push(Box::pin(async move {
                    let result = qemu::perform(&call, &qemu).await;
                    Event::Reply(call, result)
                }));
            }
            Action::TellVmopAgent(line) => self.link.as_ref()?.vmop_agent.tell(line),
            Action::Terminate(child) => self.signal(child, &[SIGTERM, SIGCONT]),
            Action::Kill(child) => self.signal(child, &[SIGKILL]),
            Action::Respond(result) => {
                drop(self.responder.take()?.send(result.map(|()| Value::Null)))
            }
            Action::AcceptSnapshot => self.snapshot_client = self.responder.take(),
            Action::DeliverSnapshot(result) => {
                let result = result.map(|it| json!(it)).map_err(Refusal::Failed);
                drop(self.snapshot_client.take()?.send(result));
            }
            Action::Log(level, message) => log::write(level, &message),
            Action::Finish(outcome) => return Some(outcome),
        }
        None
    }

    fn signal(&self, child: Child, signals: &[UnixSignal]) {
        let process = self.link.as_ref().and_then(|link| match child {
            Child::Qemu => Some(link.qemu),
            Child::Swtpm => link.swtpm,
        });
        if let Some(process) = process {
            signals.iter().for_each(|signal| process.signal(*signal));
        }
    }

    /// In a task of its own.
    fn answer(&self, question: Question, mut responder: Responder) {
        let Some(link) = &self.link else {
            return drop(responder.send(Err(Refusal::NotLaunched)));
        };
        let (qemu, taps, status) = (
            Arc::clone(&link.connection),
            link.errands.taps(),
            self.lifecycle.status(),
        );
        let is_of_machine = matches!(question, Question::Preview(_) | Question::Outline);
        let baseline = is_of_machine.then(|| self.lifecycle.baseline()).flatten();
        let run = Arc::clone(&self.run);
        let answer = async move {
            match (question, baseline) {
                (Question::Preview(content), Some(baseline)) => {
                    let agent = status.guest.booted.then_some(&*qemu);
                    let preview = preview(content, baseline, run, agent).await;
                    (preview.map(|it| json!(it))).map_err(|it| Refusal::Failed(it.message))
                }
                (Question::Outline, Some(_)) if status.state == State::Starting => {
                    Err(Refusal::Starting)
                }
                (Question::Outline, Some(baseline)) => {
                    let outline = outline(&qemu.qmp, &baseline.running).await;
                    (outline.map(|it| json!(it))).map_err(|it| Refusal::Failed(explain(it)))
                }
                (question, _) => {
                    qemu::answer(question, &qemu, &status, bridge::traffic(&taps)).await
                }
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                answer = answer => drop(responder.send(answer)),
                () = responder.closed() => {}
            }
        });
    }
}

fn about_this_process(run: &Run) -> Status {
    let config = std::path::absolute(&run.config).unwrap_or_default();
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    Status {
        runner_version: env!("CARGO_PKG_VERSION").into(),
        config: config.display().to_string(),
        data_dir: (run.settings.scratch.is_none())
            .then(|| run.settings.data_dir.display().to_string()),
        start_time: since_epoch.unwrap_or_default().as_secs(),
        pids: Pids {
            runner: std::process::id(),
            ..Pids::default()
        },
        ..Status::default()
    }
}
