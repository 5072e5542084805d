//! What the files of a saved state are called, and what its description holds.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::machine::firmware::VARIABLES_FILE;
use crate::store::marks::Marks;
use crate::store::versioned::is_id;
use crate::sys::files::entries;

const STREAM: &str = "state";
const DESCRIPTION: &str = "json";
/// Fits a core's cache, between the copy and the checksum.
pub(super) const PIECE: usize = 256 << 10;
/// Leaves room for the rest of a file's name.
const LONGEST_NAME: usize = 100;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Description {
    /// Of the stream.
    pub length: u64,
    pub checksum: u32,
    /// A checksum of the UEFI variables, which a resume overwrites.
    pub variables: Option<u32>,
    pub marks: BTreeMap<DeviceId, Marks>,
    /// Those after `--`, which are not part of the machine.
    pub arguments: Vec<String>,
    pub machine: Carried,
}

pub(super) fn variables(data_dir: &Path) -> Option<u32> {
    let content = fs::read(data_dir.join(VARIABLES_FILE)).ok()?;
    Some(crc32fast::hash(&content))
}

/// Several VMs can share a folder.
pub(super) fn prefix(vm: &str, uuid: Uuid) -> String {
    format!("{}-{uuid}-", &vm[..vm.floor_char_boundary(LONGEST_NAME)])
}

pub fn files(folder: &Path, name: &str) -> [PathBuf; 2] {
    [STREAM, DESCRIPTION].map(|extension| folder.join(format!("{name}.{extension}")))
}

/// By its name, of any VM.
pub fn is_part_of_state(file: &Path) -> bool {
    let stem = file.file_stem().and_then(|it| it.to_str());
    let (start, id) = stem.and_then(|it| it.rsplit_once('-')).unwrap_or_default();
    let uuid = start.get(start.len().saturating_sub(Hyphenated::LENGTH)..);
    (file.extension()).is_some_and(|it| it == STREAM || it == DESCRIPTION)
        && is_id(id)
        && uuid.is_some_and(|it| Uuid::parse_str(it).is_ok())
}

/// For a runner that has the lock, and whose record names no state.
pub fn remove_all(folder: &Path, vm: &str, uuid: Uuid) {
    let prefix = prefix(vm, uuid);
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().and_then(|name| name.to_str());
        let is_part = path
            .extension()
            .is_some_and(|it| it == STREAM || it == DESCRIPTION);
        is_part && name.is_some_and(|name| name.starts_with(&prefix))
    };
    for file in entries(folder).filter(is_ours) {
        let _ = fs::remove_file(file);
    }
}
