//! Answers on the control socket.
//!
//! Each kind of client that can linger has a limit of its own, so that none can lock out another
//! kind. Together with those of `http`, they stay well below the usual 1024 descriptors.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::protocol::{AGENT_HAS_GONE, LONGEST_REQUEST, Request, Response, agent_in_use, to_line};
use super::will;
use crate::api::status::Status;
use crate::api::{Change, Handle, Question, Refusal, Way};
use crate::sys::crowd::{Probes, Room};
use crate::sys::terminal::has_hung_up;

/// For a client to send its request, and again to take the answer.
const PATIENCE: Duration = Duration::from_secs(10);
const SHORT_REQUEST: u64 = 16 << 10;
const CROWDED: &str = "the runner has too many clients of this kind; end some, and try again";

pub struct Server {
    vm: Handle,
    probes: Probes,
    yet_to_ask: Room,
    watchers: Room,
    long_requests: Semaphore,
    consoles: Semaphore,
    for_agent: Semaphore,
    wills: Semaphore,
    for_addresses: Semaphore,
    for_qemu: Semaphore,
    /// QEMU works through its commands in order, and a probe or a stop must not be far behind.
    raw_commands: Semaphore,
}

impl Server {
    pub fn new(vm: Handle) -> Self {
        Self {
            vm,
            probes: Probes::default(),
            yet_to_ask: Room::new(64),
            watchers: Room::new(128),
            long_requests: Semaphore::new(8),
            consoles: Semaphore::new(64),
            for_agent: Semaphore::new(128),
            wills: Semaphore::new(64),
            for_addresses: Semaphore::new(16),
            for_qemu: Semaphore::new(64),
            raw_commands: Semaphore::new(2),
        }
    }

    /// Answers only root and the runner's own user.
    pub async fn converse(&self, mut client: UnixStream) -> io::Result<()> {
        if ![nix::unistd::geteuid().as_raw(), 0].contains(&client.peer_cred()?.uid()) {
            return Ok(());
        }
        let (mut line, mut long_request) = (Vec::new(), None);
        let read = async {
            let mut reader = BufReader::new((&mut client).take(SHORT_REQUEST));
            reader.read_until(b'\n', &mut line).await?;
            if !line.ends_with(b"\n") && reader.get_ref().limit() == 0 {
                long_request = self.long_requests.acquire().await.ok();
                (reader.get_mut()).set_limit(LONGEST_REQUEST as u64 - SHORT_REQUEST);
                reader.read_until(b'\n', &mut line).await?;
            }
            io::Result::Ok(())
        };
        let place = self.yet_to_ask.enter();
        match place.keep_for(timeout(PATIENCE, read)).await {
            Some(read) => read??,
            None => return turn_away(&client),
        }
        drop(place);
        let request = match Request::parse(&std::mem::take(&mut line)) {
            Ok(request) => request,
            Err(error) => return send(&mut client, Response::Error(error)).await,
        };
        let limit = match request {
            Request::Console | Request::Screen => Some(&self.consoles),
            Request::Agent { .. } => Some(&self.for_agent),
            Request::Will { .. } => Some(&self.wills),
            Request::Qmp { .. }
            | Request::Screenshot
            | Request::Port { .. }
            | Request::Reread
            | Request::Save
            | Request::Handover
            | Request::Outline
            | Request::Snapshot { .. }
            | Request::Preview { .. } => Some(&self.for_qemu),
            _ => None,
        };
        let Ok(_place) = limit.map(Semaphore::try_acquire).transpose() else {
            return turn_away(&client);
        };
        let response = match request {
            Request::Watch => {
                let place = self.watchers.enter();
                let end = place.keep_for(watch(&mut client, &self.vm)).await;
                return end.unwrap_or_else(|| turn_away(&client));
            }
            Request::Console => {
                send(&mut client, Response::Return(Value::Null)).await?;
                self.vm.attach_console(client).await;
                return Ok(());
            }
            Request::Screen => {
                let (mut ours, theirs) = UnixStream::pair()?;
                let question = Question::Screen(Arc::new(theirs.into_std()?.into()));
                if let Err(refusal) = self.vm.ask(question).await {
                    return send(&mut client, Response::Error(refusal.to_string())).await;
                }
                send(&mut client, Response::Return(Value::Null)).await?;
                return (tokio::io::copy_bidirectional(&mut client, &mut ours).await).map(drop);
            }
            Request::Will { connection } => {
                send(&mut client, Response::Return(Value::Null)).await?;
                let calls = will::read(client).await;
                tokio::select! {
                    biased;
                    () = agent_goes(&self.vm, Some(connection)) => {}
                    () = will::carry_out(calls, &self.vm) => {}
                }
                return Ok(());
            }
            request => match self.answer(request, &mut client).await {
                Ok(value) => Response::Return(value),
                Err(refusal) => Response::Error(refusal.to_string()),
            },
        };
        send(&mut client, response).await
    }

    async fn answer(&self, request: Request, client: &mut UnixStream) -> Result<Value, Refusal> {
        let vm = &self.vm;
        let done = |()| Value::Null;
        let change = async |change| vm.change(change).await.map(done);
        match request {
            Request::Status => {
                let addresses = match self.for_addresses.try_acquire() {
                    Ok(_turn) => tokio::join!(vm.ask(Question::Addresses), vm.examine()).0,
                    Err(_) => Ok(Value::Null),
                };
                let addresses = addresses.unwrap_or_default();
                let mut status = vm.status();
                status.guest.addresses = serde_json::from_value(addresses).unwrap_or_default();
                Ok(json!(status))
            }
            Request::Live => self.probes.live(vm).await.map(done),
            Request::Ready => self.probes.ready(vm).await.map(done),
            Request::Resize { cpus, ram } => change(Change::Resize { cpus, ram }).await,
            Request::Stop { force } => change(Change::Stop { force }).await,
            Request::Reset => change(Change::Reset).await,
            Request::Pause => change(Change::Pause).await,
            Request::Resume => change(Change::Resume).await,
            Request::Save => see_off(vm, Way::Save, client).await.map(done),
            Request::Handover => see_off(vm, Way::Handover, client).await.map(done),
            Request::Outline => vm.ask(Question::Outline).await,
            Request::Snapshot { order } => {
                let id = order.id;
                tokio::select! {
                    biased;
                    taken = vm.snapshot(order) => taken,
                    () = leaves(client) => change(Change::DropSnapshot(id)).await,
                }
            }
            Request::Reread => tokio::select! {
                result = vm.reread() => result.map(done),
                () = leaves(client) => Ok(Value::Null),
            },
            Request::Preview { spec } => match BASE64_STANDARD.decode(spec) {
                Ok(content) => vm.ask(Question::Preview(content)).await,
                Err(error) => Err(Refusal::Failed(format!(
                    "the spec is not in base64: {error}"
                ))),
            },
            Request::Screenshot => vm.ask(Question::Screenshot).await,
            Request::Qmp { name, arguments } => {
                let Ok(_turn) = timeout(PATIENCE, self.raw_commands.acquire()).await else {
                    let text = "QEMU is still busy with other clients' commands; try again";
                    return Err(Refusal::Failed(text.into()));
                };
                vm.ask(Question::Qmp { name, arguments }).await
            }
            Request::Agent {
                name,
                arguments,
                timeout_seconds,
                connection,
            } => {
                let question = Question::Agent {
                    name,
                    arguments,
                    timeout: Duration::from_secs(timeout_seconds.into()),
                };
                // The agent takes one command at a time, so none may wait for it in vain.
                tokio::select! {
                    biased;
                    () = agent_goes(vm, connection) => Err(Refusal::Failed(AGENT_HAS_GONE.into())),
                    answer = vm.ask(question) => answer,
                    () = leaves(client) => Ok(Value::Null),
                }
            }
            Request::Port { guest_port } => match vm.ask(Question::Port(guest_port)).await {
                Err(Refusal::NotLaunched) => Ok(false.into()),
                answer => answer,
            },
            Request::Watch
            | Request::Console
            | Request::Screen
            | Request::Will { .. }
            | Request::Unknown => Err(Refusal::Failed("that request has no single answer".into())),
        }
    }
}

async fn send(client: &mut UnixStream, response: Response) -> io::Result<()> {
    let line = to_line(&response);
    drop(response);
    timeout(PATIENCE, client.write_all(&line)).await?
}

/// Even if the socket is full, as a client takes a bare close for the runner's exit.
fn turn_away(client: &UnixStream) -> io::Result<()> {
    // Linux doubles what it is given.
    let size = getsockopt(client, sockopt::SndBuf)?;
    setsockopt(client, sockopt::SndBuf, &size)?;
    nix::unistd::write(client, &to_line(&Response::Error(CROWDED.into())))?;
    Ok(())
}

/// The connection stays open to the very end, so that a client may start the VM anew once it closes.
async fn watch(client: &mut UnixStream, vm: &Handle) -> io::Result<()> {
    let mut status = vm.watch();
    loop {
        let line = to_line(&Response::Return(json!(*status.borrow_and_update())));
        client.write_all(&line).await?;
        tokio::select! {
            Ok(()) = status.changed() => {}
            _ = client.read_u8() => return Ok(()),
        }
    }
}

/// A client that has only shut its own half still waits for the answer.
async fn leaves(client: &mut UnixStream) {
    let _ = tokio::io::copy(client, &mut tokio::io::sink()).await;
    if !has_hung_up(client) {
        std::future::pending().await
    }
}

async fn see_off(vm: &Handle, way: Way, client: &mut UnixStream) -> Result<(), Refusal> {
    tokio::select! {
        biased;
        result = vm.leave(way) => result,
        () = leaves(client) => vm.change(Change::Stay).await,
    }
}

async fn agent_goes(vm: &Handle, connection: Option<u64>) {
    let before = vm.status().guest;
    let connection = connection.unwrap_or(agent_in_use(&before));
    let has_gone =
        |now: &Status| agent_in_use(&now.guest) > connection || now.guest.panics > before.panics;
    let _ = vm.watch().wait_for(has_gone).await;
}
