//! Answers what clients ask of QEMU and the guest.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::connection::Connection;
use super::port::guest_listens;
use super::screen;
use super::usage::usage;
use crate::api::status::{State, Status};
use crate::api::{Question, Refusal, Usage};
use crate::lifecycle::CallError;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);
const RAW_TIMEOUT: Duration = Duration::from_secs(25);
const AGENT_IS_AWAY: &str = "the guest agent is not connected at the moment, as the guest was reset \
    or the agent has ended; wait for it with `vmrunner wait booted`";

/// `traffic` is that of the taps, for which QEMU counts nothing.
pub async fn answer(
    question: Question,
    qemu: &Connection,
    status: &Status,
    traffic: impl Future<Output = Vec<(String, u64, u64)>>,
) -> Result<Value, Refusal> {
    let Connection { qmp, agent, .. } = qemu;
    match question {
        Question::Health => {
            match qmp
                .queue
                .execute(qmp::query_status::NAME, json!({}), HEALTH_TIMEOUT)
                .await
            {
                Err(CallError::Timeout) => Err(Refusal::Hung),
                _ => Ok(Value::Null),
            }
        }
        Question::Screenshot => Ok(BASE64_STANDARD.encode(screenshot(qemu).await?).into()),
        Question::Screen(socket) => screen::attach(qmp, &socket).await.map(|()| Value::Null),
        Question::Port(port) => guest_listens(qmp, &status.forwards, port)
            .await
            .map(Value::from),
        Question::Usage => Ok(json!(Usage {
            taps: traffic.await,
            ..usage(qemu, status).await
        })),
        Question::Preview(_) | Question::Outline => {
            Err(Refusal::Failed("that is no question for QEMU".into()))
        }
        // One `cont` could make two copies run.
        Question::Qmp { name, .. } if status.is_in_transit && !name.starts_with("query-") => {
            Err(Refusal::InTransit)
        }
        Question::Qmp { name, arguments } => {
            let reply = qmp.queue.execute(&name, arguments, RAW_TIMEOUT).await;
            reply.map_err(|error| Refusal::Failed(format!("QEMU: {error}")))
        }
        Question::Addresses | Question::Agent { .. } if !status.guest.booted => {
            Err(match status.guest.agent_connections {
                0 => Refusal::NoAgent,
                _ => Refusal::Failed(AGENT_IS_AWAY.into()),
            })
        }
        Question::Addresses if status.state == State::Paused => Err(Refusal::InState("paused")),
        Question::Addresses => Ok(agent.addresses().await.into()),
        Question::Agent {
            name,
            arguments,
            timeout,
        } => {
            let reply = agent.queue.execute(&name, arguments, timeout).await;
            reply.map_err(|error| Refusal::Failed(format!("the guest agent: {error}")))
        }
    }
}

async fn screenshot(qemu: &Connection) -> Result<Vec<u8>, Refusal> {
    let (file, filename) = &*qemu.screenshot.lock().await;
    let command = qmp::screendump {
        filename: filename.clone(),
        format: Some(qmp::ImageFormat::png),
        device: None,
        head: None,
    };
    let taken = qemu.qmp.execute(&command).await;
    taken.map_err(|error| Refusal::Failed(format!("QEMU took no screenshot: {error}")))?;
    let read = || {
        let mut image = vec![0; file.metadata()?.len().try_into().unwrap_or(0)];
        file.read_exact_at(&mut image, 0)?;
        file.set_len(0).map(|()| image)
    };
    read().map_err(|error| Refusal::Failed(format!("cannot read the screenshot: {error}")))
}
