//! Notices when the spec, or a file that it refers to, changes. It has a thread of its own, as
//! those files may lie on storage that hangs.
//!
//! Folders are watched, since a rename or a ConfigMap's swap of `..data` never touches the file
//! itself. The files are watched too, for a file that is mounted alone, and to know when one is
//! half written.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::spec_file::{Reader, Reading};
use crate::spec::{Loaded, SpecErrors};

/// Editors move a file away just before they write it anew.
const GRACE_FOR_MISSING: Duration = Duration::from_millis(500);
/// A writer that has not closed the file after this long is taken to be done.
const GRACE_FOR_WRITER: Duration = Duration::from_secs(10);
/// Some file systems raise no events.
const BETWEEN_REREADS: Duration = Duration::from_secs(60);

pub struct Follower {
    path: PathBuf,
    last: Result<Loaded, SpecErrors>,
    /// What `last` was loaded from. While that stays the same, a reread need not parse it.
    readings: Vec<Reading>,
    inotify: Option<Inotify>,
    watches: HashSet<WatchDescriptor>,
    /// What is in the watched folders that leads to one of the files.
    names: HashSet<OsString>,
    due: Option<Instant>,
    /// Since the last read began.
    was_written: bool,
}

impl Follower {
    /// `loaded` is what the VM was started with. Any edit since is reported at once.
    pub fn new(path: &Path, loaded: Loaded) -> Self {
        let lacking = |error: &_| {
            tracing::warn!(
                "edits to the spec may take a while, as inotify is not available: {error}"
            );
        };
        Self {
            path: path.to_owned(),
            last: Ok(loaded),
            readings: Vec::new(),
            inotify: Inotify::init().inspect_err(lacking).ok(),
            watches: HashSet::new(),
            names: HashSet::new(),
            due: Some(Instant::now()),
            was_written: false,
        }
    }

    /// Reports each content that differs from the last. A byte on `bell` makes it read the files
    /// at once, and the end of `bell` makes it return.
    pub fn follow(
        mut self,
        mut bell: UnixStream,
        mut report: impl FnMut(Result<Loaded, SpecErrors>),
    ) {
        // A spec from a pipe can be read only once.
        if !self.path.is_file() && self.path.exists() {
            return;
        }
        let mut reread_at = Instant::now();
        loop {
            if self.due.unwrap_or(reread_at) <= Instant::now() {
                (self.due, reread_at) = (None, Instant::now() + BETWEEN_REREADS);
                self.reread().map(&mut report);
                continue;
            }
            let left = self
                .due
                .unwrap_or(reread_at)
                .saturating_duration_since(Instant::now());
            let sources = [bell.as_fd()]
                .into_iter()
                .chain(self.inotify.as_ref().map(AsFd::as_fd));
            let mut waits: Vec<_> = sources
                .map(|it| PollFd::new(it, PollFlags::POLLIN))
                .collect();
            let _ = ppoll(&mut waits, Some(left.into()), None);
            if waits[0].any() == Some(true) {
                let Ok(1..) = bell.read(&mut [0; 16]) else {
                    return;
                };
                self.due = Some(Instant::now());
            }
            self.take_events();
        }
    }

    fn reread(&mut self) -> Option<Result<Loaded, SpecErrors>> {
        self.was_written = false;
        let reader = Reader {
            never_wait: true,
            ..Reader::default()
        };
        let known = std::mem::take(&mut self.readings);
        let is_unchanged = !known.is_empty() && known.iter().all(|old| reader.finds_again(old));
        let (result, readings) = if is_unchanged {
            (None, known)
        } else {
            (Some(reader.load(&self.path)), reader.readings.into_inner())
        };
        // A change between the read and a new watch would go unseen.
        if self.watch(&readings) {
            self.due.get_or_insert_with(Instant::now);
        }
        self.take_events();
        // A spec that is cut short can be valid, and mean something else. A writer that has
        // finished by now may still have been at work during the read; another one is due.
        if self.was_written {
            return None;
        }
        self.readings = readings;
        let result = result.filter(|result| *result != self.last)?;
        self.last = result.clone();
        Some(result)
    }

    /// Returns whether any watch is new.
    fn watch(&mut self, files: &[Reading]) -> bool {
        let Some(inotify) = &self.inotify else {
            return false;
        };
        let mut watches = HashSet::new();
        let entries =
            WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::CREATE | WatchMask::DELETE;
        self.names.clear();
        for Reading { path: file, .. } in files {
            let content = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVE_SELF;
            watches.extend(inotify.watches().add(file, content).ok());
            for step in way_to(file) {
                if let (Some(folder), Some(name)) = (step.parent(), step.file_name()) {
                    watches.extend(inotify.watches().add(folder, entries).ok());
                    self.names.insert(name.to_owned());
                }
            }
        }
        let any_new = !watches.is_subset(&self.watches);
        for unused in self.watches.difference(&watches) {
            let _ = inotify.watches().remove(unused.clone());
        }
        self.watches = watches;
        any_new
    }

    fn take_events(&mut self) {
        let Some(inotify) = &mut self.inotify else {
            return;
        };
        let mut buffer = [0; 4096];
        while let Ok(events) = inotify.read_events(&mut buffer) {
            for event in
                events.filter(|event| event.name.is_none_or(|name| self.names.contains(name)))
            {
                let delay = match event.mask {
                    mask if mask.contains(EventMask::IGNORED) => continue,
                    mask if mask.contains(EventMask::MODIFY) => GRACE_FOR_WRITER,
                    mask if mask.intersects(EventMask::CLOSE_WRITE | EventMask::MOVED_TO) => {
                        Duration::ZERO
                    }
                    // What is gone may be back soon, and what is new may not be written yet.
                    _ if self.due.is_some() => continue,
                    _ => GRACE_FOR_MISSING,
                };
                self.was_written |= delay == GRACE_FOR_WRITER;
                self.due = Some(Instant::now() + delay);
            }
        }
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

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;
    use crate::host::spec_file::load;

    #[test]
    fn a_spec_that_is_half_written_is_not_taken_even_if_it_is_valid() {
        let start = "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\n\
                     metadata: {name: a}\nspec:\n  vm:\n    currentCpus: 1";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vm.yaml");
        std::fs::write(&path, format!("{start}0")).unwrap();
        let mut follower = Follower::new(&path, load(&path).unwrap());
        assert!(follower.reread().is_none());

        let mut writer = File::create(&path).unwrap();
        writer.write_all(start.as_bytes()).unwrap();
        assert!(follower.reread().is_none());

        writer.write_all(b"2").unwrap();
        drop(writer);
        follower.take_events();
        assert_eq!(follower.reread().unwrap().unwrap().spec.cpus.current, 12);
    }
}
