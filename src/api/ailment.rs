//! What can be wrong with a VM that goes on running.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ailment {
    pub kind: AilmentKind,
    /// The disk, network, share, device or directory. It is empty where the VM has only one such thing.
    pub subject: String,
    /// What is wrong and what to do, as it stands among the warnings.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AilmentKind {
    DiskStalled,
    DiskFailing,
    DiskCorrupt,
    DiskLost,
    NetworkDown,
    ShareLost,
    DeviceMissing,
    ResetLoop,
    TpmFailing,
    DirectoryStalled,
    DataDirectoryLost,
    RuntimeDirectoryLost,
    /// A later release's.
    #[serde(other)]
    Unknown,
}

impl AilmentKind {
    pub const ALL: [Self; 12] = [
        Self::DiskStalled,
        Self::DiskFailing,
        Self::DiskCorrupt,
        Self::DiskLost,
        Self::NetworkDown,
        Self::ShareLost,
        Self::DeviceMissing,
        Self::ResetLoop,
        Self::TpmFailing,
        Self::DirectoryStalled,
        Self::DataDirectoryLost,
        Self::RuntimeDirectoryLost,
    ];

    /// As in the JSON.
    pub fn name(self) -> String {
        let json = serde_json::json!(self);
        json.as_str().unwrap_or_default().to_owned()
    }

    pub fn of(self, subject: impl Into<String>, message: impl Into<String>) -> Ailment {
        Ailment {
            kind: self,
            subject: subject.into(),
            message: message.into(),
        }
    }
}

impl Ailment {
    /// The message may change while the ailment lasts.
    pub fn is_among(&self, others: &[Self]) -> bool {
        (others.iter()).any(|other| (other.kind, &other.subject) == (self.kind, &self.subject))
    }
}
