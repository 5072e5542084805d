//! The way to the one task that owns a socket of QEMU or of the guest agent.

use std::os::fd::OwnedFd;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::lifecycle::CallError;

pub type Responder = oneshot::Sender<Result<Value, CallError>>;
/// The task's end. Each command is a whole message, but for its id, and may bring a file along.
pub type Commands = mpsc::Receiver<(Value, Option<OwnedFd>, Responder)>;

#[derive(Clone)]
pub struct Queue(mpsc::Sender<(Value, Option<OwnedFd>, Responder)>);

impl Queue {
    pub fn new() -> (Self, Commands) {
        let (sender, commands) = mpsc::channel(32);
        (Self(sender), commands)
    }

    pub async fn execute(
        &self,
        name: &str,
        arguments: Value,
        timeout: Duration,
    ) -> Result<Value, CallError> {
        self.execute_with(name, arguments, None, timeout).await
    }

    pub async fn execute_with(
        &self,
        name: &str,
        arguments: Value,
        file: Option<OwnedFd>,
        timeout: Duration,
    ) -> Result<Value, CallError> {
        let exchange = async {
            let (responder, reply) = oneshot::channel();
            let command = json!({"execute": name, "arguments": arguments});
            let _ = self.0.send((command, file, responder)).await;
            reply.await.unwrap_or(Err(CallError::Closed))
        };
        let reply = tokio::time::timeout(timeout, exchange).await;
        reply.unwrap_or(Err(CallError::Timeout))
    }
}
