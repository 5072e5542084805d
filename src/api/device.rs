//! A NIC or disk as it is wanted and as it is, and what an edit would do.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DeviceStatus {
    /// `disk` or `network`.
    pub kind: String,
    pub name: String,
    /// The spec has it.
    pub wanted: bool,
    /// QEMU has it.
    pub present: bool,
    pub state: DeviceState,
    /// For every state but `attached`.
    pub reason: Option<String>,
    /// On the guest's PCI bus.
    pub address: Option<String>,
    /// QEMU's name for its block node or network.
    pub backend: Option<String>,
    pub mac: Option<String>,
    /// In bytes.
    pub size: Option<u64>,
    pub desired_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeviceState {
    #[default]
    Attached,
    Adding,
    /// It grows, or its forwards change.
    Changing,
    Removing,
    Failed,
    NeedsRestart,
    /// A later release's.
    #[serde(other)]
    Unknown,
}

impl DeviceState {
    /// As in the JSON.
    pub fn name(self) -> String {
        let json = serde_json::json!(self);
        json.as_str().unwrap_or_default().to_owned()
    }
}

impl DeviceStatus {
    pub fn title(&self) -> String {
        format!("{} {}", self.kind, self.name)
    }

    /// With the reason for its state.
    pub fn sentence(&self) -> String {
        let reason = self.reason.clone().unwrap_or_else(|| self.state.name());
        format!("{}: {reason}", self.title())
    }
}

/// The JSON of `vmrunner plan --live`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Preview {
    /// Of the running VM.
    pub name: String,
    pub live: Vec<LiveChange>,
    pub restart_required: Vec<String>,
    pub warnings: Vec<String>,
    pub spec_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveChange {
    /// `add`, `remove`, `grow`, `set` or `reset`.
    pub action: String,
    pub subject: String,
    pub detail: String,
}
