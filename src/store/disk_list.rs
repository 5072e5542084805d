//! Which image files the runner has made for a VM, and which files the VM uses: what `rm --disks`
//! goes by. A VM runs without it, and a file that is not in it is never removed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::data_dir::read_if_present;
use super::images::{self, Job};
use super::{owner, versioned};
use crate::api::Failure;
use crate::host::Settings;
use crate::spec::{Disk, Location, VmSpec};
use crate::sys::files::write_atomically;

pub(super) const FILE: &str = "disks.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskList {
    pub made: BTreeMap<PathBuf, Birth>,
    /// Since the last start.
    pub used: BTreeSet<PathBuf>,
    /// Of the last start. Only a default data directory has an owner that tells this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<PathBuf>,
    /// That it was written in.
    #[serde(skip_serializing_if = "Option::is_none")]
    directory: Option<Directory>,
}

/// A copy can take the original's path, and a clone of its volume has its birth.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Directory {
    path: String,
    #[serde(flatten)]
    birth: Birth,
}

impl Directory {
    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            birth: Birth::of(&path.metadata().ok()?),
            path: path.canonicalize().ok()?.to_string_lossy().into_owned(),
        })
    }
}

/// Tells a file from a later one in its place, which may get the same inode.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Birth {
    inode: u64,
    /// Since 1970. Some file systems do not keep it.
    pub nanoseconds: Option<u64>,
}

impl Birth {
    pub fn of(about: &Metadata) -> Self {
        let age = (about.created().ok()).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            inode: about.ino(),
            nanoseconds: age.and_then(|it| it.as_nanos().try_into().ok()),
        }
    }
}

impl DiskList {
    pub fn read(data_dir: &Path) -> Result<Self, String> {
        let path = data_dir.join(FILE);
        let unusable = |why: String| format!("cannot use {}: {why}", path.display());
        let Some(json) = read_if_present(&path).map_err(|it| unusable(it.to_string()))? else {
            return Ok(Self::default());
        };
        let mut list: Self = versioned::decode(&json).map_err(unusable)?;
        // The user of `--run-as` can put files here, and must not choose what root removes.
        let is_own = |it: Metadata| it.is_file() && it.uid() == geteuid().as_raw();
        if !path.symlink_metadata().is_ok_and(is_own) || list.is_copied_to(data_dir) {
            list.made.clear();
        }
        Ok(list)
    }

    /// What a copied directory names outside itself is still the original's.
    pub fn is_copied_to(&self, data_dir: &Path) -> bool {
        self.directory.is_some() && self.directory != Directory::at(data_dir)
    }
}

fn update(settings: &Settings, change: impl FnOnce(&mut DiskList)) {
    // Disks that join a running VM are made side by side.
    static TURN: Mutex<()> = Mutex::new(());
    if settings.scratch.is_some() {
        return;
    }
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let write = || {
        let old = DiskList::read(&settings.data_dir)?;
        let mut new = old.clone();
        new.spec = lasting_path_of_spec(settings).or(new.spec);
        new.directory = Directory::at(&settings.data_dir);
        change(&mut new);
        if new == old {
            return Ok(());
        }
        let path = settings.data_dir.join(FILE);
        (versioned::encode_readably(&new).and_then(|json| write_atomically(&path, &json)))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    if let Err(why) = write() {
        tracing::debug!("{why}; `vmrunner rm --disks` will know less of this VM's files");
    }
}

/// `None` for a pipe, and for a name that JSON cannot hold.
fn lasting_path_of_spec(settings: &Settings) -> Option<PathBuf> {
    let named = settings.config.as_ref()?;
    let file = owner::file_behind(named)?;
    let path = match owner::is_descriptor(named) {
        true => file,
        false => named.clone(),
    };
    path.to_str().is_some().then_some(path)
}

/// [`images::prepare`], for the holder of the data directory.
pub fn prepare(disk: &Disk, job: &Job, settings: &Settings) -> Result<(), Failure> {
    if images::prepare(disk, job)? {
        note_made(&disk.path, settings);
    }
    Ok(())
}

pub fn note_made(path: &Path, settings: &Settings) {
    if let Ok(about) = path.symlink_metadata() {
        update(settings, |list| {
            list.made
                .retain(|path, _| path.try_exists().unwrap_or(true));
            list.made.insert(path.to_owned(), Birth::of(&about));
        });
    }
}

pub fn note_start(spec: &VmSpec, settings: &Settings) {
    update(settings, |list| {
        list.used = files_of(spec, &settings.extras.arguments);
    });
}

pub fn note_arrival(disk: &Disk, settings: &Settings) {
    update(settings, |list| _ = list.used.insert(disk.path.clone()));
}

/// Its disks, their sources, its CDs, and whatever its raw arguments name.
pub fn files_of(spec: &VmSpec, arguments: &[String]) -> BTreeSet<PathBuf> {
    let sources = (spec.disks.iter()).filter_map(|disk| Some(&disk.source.as_ref()?.location));
    let discs = spec.cdroms.iter().filter_map(|it| it.image.as_ref());
    let local = sources.chain(discs).filter_map(|it| match it {
        Location::Path(path) => Some(path),
        Location::Url(_) => None,
    });
    let disks = spec.disks.iter().map(|disk| &disk.path);
    let raw = spec.extra_args.iter().chain(arguments);
    let words = raw.flat_map(|argument| argument.split([',', '=', '"']));
    let named = words.filter_map(|word| std::path::absolute(word).ok());
    let named = named.filter(|path| path.is_file());
    disks.chain(local).cloned().chain(named).collect()
}
