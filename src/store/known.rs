//! The VMs of this user that have a data directory: in the default place, or from `run --detach`.

use std::path::{Path, PathBuf};

use super::data_dir::{RECORD_FILE, UUID_FILE, read_if_present};
use super::lock::{self, LOCK_FILE};
use super::logs::Logs;
use super::{homes, owner};
use crate::machine::record::{Record, Saved};
use crate::sys::files::entries;

pub struct Known {
    pub name: String,
    pub data_dir: PathBuf,
}

pub fn all() -> Vec<Known> {
    let by_default = homes::data_roots().into_iter().flat_map(|it| entries(&it));
    let by_log = Logs::of_this_user().map(|logs| logs.with_data());
    let named = (by_default.map(|it| (it.clone(), it))).chain(by_log.unwrap_or_default());
    let mut found: Vec<Known> = Vec::new();
    for (namesake, data_dir) in named.filter(|(_, it)| is_data_dir(it)) {
        if !found.iter().any(|vm| vm.is_at(&data_dir)) {
            let name = namesake.file_name().unwrap_or_default();
            let name = name.to_string_lossy().into_owned();
            found.push(Known { name, data_dir });
        }
    }
    found.sort_by(|one, other| one.name.cmp(&other.name));
    found
}

pub fn is_data_dir(folder: &Path) -> bool {
    let signs = [RECORD_FILE, UUID_FILE, LOCK_FILE];
    signs.iter().any(|name| folder.join(name).is_file())
}

pub fn saved_state(data_dir: &Path) -> Option<Saved> {
    let json = read_if_present(&data_dir.join(RECORD_FILE)).ok()??;
    Record::parse(&json).ok()?.saved().cloned()
}

impl Known {
    pub fn is_at(&self, data_dir: &Path) -> bool {
        let own = self.data_dir.canonicalize();
        own.is_ok_and(|own| data_dir.canonicalize().is_ok_and(|it| it == own))
    }

    pub fn is_in_use(&self) -> bool {
        lock::occupant(&self.data_dir).is_some()
    }

    pub fn spec(&self) -> Option<PathBuf> {
        owner::spec_of(&self.data_dir)
    }
}
