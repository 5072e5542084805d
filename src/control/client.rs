//! Talks to a runner.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{AgentCall, Request, Response, to_line};
use crate::api::Failure;
use crate::api::status::Status;
use crate::host::runtime_dir;

/// Above every timeout that the runner has for an ordinary request.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no runner is listening in {}", .0.display())]
    NoRunner(PathBuf),
    #[error("the runner has exited")]
    Gone,
    #[error("the runner did not answer in time; it may be suspended, or starved of CPU or memory")]
    Timeout,
    /// Such as the runner's refusal.
    #[error("{0}")]
    Other(String),
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Self {
        Self::failed(error)
    }
}

/// A runner, by its runtime directory.
#[derive(Clone, Debug)]
pub struct Runner(pub PathBuf);

impl Runner {
    pub fn is_there(&self) -> bool {
        !matches!(connect(&self.0), Err(ClientError::NoRunner(_)))
    }

    pub fn send(&self, request: &Request) -> Result<Conversation, ClientError> {
        let mut socket = connect(&self.0)?;
        let _ = socket.set_write_timeout(Some(PATIENCE));
        // A runner that has closed the connection may have said why.
        let sent = socket.write_all(&to_line(request));
        if sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return Err(ClientError::Timeout);
        }
        Ok(Conversation {
            reader: BufReader::new(socket),
            line: Vec::new(),
        })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, ClientError> {
        self.send(request)?.next(Some(Instant::now() + PATIENCE))
    }

    pub fn tell(&self, request: &Request) -> Result<(), ClientError> {
        self.ask::<Value>(request).map(drop)
    }

    /// The posted status, which never waits for the guest.
    pub fn glance(&self) -> Result<Status, ClientError> {
        self.send(&Request::Watch)?
            .next(Some(Instant::now() + Duration::from_secs(5)))
    }

    /// Leaves the socket at the first byte of the serial port's output.
    pub fn console(&self) -> Result<UnixStream, ClientError> {
        self.switch_to(&Request::Console)
    }

    /// Leaves the socket at the VNC server's greeting.
    pub fn screen(&self) -> Result<UnixStream, ClientError> {
        self.switch_to(&Request::Screen)
    }

    /// For the guest agent's connection of this number.
    pub fn will(&self, connection: u64) -> Result<Will, ClientError> {
        self.switch_to(&Request::Will { connection }).map(Will)
    }

    fn switch_to(&self, request: &Request) -> Result<UnixStream, ClientError> {
        let mut conversation = self.send(request)?;
        conversation.reader = BufReader::with_capacity(1, conversation.reader.into_inner());
        conversation.next::<Value>(Some(Instant::now() + PATIENCE))?;
        Ok(conversation.reader.into_inner())
    }
}

fn connect(directory: &Path) -> Result<UnixStream, ClientError> {
    let place = directory.display();
    let socket = runtime_dir::connect(directory).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                return ClientError::NoRunner(directory.to_owned());
            }
            io::ErrorKind::PermissionDenied => "; only root and the user who started it can",
            io::ErrorKind::TimedOut => "; it may be suspended, or that storage may hang",
            _ => "",
        };
        ClientError::Other(format!(
            "cannot reach the runner in {place}: {error}{advice}"
        ))
    })?;
    // Another user could have made the directory, to collect what is typed on the console.
    let user = nix::unistd::geteuid();
    match getsockopt(&socket, sockopt::PeerCredentials) {
        Ok(peer) if user.is_root() || peer.uid() == user.as_raw() => Ok(socket),
        _ => Err(ClientError::Other(format!(
            "the runner in {place} is another user's"
        ))),
    }
}

/// What the runner is to ask of the guest agent once this is dropped, or its process is killed.
pub struct Will(UnixStream);

impl Will {
    pub fn add(&mut self, call: &AgentCall) {
        let _ = self.0.write_all(&to_line(call));
    }

    pub fn revoke(mut self) {
        let _ = self.0.write_all(b"\n");
    }
}

pub struct Conversation {
    reader: BufReader<UnixStream>,
    /// Outlasts a timeout.
    line: Vec<u8>,
}

impl Conversation {
    pub fn next<T: DeserializeOwned>(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<T, ClientError> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map(|left| left.max(Duration::from_millis(1)));
        let _ = self.reader.get_ref().set_read_timeout(timeout);
        match self.reader.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(ClientError::Timeout);
            }
            Ok(_) if self.line.ends_with(b"\n") => {}
            _ => return Err(ClientError::Gone),
        }
        let garbled =
            |error| ClientError::Other(format!("the runner's answer is not understood: {error}"));
        match serde_json::from_slice(&std::mem::take(&mut self.line)).map_err(garbled)? {
            Response::Return(value) => serde_json::from_value(value).map_err(garbled),
            Response::Error(text) => Err(ClientError::Other(text)),
        }
    }
}
