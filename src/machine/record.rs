//! What must not drift between starts: machine type, hardware revision, PCI slots and boot disk.
//!
//! A key that is added within a format is optional, as older releases drop it when they write.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::revision::{self, Revision};
use super::slots::{FIRST_PORT, FIRST_SLOT_OF_PORTS, MOST_PORTS, ROOT_BUS};
use crate::spec::Bus;

const FORMAT: u32 = 1;
/// For as long as it names a saved state, which an older release would boot past.
const FORMAT_WITH_STATE: u32 = 2;

/// That of a [`Restoring`], which every older release refuses.
const FORMAT_OF_RESTORE: u32 = 3;

/// Which device is which, from one spec to the next.
pub type DeviceId = String;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    format: u32,
    pub(super) revision: u32,
    /// `None` until QEMU has said what `q35` stands for.
    pub machine_type: Option<String>,
    /// The variables once had Secure Boot keys, so it is the guest that removed them.
    pub had_keys: bool,
    /// A device that left the spec keeps its entry until another takes the slot.
    pub(super) slots: BTreeMap<DeviceId, u8>,
    /// What QEMU's names for each NIC and disk end in, where they can come and go live.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) numbers: BTreeMap<DeviceId, u32>,
    /// Of NICs that have them from the Java runner, or from their slots in an earlier revision.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) macs: BTreeMap<DeviceId, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) nics: BTreeMap<DeviceId, NicTraits>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) boot: Option<BootOrder>,
    /// Chooses between the two machines of revision 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) exactly_java: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    saved: Option<Saved>,
}

/// The one state from which the guest may be resumed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub id: String,
    /// Relative if it is in the data directory.
    pub folder: PathBuf,
    /// Of its files, without their extensions.
    pub name: String,
    /// Of its description, which has that of the rest.
    pub checksum: u32,
}

/// Stands in the record's place from the first change that a restore makes until its last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoring {
    pub snapshot: PathBuf,
    /// Those that it may have begun to overwrite.
    pub disks: Vec<PathBuf>,
}

impl Restoring {
    pub fn to_json(&self) -> String {
        format!(
            "{:#}\n",
            serde_json::json!({"format": FORMAT_OF_RESTORE, "restoring": self})
        )
    }
}

/// What a NIC is recognised by when its id has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NicTraits {
    /// Its type and bridge.
    pub kind: String,
    /// As written.
    pub mac: Option<String>,
    pub settings: Vec<String>,
    /// In the last spec. `None` once it has left.
    pub position: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BootOrder {
    /// Of the disks, as they came. One that has left keeps its place as long as its slot.
    pub slots: Vec<u8>,
    /// The first of them that was in the last spec.
    pub last_booted: Option<u8>,
    /// How many disks were in lower slots than that one.
    #[serde(default)]
    pub disks_before: usize,
    /// UEFI may not yet have seen the boot disk in this slot, and with this rank.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    /// Of the boot disk. To UEFI, it is another disk on another bus.
    #[serde(default, skip_serializing_if = "Bus::is_virtio")]
    pub bus: Bus,
    /// Whenever UEFI is told an order, the CDs come behind the disks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disks_first: bool,
    /// UEFI has been told to boot from a NIC, and keeps to that until it is told otherwise.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_network: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("it has {0} {1}, which is newer than this vmrunner knows; run a newer vmrunner")]
    Newer(&'static str, u32),
    #[error("it is damaged ({0}); restore it from a backup, or move it away and let devices move")]
    Damaged(String),
    #[error("the restore of {} has not finished, so the disks may be half old and half new; repeat that `vmrunner restore`", .0.snapshot.display())]
    Restoring(Restoring),
}

impl Record {
    pub fn new(revision: u32) -> Self {
        Self {
            format: FORMAT,
            revision,
            machine_type: None,
            had_keys: false,
            slots: BTreeMap::new(),
            numbers: BTreeMap::new(),
            macs: BTreeMap::new(),
            nics: BTreeMap::new(),
            boot: None,
            exactly_java: revision == revision::JAVA.number,
            saved: None,
        }
    }

    pub fn saved(&self) -> Option<&Saved> {
        self.saved.as_ref()
    }

    pub fn set_saved(&mut self, saved: Option<Saved>) {
        self.format = saved.as_ref().map_or(FORMAT, |_| FORMAT_WITH_STATE);
        self.saved = saved;
    }

    /// From now on they all follow from the UUID.
    pub fn forget_macs(&mut self) {
        self.macs.clear();
    }

    pub fn parse(json: &[u8]) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
            restoring: Option<serde_json::Value>,
        }
        let damaged = |error: serde_json::Error| RecordError::Damaged(error.to_string());
        let Header { format, restoring } = serde_json::from_slice(json).map_err(damaged)?;
        if let Some(restoring) = restoring.filter(|_| format == FORMAT_OF_RESTORE) {
            return Err(RecordError::Restoring(
                serde_json::from_value(restoring).map_err(damaged)?,
            ));
        }
        if format > FORMAT_WITH_STATE {
            return Err(RecordError::Newer("format", format));
        }
        let record: Self = serde_json::from_slice(json).map_err(damaged)?;
        if revision::numbered(record.revision).is_none() {
            return Err(RecordError::Newer("hardware revision", record.revision));
        }
        let mut seen = Vec::new();
        for slot in record.slots.values() {
            if !record.can_have(*slot) || seen.contains(slot) {
                return Err(RecordError::Damaged(format!(
                    "slot {slot} is invalid or used twice"
                )));
            }
            seen.push(*slot);
        }
        Ok(record)
    }

    fn can_have(&self, slot: u8) -> bool {
        match self.revision().root_ports {
            true if slot >= FIRST_PORT => slot < FIRST_PORT + MOST_PORTS,
            true => (*ROOT_BUS.start()..FIRST_SLOT_OF_PORTS).contains(&slot),
            false => ROOT_BUS.contains(&slot),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn revision(&self) -> &'static Revision {
        if self.exactly_java && self.revision == revision::JAVA.number {
            return &revision::JAVA;
        }
        // `parse` admits no other.
        revision::numbered(self.revision).unwrap_or(&revision::LATEST)
    }

    /// The revision that a start with this `hardwareRevision` has.
    pub fn revision_after(&self, written: Option<u32>) -> &'static Revision {
        let higher = written.filter(|number| *number > self.revision);
        (higher.and_then(revision::numbered)).unwrap_or(self.revision())
    }

    pub(super) fn slot(&self, id: &str) -> Option<u8> {
        self.slots.get(id).copied()
    }

    pub(super) fn kept_mac(&self, id: &str) -> Option<&str> {
        self.macs.get(id).map(String::as_str)
    }
}

pub(super) fn q35_version(machine_type: &str) -> Option<(u32, u32)> {
    let (major, minor) = machine_type.strip_prefix("pc-q35-")?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// The closest q35 in the output of `-machine help`: the next newer one, else the newest.
pub fn nearest_machine_type<'a>(dropped: &str, help: &'a str) -> Option<&'a str> {
    let names = help
        .lines()
        .filter_map(|line| line.split_whitespace().next());
    let mut known: Vec<_> = names
        .filter_map(|name| Some((q35_version(name)?, name)))
        .collect();
    known.sort_unstable();
    let newer = q35_version(dropped).and_then(|old| known.iter().find(|(new, _)| *new >= old));
    newer
        .or(known.last())
        .map(|(_, name)| *name)
        .filter(|name| *name != dropped)
}
