//! What `snapshot.json` and `hardware.json` hold. Within a format, keys are only added.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::machine::DeviceId;
use crate::store::marks::Marks;

pub const MANIFEST_FILE: &str = "snapshot.json";
pub const HARDWARE_FILE: &str = "hardware.json";
pub const SPEC_FILE: &str = "spec.yaml";
pub const RAM_FILE: &str = "memory.raw";
pub const DEVICES_FILE: &str = "devices.state";

pub fn image_file(index: usize) -> String {
    format!("disk{index}.qcow2")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub id: String,
    /// Of the VM.
    pub name: String,
    /// In epoch seconds.
    pub time: u64,
    /// The guest's file systems were.
    pub frozen: bool,
    pub memory: bool,
    pub base: Option<Base>,
    pub disks: Vec<Image>,
    /// All but the manifest, by their paths in the folder.
    pub files: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub id: String,
    /// From the snapshot's own.
    pub folder: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub id: DeviceId,
    pub file: String,
    pub size: u64,
    /// The image of the base that backs this one.
    pub base_file: Option<String>,
    /// The one in the disk that notes what has changed since.
    pub bitmap: Option<String>,
    /// Why that one does not outlast its QEMU.
    pub why_forgetful: Option<String>,
    /// A checksum of what the disk's own backing files were, whose changes no bitmap notes.
    pub foundation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub length: u64,
    pub checksum: u32,
}

/// `M` is a carried machine.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware<M> {
    pub machine: M,
    /// Those after `--`. They are only compared.
    pub arguments: Vec<String>,
    /// Where in the devices' state the pages of the RAM's file belong, if there is such a file.
    pub ram_place: Option<u64>,
    /// Of the read-only disks, in a snapshot with memory.
    pub marks: BTreeMap<DeviceId, Marks>,
}
