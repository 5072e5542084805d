//! The logs of the VMs that run in the background: a folder for each, by the name in `list`.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::homes;
use crate::api::Failure;
use crate::sys::files::{check_writable, entries, make_directory};
use crate::sys::log_file::{NEWER, OLDER, has_writer};

/// Apart from the others, so that a throwaway run never touches the log of a VM that lasts.
const EPHEMERAL: &str = "@ephemeral";
/// Each CI job may have a name of its own, and nobody runs `rm` for it.
const KEPT_EPHEMERAL: usize = 20;
/// Leads to the VM's data directory, by which `list --all` knows one outside the default place.
const DATA_LINK: &str = "data";

pub struct Logs(PathBuf);

impl Logs {
    pub fn of_this_user() -> Result<Self, Failure> {
        homes::log_root().map(Self)
    }

    /// Touches nothing.
    pub fn check(&self) -> Result<(), Failure> {
        check_writable(&self.0).map_err(|error| {
            Failure::host(format!(
                "cannot keep a log in {}: {error}; check its owner and mode, or run without --detach",
                self.0.display()
            ))
        })
    }

    pub fn folder(&self, name: &str, is_ephemeral: bool) -> PathBuf {
        match is_ephemeral {
            true => self.0.join(EPHEMERAL).join(name),
            false => self.0.join(name),
        }
    }

    /// Of the last run by this name.
    pub fn latest(&self, name: &str) -> Option<PathBuf> {
        let folders = [true, false].map(|is_ephemeral| self.folder(name, is_ephemeral));
        let dated = folders
            .into_iter()
            .filter_map(|it| Some((written(&it)?, it)));
        dated.max().map(|(_, folder)| folder)
    }

    /// A VM with a data directory goes on with its log, and an ephemeral run begins a new one.
    pub fn prepare(&self, name: &str, data_dir: Option<&Path>) -> io::Result<PathBuf> {
        let folder = self.folder(name, data_dir.is_none());
        if data_dir.is_none() {
            self.prune();
        }
        let link = folder.join(DATA_LINK);
        let is_same_vm = data_dir.is_some() && link.read_link().ok().as_deref() == data_dir;
        if !is_same_vm {
            remove(&folder);
        }
        make_directory(&folder, 0o700)?;
        if let Some(data_dir) = data_dir.filter(|_| !is_same_vm) {
            let _ = symlink(data_dir, link);
        }
        Ok(folder)
    }

    fn prune(&self) {
        let folders = entries(&self.0.join(EPHEMERAL));
        let mut ended = Vec::from_iter(
            (folders.filter(|it| !has_writer(it))).filter_map(|it| Some((written(&it)?, it))),
        );
        ended.sort();
        let oldest = ended.iter().rev().skip(KEPT_EPHEMERAL);
        oldest.for_each(|(_, folder)| remove(folder));
    }

    /// Each log's folder, with the data directory of its VM.
    pub fn with_data(&self) -> Vec<(PathBuf, PathBuf)> {
        let both =
            |folder: PathBuf| Some((folder.clone(), folder.join(DATA_LINK).read_link().ok()?));
        entries(&self.0).filter_map(both).collect()
    }
}

fn written(folder: &Path) -> Option<SystemTime> {
    folder.join(NEWER).metadata().ok()?.modified().ok()
}

pub fn remove(folder: &Path) {
    for name in [NEWER, OLDER, DATA_LINK] {
        let _ = fs::remove_file(folder.join(name));
    }
    let _ = fs::remove_dir(folder);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_ephemeral_logs_stay_and_those_in_use() {
        let root = tempfile::tempdir().unwrap();
        let logs = Logs(root.path().to_owned());
        let write = |name: &str, data_dir, age| {
            let folder = logs.prepare(name, data_dir).unwrap();
            let file = fs::File::create(folder.join(NEWER)).unwrap();
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age);
            file.set_modified(time).unwrap();
            folder
        };
        let lasting = write("0", Some(Path::new("/data")), 0);
        let in_use = fs::File::open(write("busy", None, 0)).unwrap();
        in_use.lock_shared().unwrap();
        (0..30).for_each(|number| drop(write(&number.to_string(), None, number + 1)));
        assert_eq!(logs.latest("0"), Some(lasting));
        let is_kept = |name| logs.latest(name).is_some();
        assert_eq!(["busy", "8", "9"].map(is_kept), [true, false, true]);
    }
}
