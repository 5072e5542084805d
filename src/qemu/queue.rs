//! The way to the one task that owns a socket of QEMU or of the guest agent.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::lifecycle::CallError;

pub type Responder = oneshot::Sender<Result<Value, CallError>>;
/// The task's end. Each command is a whole message, but for its id.
pub type Commands = mpsc::Receiver<(Value, Responder)>;

#[derive(Clone)]
pub struct Queue(mpsc::Sender<(Value, Responder)>);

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
        let exchange = async {
            let (responder, reply) = oneshot::channel();
            let command = json!({"execute": name, "arguments": arguments});
            let _ = self.0.send((command, responder)).await;
            reply.await.unwrap_or(Err(CallError::Closed))
        };
        let reply = tokio::time::timeout(timeout, exchange).await;
        reply.unwrap_or(Err(CallError::Timeout))
    }
}
