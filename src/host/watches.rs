//! What inotify says of the spec and the files that it refers to.
//!
//! Folders are watched, since a rename or a ConfigMap's swap of `..data` never touches the file
//! itself. The files are watched too, for a file that is mounted alone, and to know when one is
//! half written.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use super::spec_file::Reading;

const ENTRIES: WatchMask = WatchMask::CLOSE_WRITE
    .union(WatchMask::MOVE)
    .union(WatchMask::CREATE)
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE_SELF);

/// Each name is that of an entry in a folder.
pub(super) enum Change {
    /// The writer still has the file open.
    Writing,
    Written(OsString),
    Replaced(OsString),
    CameOrWent,
    /// To a file that is only [kept](Watches::keep) an eye on.
    Kept,
}

pub(super) struct Watches {
    inotify: Inotify,
    /// With the name of what is watched.
    watches: HashMap<WatchDescriptor, OsString>,
    /// What is in the watched folders that leads to one of the files.
    names: HashSet<OsString>,
    /// Folders, each with the names that are kept in it.
    kept: HashMap<WatchDescriptor, HashSet<OsString>>,
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            inotify: Inotify::init()?,
            watches: HashMap::new(),
            names: HashSet::new(),
            kept: HashMap::new(),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    /// Tells when one of these files comes or goes, and no longer of others. They share the spec's
    /// instance, of which a user has few.
    pub fn keep(&mut self, files: &[PathBuf]) {
        let before = std::mem::take(&mut self.kept);
        // The folder may be `/dev`, where every write to `/dev/null` would wake us.
        let mask = ENTRIES.difference(WatchMask::CLOSE_WRITE) | WatchMask::MASK_ADD;
        for step in files.iter().flat_map(|file| way_to(file)) {
            if let (Some(folder), Some(name)) = (step.parent(), step.file_name())
                && let Ok(watch) = self.inotify.watches().add(folder, mask)
            {
                self.kept.entry(watch).or_default().insert(name.to_owned());
            }
        }
        let is_unused = |it: &_| !self.kept.contains_key(it) && !self.watches.contains_key(it);
        for unused in before.into_keys().filter(is_unused) {
            let _ = self.inotify.watches().remove(unused);
        }
    }

    /// Returns whether any watch is new. The folder of a file that `is_awaited` may go too, or
    /// be gone, so all above it are watched. At other times that would only cost wake-ups.
    pub fn watch(&mut self, files: &[Reading], is_awaited: impl Fn(&Reading) -> bool) -> bool {
        let content = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVE_SELF;
        let mut watches = HashMap::new();
        let mut add = |path: &Path, mask| {
            let name = path.file_name().unwrap_or_default().to_owned();
            let watch = self.inotify.watches().add(path, mask);
            watches.extend(watch.ok().map(|watch| (watch, name)));
        };
        self.names.clear();
        for file in files {
            let way = way_to(&file.path);
            add(way.last().unwrap_or(&file.path), content);
            let levels = if is_awaited(file) { usize::MAX } else { 1 };
            for step in way.iter().flat_map(|step| step.ancestors().take(levels)) {
                if let (Some(folder), Some(name)) = (step.parent(), step.file_name()) {
                    add(folder, ENTRIES);
                    self.names.insert(name.to_owned());
                }
            }
        }
        let any_new = watches.keys().any(|it| !self.watches.contains_key(it));
        let is_unused = |it: &&_| !watches.contains_key(it) && !self.kept.contains_key(it);
        for unused in self.watches.keys().filter(is_unused) {
            let _ = self.inotify.watches().remove(unused.clone());
        }
        self.watches = watches;
        any_new
    }

    /// Since the last call. It does not wait.
    pub fn changes(&mut self) -> Vec<Change> {
        let (mut changes, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                let is_among = |names: &HashSet<_>| event.name.is_none_or(|it| names.contains(it));
                let kept = self.kept.get(&event.wd);
                if kept.is_some_and(is_among) && !event.mask.contains(EventMask::CLOSE_WRITE) {
                    changes.push(Change::Kept);
                }
                let is_only_kept = kept.is_some() && !self.watches.contains_key(&event.wd);
                if !is_among(&self.names) || is_only_kept {
                    continue;
                }
                let own_name = || self.watches.get(&event.wd).cloned().unwrap_or_default();
                let name = event.name.map_or_else(own_name, ToOwned::to_owned);
                changes.push(match event.mask {
                    mask if mask.contains(EventMask::IGNORED) => continue,
                    mask if mask.contains(EventMask::MODIFY) => Change::Writing,
                    mask if mask.contains(EventMask::CLOSE_WRITE) => Change::Written(name),
                    mask if mask.contains(EventMask::MOVED_TO) => Change::Replaced(name),
                    _ => Change::CameOrWent,
                });
            }
        }
        changes
    }
}

/// The file's entry, each link on the way to it, and the entry that the links lead to.
fn way_to(file: &Path) -> Vec<PathBuf> {
    const MOST_STEPS: usize = 16;
    let mut steps: Vec<PathBuf> = std::path::absolute(file).into_iter().collect();
    let mut next = steps.first().cloned();
    while let Some(path) = next.take().filter(|_| steps.len() < MOST_STEPS) {
        let Some(link) = path.ancestors().filter(|above| above.is_symlink()).last() else {
            break;
        };
        let (Some(folder), Ok(target), Ok(rest)) =
            (link.parent(), link.read_link(), path.strip_prefix(link))
        else {
            break;
        };
        let resolved: PathBuf = folder
            .join(target)
            .components()
            .chain(rest.components())
            .collect();
        steps.extend([link.to_owned(), resolved.clone()]);
        next = Some(resolved);
    }
    steps
}
