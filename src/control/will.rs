//! Tidies up in the guest after an `exec` or a `cp` that was killed.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::protocol::AgentCall;
use crate::api::{Handle, Question};

const LONGEST: u64 = 64 << 10;
/// The guest may be paused or busy.
const PATIENCE: Duration = Duration::from_secs(300);

/// Returns once the client has gone.
pub async fn read(client: impl AsyncRead + Unpin) -> Vec<AgentCall> {
    let mut lines = BufReader::new(client.take(LONGEST)).lines();
    let mut calls = Vec::new();
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line) {
            Ok(call) => calls.push(call),
            Err(_) => return Vec::new(),
        }
    }
    // A client that says too much is still there.
    if lines.get_ref().get_ref().limit() == 0 {
        calls.clear();
    }
    calls
}

pub async fn carry_out(calls: Vec<AgentCall>, vm: &Handle) {
    for AgentCall { name, arguments } in calls.into_iter().rev() {
        let question = Question::Agent {
            name,
            arguments,
            timeout: PATIENCE,
        };
        let _ = vm.ask(question).await;
    }
}
