//! One task owns the QMP socket, numbers the commands, and drops late replies.
//!
//! qapi's own client will not do for a supervisor: an unknown event ends its connection, and it
//! cannot tell a late reply from the next one.

mod events;
mod message;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use self::message::Message;
use super::queue::{Commands, Queue, Responder};
use crate::framing::Lines;
use crate::lifecycle::{CallError, Event, QemuEvent};

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// `query-qmp-schema` is the longest reply, at a few hundred kilobytes.
const LONGEST_LINE: usize = 8 << 20;

#[derive(Clone)]
pub struct Qmp {
    pub queue: Queue,
}

impl Qmp {
    pub fn start(socket: UnixStream, events: mpsc::Sender<Event>, trace: bool) -> Self {
        let (queue, commands) = Queue::new();
        let connection = Connection {
            events,
            trace,
            greeted: false,
            last_id: 0,
            waiting: BTreeMap::new(),
            unsent: Vec::new(),
            unsent_file: None,
        };
        tokio::spawn(connection.serve(socket, commands));
        Self { queue }
    }

    pub async fn execute<C: qapi::Command>(&self, command: &C) -> Result<Value, CallError> {
        let arguments =
            serde_json::to_value(command).map_err(|e| CallError::Refused(e.to_string()))?;
        self.queue.execute(C::NAME, arguments, TIMEOUT).await
    }

    /// For what only the human monitor can tell.
    pub async fn human(&self, line: &str) -> Result<String, CallError> {
        self.human_within(line, TIMEOUT).await
    }

    pub async fn human_within(&self, line: &str, timeout: Duration) -> Result<String, CallError> {
        let line = json!({"command-line": line});
        let reply = (self.queue.execute("human-monitor-command", line, timeout)).await?;
        Ok(reply.as_str().unwrap_or_default().to_owned())
    }
}

pub fn decode<T: DeserializeOwned>(value: Value) -> Result<T, CallError> {
    serde_json::from_value(value)
        .map_err(|error| CallError::Refused(format!("unexpected reply: {error}")))
}

struct Connection {
    events: mpsc::Sender<Event>,
    trace: bool,
    greeted: bool,
    last_id: u64,
    waiting: BTreeMap<u64, Responder>,
    unsent: Vec<u8>,
    /// Goes with the first of those bytes.
    unsent_file: Option<OwnedFd>,
}

async fn write(socket: &UnixStream, bytes: &[u8], file: Option<&OwnedFd>) -> io::Result<usize> {
    let files = Vec::from_iter(file.map(AsRawFd::as_raw_fd));
    let control = Vec::from_iter(file.map(|_| ControlMessage::ScmRights(&files)));
    let (bytes, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
    let send = || {
        Ok(sendmsg::<()>(
            socket.as_raw_fd(),
            &bytes,
            &control,
            flags,
            None,
        )?)
    };
    socket.async_io(Interest::WRITABLE, send).await
}

impl Connection {
    async fn serve(mut self, mut socket: UnixStream, mut commands: Commands) {
        let (mut reader, writer) = socket.split();
        let mut lines = Lines::new(LONGEST_LINE);
        let mut buffer = vec![0; 4096];
        loop {
            tokio::select! {
                read = reader.read(&mut buffer) => {
                    let Ok(length @ 1..) = read else { break };
                    for line in lines.push(&buffer[..length]) {
                        self.received(line.bytes()).await;
                    }
                }
                // After a failed write, QEMU's last events are still to be read.
                written = write(writer.as_ref(), &self.unsent, self.unsent_file.as_ref()), if !self.unsent.is_empty() => {
                    self.unsent_file = None;
                    self.unsent.drain(..written.unwrap_or(self.unsent.len()));
                }
                Some((command, file, responder)) = commands.recv(), if self.greeted && self.unsent.is_empty() => {
                    self.waiting.retain(|_, responder| !responder.is_closed());
                    if !responder.is_closed() {
                        self.send(command);
                        self.unsent_file = file;
                        self.waiting.insert(self.last_id, responder);
                    }
                }
            }
        }
        self.report(QemuEvent::Closed).await;
    }

    fn send(&mut self, mut command: Value) {
        self.last_id += 1;
        command["id"] = self.last_id.into();
        let line = command.to_string() + "\n";
        if self.trace {
            tracing::info!("QMP -> {}", message::without_secrets(line.as_bytes()));
        }
        self.unsent.extend(line.bytes());
    }

    async fn received(&mut self, line: &[u8]) {
        if self.trace {
            tracing::info!("QMP <- {}", message::without_secrets(line));
        }
        match Message::parse(line) {
            Some(Message::Greeting { version }) if !self.greeted => {
                // QEMU works through commands in order, so the next need not wait for this one.
                self.send(json!({"execute": "qmp_capabilities"}));
                self.greeted = true;
                self.report(QemuEvent::Greeted { version }).await;
            }
            Some(Message::Reply { id, result }) => {
                if let Some(responder) = self.waiting.remove(&id) {
                    let _ = responder.send(result.map_err(CallError::Refused));
                }
            }
            Some(Message::Event { name, data }) => {
                if let Some(event) = events::decode(&name, &data) {
                    self.report(event).await;
                }
            }
            Some(Message::Greeting { .. }) | None => tracing::debug!("skipped a line of QMP"),
        }
    }

    async fn report(&self, event: QemuEvent) {
        let _ = self.events.send(Event::Qemu(event)).await;
    }
}
