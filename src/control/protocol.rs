//! The control socket's messages: one line of JSON asks, and one answers.
//!
//! Client and runner may be different releases, so messages only ever gain optional fields, and
//! an unknown command is refused by name.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::snapshot::Order;
use crate::api::status::GuestStatus;

pub const LONGEST_REQUEST: usize = 4 << 20;
pub const AGENT_HAS_GONE: &str = "the guest was reset or has crashed, or its agent has ended, so \
    the command's result is lost; `vmrunner wait booted` waits for the agent's return";

/// The number of the guest agent's present connection, or else of its next.
pub fn agent_in_use(guest: &GuestStatus) -> u64 {
    (guest.agent_connections).saturating_add((!guest.booted).into())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    tag = "command",
    rename_all = "kebab-case",
    rename_all_fields = "camelCase"
)]
pub enum Request {
    /// With what the guest agent says at this moment.
    Status,
    /// Answered with the status now and after each change, until the runner exits.
    Watch,
    Live,
    Ready,
    Resize {
        cpus: Option<u32>,
        ram: Option<u64>,
    },
    Stop {
        #[serde(default)]
        force: bool,
    },
    Reset,
    Pause,
    Resume,
    /// These two are answered once the guest has left. A client that goes away calls them off.
    Save,
    Handover,
    /// Answered with what a snapshot would copy.
    Outline,
    /// Answered once the targets are written. A client that goes away calls it off.
    Snapshot {
        order: Order,
    },
    /// Answered once every edit so far has been taken in.
    Reread,
    /// Answered with what this content of the spec's file, in base64, would change.
    Preview {
        spec: String,
    },
    /// After the answer, the connection is the serial port.
    Console,
    /// After the answer, the connection speaks VNC.
    Screen,
    /// Answered with a PNG in base64.
    Screenshot,
    Qmp {
        name: String,
        arguments: Value,
    },
    Agent {
        name: String,
        arguments: Value,
        timeout_seconds: u32,
        /// Refuses any agent after this one, to which a process id would mean another process.
        connection: Option<u64>,
    },
    /// After the answer, each line is an [`AgentCall`] to make, the last one first, once the
    /// client has gone. An empty line revokes them all.
    Will {
        connection: u64,
    },
    /// Whether something in the guest listens there now.
    Port {
        guest_port: u16,
    },
    /// A later release's. `parse` refuses it.
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct AgentCall {
    pub name: String,
    pub arguments: Value,
}

impl Request {
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        let garbled = |error| format!("the request is not understood: {error}");
        let message: Value = serde_json::from_slice(line).map_err(garbled)?;
        match Self::deserialize(&message).map_err(garbled)? {
            Self::Unknown => Err(format!(
                "this VM's runner is vmrunner {}, which lacks the command {}; restart the VM to \
                 upgrade it",
                env!("CARGO_PKG_VERSION"),
                message["command"]
            )),
            request => Ok(request),
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Response {
    Return(Value),
    Error(String),
}

pub fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_client_is_understood_as_far_as_possible() {
        let refusal = Request::parse(br#"{"command": "migrate", "to": "x"}"#).unwrap_err();
        assert!(refusal.contains(r#"lacks the command "migrate""#));
        assert_eq!(
            Request::parse(br#"{"command": "stop", "why": 1}"#),
            Ok(Request::Stop { force: false })
        );
        assert_eq!(
            Request::parse(br#"{"command": "status", "depth": 2}"#),
            Ok(Request::Status)
        );
    }
}
