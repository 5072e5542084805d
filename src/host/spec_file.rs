//! Reads the spec and the files that it refers to, and notices when any of them changes.
//!
//! Folders are watched, since a rename or a ConfigMap's swap of `..data` never touches the file
//! itself. The files are watched too, for a file that is mounted alone, and to know when one is
//! half written.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;

use crate::spec::{self, Loaded, SpecErrors};

/// Editors move a file away just before they write it anew.
const GRACE_FOR_MISSING: Duration = Duration::from_millis(500);
/// A writer that has not closed the file after this long is taken to be done.
const GRACE_FOR_WRITER: Duration = Duration::from_secs(10);

/// One file, as a load of the spec has found it.
struct Reading {
    path: PathBuf,
    limit: usize,
    content: Result<Vec<u8>, io::ErrorKind>,
}

#[derive(Default)]
struct Reader {
    /// A pipe in a file's place must not hold up a running VM.
    never_wait: bool,
    readings: RefCell<Vec<Reading>>,
}

impl spec::Files for Reader {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let result = self.content(path, limit);
        self.readings.borrow_mut().push(Reading {
            path: path.to_owned(),
            limit,
            content: result.as_ref().cloned().map_err(io::Error::kind),
        });
        result
    }
}

impl Reader {
    fn content(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let flags = if self.never_wait {
            nix::libc::O_NONBLOCK
        } else {
            0
        };
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let mut content = Vec::new();
        file.take(limit as u64 + 1).read_to_end(&mut content)?;
        Ok(content)
    }

    fn finds_again(&self, old: &Reading) -> bool {
        self.content(&old.path, old.limit)
            .map_err(|error| error.kind())
            == old.content
    }

    fn load(&self, path: &Path) -> Result<Loaded, SpecErrors> {
        spec::load(
            path,
            &std::env::current_dir().unwrap_or_else(|_| "/".into()),
            self,
        )
    }
}

pub fn load(path: &Path) -> Result<Loaded, SpecErrors> {
    Reader::default().load(path)
}

pub struct Follower {
    path: PathBuf,
    /// A spec from a pipe can be read only once.
    rereadable: bool,
    last: Result<Loaded, SpecErrors>,
    /// What `last` was loaded from. While that stays the same, a reread need not parse it.
    readings: Vec<Reading>,
    inotify: Option<AsyncFd<Inotify>>,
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
        let inotify = Inotify::init().and_then(super::sys::watch_readiness);
        if let Err(error) = &inotify {
            tracing::warn!(
                "edits to the spec may take a while, as inotify is not available: {error}"
            );
        }
        Self {
            path: path.to_owned(),
            rereadable: path.is_file() || !path.exists(),
            last: Ok(loaded),
            readings: Vec::new(),
            inotify: inotify.ok(),
            watches: HashSet::new(),
            names: HashSet::new(),
            due: Some(Instant::now()),
            was_written: false,
        }
    }

    pub fn reread_soon(&mut self) {
        self.due.get_or_insert_with(Instant::now);
    }

    pub fn reread_now(&mut self) {
        self.due = Some(Instant::now());
    }

    /// Removing watches takes the kernel several milliseconds, which can pass while QEMU exits.
    pub fn close(&mut self) {
        self.inotify = None;
    }

    /// The next content that differs from the last. Safe to cancel.
    pub async fn changed(&mut self) -> Result<Loaded, SpecErrors> {
        loop {
            if self.due.take_if(|due| *due <= Instant::now()).is_some() {
                if let Some(result) = self.reread() {
                    return result;
                }
                continue;
            }
            let readable = async {
                match &self.inotify {
                    Some(inotify) => drop(
                        inotify
                            .readable()
                            .await
                            .map(|mut ready| ready.clear_ready()),
                    ),
                    None => std::future::pending().await,
                }
            };
            match self.due {
                Some(due) => drop(tokio::time::timeout_at(due, readable).await),
                None => readable.await,
            }
            self.take_events();
        }
    }

    fn reread(&mut self) -> Option<Result<Loaded, SpecErrors>> {
        if !self.rereadable {
            return None;
        }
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
            self.reread_soon();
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
            watches.extend(inotify.get_ref().watches().add(file, content).ok());
            for step in way_to(file) {
                if let (Some(folder), Some(name)) = (step.parent(), step.file_name()) {
                    watches.extend(inotify.get_ref().watches().add(folder, entries).ok());
                    self.names.insert(name.to_owned());
                }
            }
        }
        let any_new = !watches.is_subset(&self.watches);
        for unused in self.watches.difference(&watches) {
            let _ = inotify.get_ref().watches().remove(unused.clone());
        }
        self.watches = watches;
        any_new
    }

    fn take_events(&mut self) {
        let Some(inotify) = &mut self.inotify else {
            return;
        };
        let mut buffer = [0; 4096];
        while let Ok(events) = inotify.get_mut().read_events(&mut buffer) {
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
    use std::io::Write;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_spec_that_is_half_written_is_not_taken_even_if_it_is_valid() {
        let start = "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\n\
                     metadata: {name: a}\nspec:\n  vm:\n    currentCpus: 1";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vm.yaml");
        std::fs::write(&path, format!("{start}0")).unwrap();
        let mut follower = Follower::new(&path, load(&path).unwrap());
        assert!(follower.changed().now_or_never().is_none());

        let mut writer = File::create(&path).unwrap();
        writer.write_all(start.as_bytes()).unwrap();
        follower.reread_now();
        assert!(follower.changed().now_or_never().is_none());

        writer.write_all(b"2").unwrap();
        drop(writer);
        assert_eq!(follower.changed().await.unwrap().spec.cpus.current, 12);
    }
}
