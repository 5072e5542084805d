//! The socket of VM-Operator's login agent.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::protocol::vmop_reply;
use crate::framing::Lines;
use crate::lifecycle::Event;

const LONGEST_LINE: usize = 1024;
/// Keeps a guest that floods the port from flooding the log, the cluster or a host CPU.
const REST_PER_REPLY: Duration = Duration::from_millis(10);

pub struct VmopAgent(mpsc::Sender<String>);

impl VmopAgent {
    pub fn start(socket: UnixStream, events: mpsc::Sender<Event>) -> Self {
        let (handle, mut commands) = mpsc::channel::<String>(16);
        let (mut reader, mut writer) = socket.into_split();
        tokio::spawn(async move {
            while let Some(command) = commands.recv().await {
                let _ = writer.write_all(format!("{command}\n").as_bytes()).await;
            }
        });
        tokio::spawn(async move {
            let mut lines = Lines::new(LONGEST_LINE);
            let mut buffer = [0; LONGEST_LINE];
            while let Ok(length @ 1..) = reader.read(&mut buffer).await {
                for line in lines.push(&buffer[..length]) {
                    let Some((code, text)) = vmop_reply(line.bytes()) else {
                        tracing::debug!("vmop agent: {}", crate::text::printable(line.bytes()));
                        continue;
                    };
                    let _ = events.send(Event::VmopAgent(code, text)).await;
                    tokio::time::sleep(REST_PER_REPLY).await;
                }
            }
        });
        Self(handle)
    }

    /// A guest that reads nothing loses the command.
    pub fn tell(&self, command: String) {
        let _ = self.0.try_send(command);
    }
}
