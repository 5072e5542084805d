//! Removes a stopped VM: the files that the runner has made for it, each by its name, and no other.

mod disks;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::data_dir::{
    DataDir, JAVA_TEMPLATE_FILE, RECORD_FILE, SWTPM_FILES, TPM_STATE_FILE, UNFINISHED_FILE,
    UUID_FILE,
};
use super::disk_list::DiskList;
use super::handover::quarters::Quarters;
use super::handover::{holder, messages};
use super::lock::{self, LOCK_FILE};
use super::logs::{DataLink, Logs};
use super::{disk_list, known, owner, saved};
use crate::api::Failure;
use crate::lifecycle::Occupant;
use crate::machine::firmware::VARIABLES_FILE;
use crate::sys::files::entries;
pub use disks::Image;

const OWN_FILES: [&str; 10] = [
    VARIABLES_FILE,
    UUID_FILE,
    JAVA_TEMPLATE_FILE,
    UNFINISHED_FILE,
    holder::FILE,
    messages::OFFER,
    messages::ANSWER,
    RECORD_FILE,
    owner::OWNER_FILE,
    disk_list::FILE,
];
const SAVED: &str = "saved";

/// What would go. The VM cannot start for as long as this lives.
pub struct Removal {
    data_dir: DataDir,
    pub has_tpm: bool,
    /// The two files of its saved guest.
    pub state: Vec<PathBuf>,
    pub logs: Vec<DataLink>,
    /// Those that the runner has made, and that are still there.
    pub images: Vec<Image>,
}

impl Removal {
    /// `spec` is the VM's own, where the data directory may not name it.
    pub fn plan(data_dir: &Path, spec: Option<&Path>) -> Result<Self, Failure> {
        let place = data_dir.display();
        if !known::is_data_dir(data_dir) {
            return Err(Failure::failed(format!(
                "no VM has its data in {place}; `vmrunner list --all` shows this user's VMs"
            )));
        }
        let Some(lock) = DataDir::lock(data_dir)? else {
            return Err(Failure::failed(match lock::occupant(data_dir) {
                Some(Occupant::Leftover(text)) => text,
                _ => format!("the VM of {place} is running; `vmrunner stop` powers it down"),
            }));
        };
        // A free lock does not prove that a runner on another host is dead.
        let holder = data_dir.join(holder::FILE);
        if holder.exists() {
            return Err(Failure::failed(format!(
                "a runner has not let go of this VM, and may be running it on another host; if it \
                 is dead, remove {}",
                holder.display()
            )));
        }
        let is_copy = DiskList::read(data_dir).is_ok_and(|it| it.is_copied_to(data_dir));
        let state = known::saved_state(data_dir).filter(|it| it.folder.is_relative() || !is_copy);
        let state = state.map_or_else(Vec::new, |state| {
            let is_it = |it: &PathBuf| {
                saved::is_part_of_state(it) && it.file_stem().is_some_and(|it| *it == *state.name)
            };
            entries(&data_dir.join(&state.folder))
                .filter(is_it)
                .collect()
        });
        let logs = Logs::of_this_user().map_or_else(|_| Vec::new(), |it| it.data_links());
        let is_its = |other: &Path| other.canonicalize().ok() == data_dir.canonicalize().ok();
        let logs = logs.into_iter().filter(|it| is_its(&it.data_dir));
        Ok(Self {
            has_tpm: is_plain(&data_dir.join(TPM_STATE_FILE)),
            state,
            logs: logs.collect(),
            images: disks::made_for(data_dir, spec)?,
            data_dir: lock,
        })
    }

    /// Returns what is left in the data directory, which stays for the sake of that.
    pub fn carry_out(self, with_images: bool) -> Result<Vec<PathBuf>, Failure> {
        let folder = &self.data_dir.path;
        // First, so that a removal that is cut short can be repeated.
        for image in self.images.iter().filter(|_| with_images) {
            if image.is_free_to_go()? {
                remove(&image.path)?;
            }
        }
        self.state.iter().try_for_each(|file| remove(file))?;
        self.logs.iter().for_each(DataLink::remove);
        let _ = fs::remove_dir(folder.join(SAVED));
        Quarters::remove_abandoned(folder, None);
        for name in SWTPM_FILES.into_iter().chain(OWN_FILES).chain([LOCK_FILE]) {
            let file = folder.join(name);
            let both = [file.with_added_extension("new"), file];
            (both.iter().filter(|it| is_plain(it))).try_for_each(|file| remove(file))?;
        }
        let _ = fs::remove_dir(folder);
        let mut left = Vec::from_iter(entries(folder));
        left.sort();
        Ok(left)
    }
}

/// A link in the place of one of our files is the user's.
fn is_plain(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_file())
}

fn remove(file: &Path) -> Result<(), Failure> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Failure::failed(format!(
            "cannot remove {}: {error}; check the owner and mode of its folder, and try again",
            file.display()
        ))),
        _ => Ok(()),
    }
}
