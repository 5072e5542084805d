//! What must not drift between starts: machine type, hardware revision, PCI slots and boot disk.
//!
//! A key that is added within a format is optional, as older releases drop it when they write.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::revision::{self, Revision};

const FORMAT: u32 = 1;
/// Slot 0 is the host bridge, and 0x1f the chipset.
pub(super) const SLOTS: std::ops::RangeInclusive<u8> = 0x01..=0x1e;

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
    /// The addresses that QEMU chose for the Java runner's NICs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) macs: BTreeMap<DeviceId, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) nics: BTreeMap<DeviceId, NicTraits>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) boot: Option<BootOrder>,
    /// Chooses between the two machines of revision 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) exactly_java: bool,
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
    /// For this run: UEFI has not yet seen the boot disk in this slot, and with this rank.
    #[serde(skip)]
    pub has_moved: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("it has {0} {1}, which is newer than this vmrunner knows; run a newer vmrunner")]
    Newer(&'static str, u32),
    #[error("it is damaged ({0}); restore it from a backup, or move it away and let devices move")]
    Damaged(String),
}

impl Default for Record {
    fn default() -> Self {
        Self {
            format: FORMAT,
            revision: revision::LATEST.number,
            machine_type: None,
            had_keys: false,
            slots: BTreeMap::new(),
            macs: BTreeMap::new(),
            nics: BTreeMap::new(),
            boot: None,
            exactly_java: false,
        }
    }
}

impl Record {
    pub fn parse(json: &[u8]) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |error: serde_json::Error| RecordError::Damaged(error.to_string());
        let Header { format } = serde_json::from_slice(json).map_err(damaged)?;
        if format > FORMAT {
            return Err(RecordError::Newer("format", format));
        }
        let record: Self = serde_json::from_slice(json).map_err(damaged)?;
        if revision::numbered(record.revision).is_none() {
            return Err(RecordError::Newer("hardware revision", record.revision));
        }
        let mut seen = Vec::new();
        for slot in record.slots.values() {
            if !SLOTS.contains(slot) || seen.contains(slot) {
                return Err(RecordError::Damaged(format!(
                    "slot {slot} is invalid or used twice"
                )));
            }
            seen.push(*slot);
        }
        Ok(record)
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

    /// Moves each entry to the id that its device has in a spec with these `devices`.
    pub(super) fn rename(&mut self, devices: &[DeviceId], former: &BTreeMap<DeviceId, DeviceId>) {
        let mut ids = BTreeMap::new();
        for (id, slot) in &self.slots {
            if let Some((new, _)) = former.iter().find(|(_, old)| *old == id) {
                ids.insert(id.clone(), new.clone());
            } else if id.starts_with("nic ") && devices.contains(id) {
                ids.insert(id.clone(), format!("nic that left slot {slot}"));
            }
        }
        rename_keys(&mut self.slots, &ids);
        rename_keys(&mut self.macs, &ids);
        rename_keys(&mut self.nics, &ids);
    }

    pub(super) fn note_nics(&mut self, present: impl Iterator<Item = (DeviceId, NicTraits)>) {
        self.nics.values_mut().for_each(|nic| nic.position = None);
        self.nics.extend(present);
        self.nics.retain(|id, _| self.slots.contains_key(id));
    }

    /// Gives each new device the lowest free slot, and moves no other.
    pub(super) fn place(&mut self, devices: &[DeviceId]) -> Result<(), String> {
        let used: Vec<u8> = devices
            .iter()
            .filter_map(|d| self.slots.get(d).copied())
            .collect();
        let mut free = SLOTS.filter(|slot| !used.contains(slot));
        for device in devices {
            if !self.slots.contains_key(device) {
                let slot = free.next().ok_or_else(|| {
                    format!("no PCI slot is left for {device}; remove a network or a disk")
                })?;
                // As a derived address would, QEMU's stays with the slot when a NIC changes bridge.
                let departed = self.slots.extract_if(.., |_, other| *other == slot).next();
                if let Some(mac) = departed.and_then(|(identity, _)| self.macs.remove(&identity)) {
                    self.macs.insert(device.clone(), mac);
                }
                self.slots.insert(device.clone(), slot);
            }
        }
        Ok(())
    }

    pub(super) fn slot(&self, id: &str) -> Option<u8> {
        self.slots.get(id).copied()
    }

    pub(super) fn kept_mac(&self, id: &str) -> Option<&str> {
        self.macs.get(id).map(String::as_str)
    }
}

fn rename_keys<T>(map: &mut BTreeMap<DeviceId, T>, ids: &BTreeMap<DeviceId, DeviceId>) {
    let renamed = |(id, value)| (ids.get(&id).cloned().unwrap_or(id), value);
    *map = std::mem::take(map).into_iter().map(renamed).collect();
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
