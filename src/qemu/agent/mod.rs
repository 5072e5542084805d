//! The QEMU guest agent: one task owns its socket and runs one command at a time.
//!
//! Every command follows a fresh `guest-sync-delimited`. That clears whatever a reboot left in
//! the port, and no command is written unless an agent is there to read it now: a shutdown that
//! waited in the socket would hit the guest's next boot. Only a command on an open file or a
//! process does without, right after a reply: `exec` sends many, and they mean nothing to another agent.

mod protocol;
#[cfg(test)]
mod tests;
mod vmop;

use std::collections::VecDeque;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use qapi::{Command, qga};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::Instant;

use self::protocol::{DELIMITER, Replies};
pub use self::vmop::VmopAgent;
use super::queue::{Commands, Queue};
use crate::framing::Lines;
use crate::lifecycle::{Answer, CallError};

const TIMEOUT: Duration = Duration::from_secs(3);
/// The guest first writes out all that it has cached.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(60);
const THAW_TIMEOUT: Duration = Duration::from_secs(10);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
const LONGEST_REPLY: usize = 256 << 10;
/// The agent keeps 16 MiB of each of a command's two outputs, and sends them in base64.
const LONGEST_EXEC_REPLY: usize = 44 << 20;
/// `exec` and `cp` read 512 KiB at a time.
const LONGEST_READ_REPLY: usize = 768 << 10;
const FOLLOW_UPS: [&str; 5] = [
    qga::guest_exec_status::NAME,
    qga::guest_file_read::NAME,
    qga::guest_file_write::NAME,
    qga::guest_file_flush::NAME,
    qga::guest_file_seek::NAME,
];
const IN_STEP_FOR: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct GuestAgent {
    pub queue: Queue,
}

impl GuestAgent {
    pub fn start(socket: UnixStream) -> Self {
        let (queue, jobs) = Queue::new();
        let replies = Replies(Lines::new(LONGEST_REPLY));
        tokio::spawn(
            Connection {
                socket,
                replies,
                unread: VecDeque::new(),
                answered: None,
            }
            .serve(jobs),
        );
        Self { queue }
    }

    pub async fn os_info(&self) -> Result<Answer, CallError> {
        let reply = self
            .queue
            .execute(qga::guest_get_osinfo::NAME, json!({}), TIMEOUT)
            .await?;
        Ok(Answer::OsInfo(protocol::os_info(&reply)))
    }

    /// The agent replies only if this fails, so success ends in a timeout.
    pub async fn shutdown(&self) -> Result<Answer, CallError> {
        self.queue
            .execute(qga::guest_shutdown::NAME, json!({}), TIMEOUT)
            .await
            .map(|_| Answer::Done)
    }

    pub async fn freeze(&self) -> Result<Answer, CallError> {
        let name = qga::guest_fsfreeze_freeze::NAME;
        let reply = self.queue.execute(name, json!({}), FREEZE_TIMEOUT).await;
        reply.map(|_| Answer::Done)
    }

    pub async fn thaw(&self) -> Result<Answer, CallError> {
        let name = qga::guest_fsfreeze_thaw::NAME;
        let reply = self.queue.execute(name, json!({}), THAW_TIMEOUT).await;
        reply.map(|_| Answer::Done)
    }

    pub async fn set_time(&self) -> Result<Answer, CallError> {
        let name = qga::guest_set_time::NAME;
        let reply = self.queue.execute(name, json!({}), TIMEOUT).await;
        match reply {
            // Many guests lack this program. A new agent has set the guest's own clock by then,
            // and an old one does not try.
            Err(CallError::Refused(why)) if why.contains("hwclock") => Ok(Answer::Done),
            Err(CallError::Refused(why)) if why.contains("not currently supported") => {
                self.run_date().await
            }
            reply => reply.map(|_| Answer::Done),
        }
    }

    async fn run_date(&self) -> Result<Answer, CallError> {
        // To the nearest second, as not every `date` takes a fraction.
        let seconds = (since_epoch() + Duration::from_millis(500)).as_secs();
        let date = json!({"path": "date", "arg": ["-u", "-s", format!("@{seconds}")]});
        let process = (self.queue).execute(qga::guest_exec::NAME, date, TIMEOUT);
        let process = json!({"pid": process.await?["pid"]});
        let ended = async {
            loop {
                let name = qga::guest_exec_status::NAME;
                let status = self.queue.execute(name, process.clone(), TIMEOUT).await?;
                match (&status["exited"], &status["exitcode"]) {
                    (Value::Bool(false), _) => tokio::time::sleep(BETWEEN_LOOKS).await,
                    (_, code) if *code == 0 => return Ok(Answer::Done),
                    _ => return Err(CallError::Refused("it has no `hwclock`".into())),
                }
            }
        };
        let ended = tokio::time::timeout(TIMEOUT, ended).await;
        ended.unwrap_or(Err(CallError::Timeout))
    }

    pub async fn file_systems(&self) -> Result<Value, CallError> {
        let name = qga::guest_get_fsinfo::NAME;
        self.queue.execute(name, json!({}), 3 * TIMEOUT).await
    }

    pub async fn addresses(&self) -> Vec<String> {
        let name = qga::guest_network_get_interfaces::NAME;
        let reply = self
            .queue
            .execute(name, json!({}), Duration::from_secs(1))
            .await;
        protocol::addresses(&reply.unwrap_or_default())
    }
}

fn since_epoch() -> Duration {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default()
}

struct Connection {
    socket: UnixStream,
    replies: Replies,
    unread: VecDeque<Result<Value, String>>,
    /// When the last command succeeded, if it did.
    answered: Option<Instant>,
}

impl Connection {
    /// Between jobs nothing is read, so a guest that floods the port blocks only itself.
    async fn serve(mut self, mut jobs: Commands) {
        while let Some((command, _, mut responder)) = jobs.recv().await {
            tokio::select! {
                biased;
                () = responder.closed() => {}
                result = self.exchange(command) => drop(responder.send(result)),
            }
            self.replies.0.take_rest();
            self.replies.0.set_limit(LONGEST_REPLY);
            self.unread.clear();
        }
    }

    async fn sync(&mut self) -> Result<(), CallError> {
        let id = uuid::Uuid::new_v4().as_fields().0;
        self.socket
            .write_all(&[DELIMITER])
            .await
            .map_err(|_| CallError::Closed)?;
        let sync = json!({"execute": qga::guest_sync_delimited::NAME, "arguments": {"id": id}});
        self.send(&sync).await?;
        while self.next_reply().await? != Ok(id.into()) {}
        Ok(())
    }

    async fn exchange(&mut self, mut command: Value) -> Result<Value, CallError> {
        let is_in_step = (self.answered.take()).is_some_and(|it| it.elapsed() < IN_STEP_FOR);
        if !is_in_step || !FOLLOW_UPS.iter().any(|name| command["execute"] == *name) {
            self.sync().await?;
        }
        if command["execute"] == qga::guest_exec_status::NAME {
            self.replies.0.set_limit(LONGEST_EXEC_REPLY);
        }
        if command["execute"] == qga::guest_file_read::NAME {
            self.replies.0.set_limit(LONGEST_READ_REPLY);
        }
        if command["execute"] == qga::guest_set_time::NAME {
            // Only now, as the command may have waited for its turn.
            let time = u64::try_from(since_epoch().as_nanos()).unwrap_or_default();
            command["arguments"] = json!({"time": time});
        }
        self.send(&command).await?;
        drop(command);
        let reply = self.next_reply().await?.map_err(CallError::Refused)?;
        self.answered = Some(Instant::now());
        Ok(reply)
    }

    async fn send(&mut self, command: &Value) -> Result<(), CallError> {
        let line = format!("{command}\n");
        self.socket
            .write_all(line.as_bytes())
            .await
            .map_err(|_| CallError::Closed)
    }

    async fn next_reply(&mut self) -> Result<Result<Value, String>, CallError> {
        let mut buffer = vec![0; 16 << 10];
        loop {
            if let Some(reply) = self.unread.pop_front() {
                return Ok(reply);
            }
            let Ok(length @ 1..) = self.socket.read(&mut buffer).await else {
                return Err(CallError::Closed);
            };
            self.unread.extend(self.replies.push(&buffer[..length]));
        }
    }
}
