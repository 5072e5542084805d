//! The only way to a running VM. Its queue is bounded, so a client holds up nothing but itself.

use std::time::Duration;

use serde_json::Value;
use tokio::net::UnixStream;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::board::{Board, Transition};
use super::request::{Change, Question, Refusal, Way};
use super::snapshot::Order;
use super::status::{State, Status};

/// Enough to tell storage that hangs from storage that is busy.
const EXAMINATION: Duration = Duration::from_secs(3);

pub type Responder = oneshot::Sender<Result<Value, Refusal>>;

pub enum Message {
    Change(Change),
    Question(Question),
    /// Joins the socket to the guest's serial port, and is answered when either closes.
    Console(UnixStream),
    /// Answered with a `snapshot::Taken` once QEMU has let go of the targets.
    Snapshot(Order),
}

#[derive(Clone)]
pub struct Handle {
    board: Board,
    messages: mpsc::Sender<(Message, Responder)>,
}

impl Handle {
    /// Also returns the supervisor's end.
    pub fn new(board: Board) -> (Self, mpsc::Receiver<(Message, Responder)>) {
        let (messages, inbox) = mpsc::channel(16);
        (Self { board, messages }, inbox)
    }

    pub fn status(&self) -> Status {
        self.watch().borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Status> {
        self.board.watch()
    }

    /// From now on. A reader that is too slow loses the oldest.
    pub fn transitions(&self) -> broadcast::Receiver<Transition> {
        self.board.transitions()
    }

    async fn send(&self, message: Message) -> Result<Value, Refusal> {
        let (responder, response) = oneshot::channel();
        let _ = self.messages.send((message, responder)).await;
        response.await.unwrap_or(Err(Refusal::Stopped))
    }

    pub async fn change(&self, change: Change) -> Result<(), Refusal> {
        match (self.send(Message::Change(change)).await, change) {
            (Err(Refusal::Stopped), Change::Stop { .. }) => Ok(()),
            (result, _) => result.map(drop),
        }
    }

    /// Brings up to date what no event tells of.
    pub async fn examine(&self) {
        let examined = async {
            let _ = self.change(Change::Examine).await;
            let _ = self.watch().wait_for(|it| !it.is_examining).await;
        };
        let _ = tokio::time::timeout(EXAMINATION, examined).await;
    }

    /// It waits for as long as the spec's storage does.
    pub async fn reread(&self) -> Result<(), Refusal> {
        self.change(Change::Reread).await?;
        let _ = self.watch().wait_for(|it| !it.is_rereading).await;
        Ok(())
    }

    /// Returns once the guest has left, or goes on here.
    pub async fn leave(&self, way: Way) -> Result<(), Refusal> {
        let failed_before = self.status().failed_moves;
        self.change(Change::Leave(way)).await?;
        let mut changes = self.watch();
        let last = changes.wait_for(|it| it.ended.is_some() || !it.is_in_transit);
        let last = last.await.map_err(|_| Refusal::Stopped)?;
        match &last.move_error {
            Some(why) if last.failed_moves > failed_before => Err(Refusal::Failed(why.clone())),
            _ => Ok(()),
        }
    }

    pub async fn snapshot(&self, order: Order) -> Result<Value, Refusal> {
        self.send(Message::Snapshot(order)).await
    }

    pub async fn ask(&self, question: Question) -> Result<Value, Refusal> {
        self.send(Message::Question(question)).await
    }

    pub async fn attach_console(&self, console: UnixStream) {
        let _ = self.send(Message::Console(console)).await;
    }

    /// A start has timeouts of its own, and a restart would not help one that is slow.
    pub async fn live(&self) -> Result<(), Refusal> {
        let status = self.status();
        let has_started = matches!(status.state, State::Running | State::Paused);
        // QEMU answers nothing while it sends the last of a guest.
        let hangs = !status.responsive
            || has_started
                && !status.is_in_transit
                && self.ask(Question::Health).await == Err(Refusal::Hung);
        if hangs { Err(Refusal::Hung) } else { Ok(()) }
    }

    pub async fn ready(&self) -> Result<(), Refusal> {
        let status = self.status();
        // A Service falls back on a pod that is ending, for as long as that is ready.
        let awaits_standby =
            (status.job).is_some_and(|it| it.progress.kind == Way::Handover.name());
        match status.state {
            State::Running => self.live().await,
            State::Stopping if awaits_standby => self.live().await,
            state => Err(Refusal::InState(state.name())),
        }
    }
}
