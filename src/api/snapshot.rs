//! What a client and a runner tell each other about a snapshot. The client has the files, and the
//! runner has the guest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Of the names of the dirty bitmaps that are ours.
pub const BITMAP_PREFIX: &str = "vmrunner-";

/// What a snapshot would copy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outline {
    pub disks: Vec<Source>,
    /// Files that QEMU writes to because of raw arguments.
    pub left_out: Vec<PathBuf>,
}

/// A writable disk, as QEMU has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// Which device it is.
    pub id: String,
    pub label: String,
    pub node: String,
    pub size: u64,
    /// Ours, each with whether it has seen every write since it was made.
    pub bitmaps: BTreeMap<String, bool>,
    /// Why a bitmap must not outlast this QEMU.
    pub why_forgetful: Option<String>,
    pub backing_files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub id: u64,
    pub with_memory: bool,
    pub tasks: Vec<Task>,
}

/// What is to be done with one disk. The client serves its target by NBD, under the name `node`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub node: String,
    pub size: u64,
    /// The bitmap that says what to copy. `None` is all.
    pub since: Option<String>,
    /// A new one, for the next snapshot.
    pub bitmap: Option<String>,
    /// That one is kept in the disk's image.
    pub is_lasting: bool,
    /// Those that are to go.
    pub outdated: Vec<String>,
}

impl Order {
    /// In the runtime directory, where the client listens.
    pub fn disk_socket(&self) -> String {
        format!("snapshot-{:x}-disks.sock", self.id)
    }

    pub fn memory_socket(&self) -> String {
        format!("snapshot-{:x}-memory.sock", self.id)
    }
}

/// All of a snapshot that is neither disk nor memory. Contents of files are in base64.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taken {
    pub name: String,
    pub spec: String,
    /// A carried machine.
    pub machine: Value,
    /// Those after `--`.
    pub arguments: Vec<String>,
    /// The files of the data directory, by name.
    pub identity: BTreeMap<String, String>,
    pub is_frozen: bool,
    pub warnings: Vec<String>,
}

/// It holds the TPM's secrets.
impl std::fmt::Debug for Taken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Taken").finish_non_exhaustive()
    }
}
