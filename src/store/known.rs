//! The VMs of this user that have a data directory: in the default place, or from `run --detach`.

use std::path::{Path, PathBuf};

use super::data_dir::{RECORD_FILE, UUID_FILE, read_if_present};
use super::disk_list::DiskList;
use super::lock::{self, LOCK_FILE};
use super::logs::Logs;
use super::{homes, owner};
use crate::api::Failure;
use crate::host::Settings;
use crate::machine::record::{Record, Saved};
use crate::spec::VmSpec;
use crate::sys::files::entries;

pub struct Known {
    pub name: String,
    pub data_dir: PathBuf,
}

pub fn all() -> Vec<Known> {
    let by_default = homes::data_roots().into_iter().flat_map(|it| entries(&it));
    let links = Logs::of_this_user().map_or_else(|_| Vec::new(), |it| it.data_links());
    let by_log = links.into_iter().map(|it| (it.folder, it.data_dir));
    let named = (by_default.map(|it| (it.clone(), it))).chain(by_log);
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

/// Refuses a `--name` that would mix this run up with a VM that lasts. Touches nothing.
pub fn check_name(spec: &VmSpec, settings: &Settings) -> Result<(), Failure> {
    let Some(name) = &settings.name else {
        return Ok(());
    };
    let is_new = settings.default_of.is_some() && !is_data_dir(&settings.data_dir);
    for vm in all() {
        if settings.scratch.is_some() && vm.name == name.as_str() {
            return Err(Failure::host(format!(
                "`{name}` is the name of the VM in {}; choose another --name",
                vm.data_dir.display()
            )));
        }
        let used = is_new.then(|| DiskList::read(&vm.data_dir).unwrap_or_default().used);
        let mut written = spec.disks.iter().filter(|disk| !disk.read_only);
        if let Some(disk) = used.and_then(|used| written.find(|it| used.contains(&it.path))) {
            return Err(Failure::host(format!(
                "--name or VMRUNNER_NAME would make a new machine `{name}`, with a new TPM, on {}, \
                 which is a disk of the VM `{}`; leave it out, or add --ephemeral",
                disk.path.display(),
                vm.name
            )));
        }
    }
    Ok(())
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
        owner::spec_of(&self.data_dir).or_else(|| DiskList::read(&self.data_dir).ok()?.spec)
    }
}
