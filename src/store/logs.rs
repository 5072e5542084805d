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
/// Such a link leads to the data directory of a VM by this name, of which there can be several. By
/// them, `list --all` knows those outside the default place.
const DATA_LINK_PREFIX: &str = "data-";
/// Leads to the spec of the last run.
const SPEC_LINK: &str = "spec";

pub struct DataLink {
    pub folder: PathBuf,
    pub data_dir: PathBuf,
    /// Another VM of the same name has written to this log too.
    pub is_shared: bool,
    path: PathBuf,
}

impl DataLink {
    /// With the log, unless that is shared.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
        if !self.is_shared {
            remove(&self.folder);
        }
    }
}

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
        newest(folders.into_iter())
    }

    /// Of the last run from this file, under whatever name.
    pub fn latest_of_spec(&self, file: &Path) -> Option<PathBuf> {
        let is_its = |it: &PathBuf| it.join(SPEC_LINK).read_link().is_ok_and(|it| it == file);
        newest((entries(&self.0).chain(entries(&self.0.join(EPHEMERAL)))).filter(is_its))
    }

    /// A VM with a data directory goes on with its log, and an ephemeral run begins a new one.
    pub fn prepare(
        &self,
        name: &str,
        data_dir: Option<&Path>,
        spec: Option<&Path>,
    ) -> io::Result<PathBuf> {
        let folder = self.folder(name, data_dir.is_none());
        if data_dir.is_none() {
            self.prune();
            remove(&folder);
        }
        make_directory(&folder, 0o700)?;
        if let Some(data_dir) = data_dir {
            let sum = crc32fast::hash(data_dir.as_os_str().as_encoded_bytes());
            let _ = symlink(
                data_dir,
                folder.join(format!("{DATA_LINK_PREFIX}{sum:08x}")),
            );
        }
        let _ = fs::remove_file(folder.join(SPEC_LINK));
        let _ = spec.map(|spec| symlink(spec, folder.join(SPEC_LINK)));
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

    pub fn data_links(&self) -> Vec<DataLink> {
        entries(&self.0).flat_map(|it| data_links_in(&it)).collect()
    }
}

fn data_links_in(folder: &Path) -> Vec<DataLink> {
    let is_link = |path: &PathBuf| {
        let name = path.file_name().and_then(|it| it.to_str());
        name.is_some_and(|it| it.starts_with(DATA_LINK_PREFIX))
    };
    let paths = Vec::from_iter(entries(folder).filter(is_link));
    let link = |path: &PathBuf| {
        Some(DataLink {
            folder: folder.to_owned(),
            data_dir: path.read_link().ok()?,
            is_shared: paths.len() > 1,
            path: path.clone(),
        })
    };
    paths.iter().filter_map(link).collect()
}

fn newest(folders: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    let dated = folders.filter_map(|it| Some((written(&it)?, it)));
    dated.max().map(|(_, folder)| folder)
}

fn written(folder: &Path) -> Option<SystemTime> {
    folder.join(NEWER).metadata().ok()?.modified().ok()
}

fn remove(folder: &Path) {
    for name in [NEWER, OLDER, SPEC_LINK] {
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
            let folder = logs.prepare(name, data_dir, None).unwrap();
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
