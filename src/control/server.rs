//! Answers on the control socket.

use std::io;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::protocol::{LONGEST_REQUEST, Request, Response, to_line};
use crate::api::{Change, Handle, Question, Refusal};

/// Keeps clients from using up the runner's descriptors.
pub const MOST_CLIENTS: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers only root and the runner's own user.
pub async fn converse(mut client: UnixStream, vm: Handle) -> io::Result<()> {
    if ![nix::unistd::geteuid().as_raw(), 0].contains(&client.peer_cred()?.uid()) {
        return Ok(());
    }
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut client).take(LONGEST_REQUEST as u64));
    tokio::time::timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await??;
    let response = match Request::parse(&line) {
        Ok(Request::Watch) => return watch(client, vm).await,
        Ok(Request::Console) => {
            send(&mut client, Response::Return(Value::Null)).await?;
            vm.attach_console(client).await;
            return Ok(());
        }
        Ok(request) => match answer(request, &vm).await {
            Ok(value) => Response::Return(value),
            Err(refusal) => Response::Error(refusal.to_string()),
        },
        Err(error) => Response::Error(error),
    };
    send(&mut client, response).await
}

async fn send(client: &mut UnixStream, response: Response) -> io::Result<()> {
    client.write_all(&to_line(&response)).await
}

/// The connection stays open to the very end, so that a client may start the VM anew once it closes.
async fn watch(mut client: UnixStream, vm: Handle) -> io::Result<()> {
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

async fn answer(request: Request, vm: &Handle) -> Result<Value, Refusal> {
    let done = |()| Value::Null;
    let change = async |change| vm.change(change).await.map(done);
    match request {
        Request::Status => {
            let addresses = vm.ask(Question::Addresses).await.unwrap_or_default();
            let mut status = vm.status();
            status.guest.addresses = serde_json::from_value(addresses).unwrap_or_default();
            Ok(json!(status))
        }
        Request::Live => vm.live().await.map(done),
        Request::Ready => vm.ready().await.map(done),
        Request::Resize { cpus, ram } => change(Change::Resize { cpus, ram }).await,
        Request::Stop { force } => change(Change::Stop { force }).await,
        Request::Reset => change(Change::Reset).await,
        Request::Pause => change(Change::Pause).await,
        Request::Resume => change(Change::Resume).await,
        Request::Screenshot => vm.ask(Question::Screenshot).await,
        Request::Qmp { name, arguments } => vm.ask(Question::Qmp { name, arguments }).await,
        Request::Agent {
            name,
            arguments,
            timeout_seconds,
        } => {
            let timeout = Duration::from_secs(timeout_seconds.into());
            vm.ask(Question::Agent {
                name,
                arguments,
                timeout,
            })
            .await
        }
        Request::Port { guest_port } => match vm.ask(Question::Port(guest_port)).await {
            Err(Refusal::NotLaunched) => Ok(false.into()),
            answer => answer,
        },
        Request::Watch | Request::Console | Request::Unknown => {
            Err(Refusal::Failed("that request has no single answer".into()))
        }
    }
}
