//! Keeps one user's downloads. A start never fails for the cache's sake, and any of its files may be
//! removed at any time.

mod entry;
mod place;

use std::cell::Cell;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

pub use entry::{Draft, Entry};

use super::job::Job;
use super::room;
use super::staging::{Staging, folder_of};
use super::sums::hex;
use crate::api::Failure;
use crate::spec::{Location, Source};
use crate::sys::files::{entries, make_directory};

const KEPT_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
const KEY_LENGTH: usize = 64;

/// The place of one source in the cache.
pub struct Slot {
    path: PathBuf,
    has_checksum: bool,
    /// Whether it has taken room, in this start or before.
    is_used: Cell<bool>,
}

impl Slot {
    /// `None` for a local source, and where there is no cache.
    pub fn of(source: &Source) -> Option<Self> {
        let key = key(source)?;
        let is_own = |path: &Path| {
            let nearest = path.ancestors().find_map(|it| it.metadata().ok());
            nearest.is_some_and(|about| about.uid() == geteuid().as_raw())
        };
        let surroundings = place::Surroundings {
            variable: &|name| std::env::var_os(name),
            is_root: geteuid().is_root(),
            is_own: &is_own,
        };
        let folder = surroundings.cache()?.join("sources");
        make_private(&folder)
            .inspect_err(|error| warn_of(&format!("cannot use {}: {error}", folder.display())))
            .ok()?;
        Some(Self {
            path: folder.join(key),
            has_checksum: source.sha256.is_some() || source.sha512.is_some(),
            is_used: Cell::new(false),
        })
    }

    pub fn entry(&self) -> Option<Entry> {
        Entry::open(&self.path).inspect(|_| self.is_used.set(true))
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    /// Waits while another runner downloads the source `name`. Only a cancel is an error.
    pub fn draft(&self, name: &str, job: &Job) -> Result<Option<Draft>, Failure> {
        sweep(folder_of(&self.path));
        self.is_used.set(true);
        let draft = Staging::claim_for(&self.path, &format!("download {name}"), job)
            .and_then(|staging| Draft::new(staging, self.has_checksum));
        job.go_on()?;
        Ok(draft.inspect_err(|it| warn_of(&it.message)).ok())
    }

    /// Empties the slot, if it may have taken room that was needed at `place`.
    pub fn give_way(&self, place: &Path) -> bool {
        let volume = |path| room::free(path).map(|(_, volume)| volume);
        let is_in_the_way = self.is_used.get() && volume(place) == volume(&self.path);
        if is_in_the_way {
            self.remove();
        }
        is_in_the_way
    }
}

fn warn_of(problem: &str) {
    let variable = place::VARIABLE;
    tracing::warn!(
        "the download is not cached: {problem}; set {variable} to a folder, or to `off`"
    );
}

/// A checksum pins the file, whatever token the URL carries this time. The rest of the URL still
/// counts, so that a new address with the old sum is not answered with the old image.
fn key(source: &Source) -> Option<String> {
    let Location::Url(url) = &source.location else {
        return None;
    };
    let identity = match [&source.sha256, &source.sha512].map(Option::as_deref) {
        [None, None] => url.expose().to_owned(),
        sums => format!("{url} {}", sums.map(Option::unwrap_or_default).join(" ")),
    };
    Some(hex(&Sha256::digest(identity)))
}

/// Whoever can write there decides what a guest boots.
fn make_private(folder: &Path) -> io::Result<()> {
    make_directory(folder, 0o700)?;
    let about = folder.metadata()?;
    match about.uid() == geteuid().as_raw() && about.mode() & 0o022 == 0 {
        true => Ok(()),
        false => Err(io::Error::other("another user can write to it")),
    }
}

/// Removes what killed runners have left, and the entries that nobody uses.
fn sweep(folder: &Path) {
    let is_key = |it: &str| it.len() == KEY_LENGTH && it.bytes().all(|it| it.is_ascii_hexdigit());
    for path in entries(folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let drafted = name
            .strip_prefix('.')
            .and_then(|it| it.strip_suffix(".partial"));
        let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        if let Some(key) = drafted.filter(|it| is_key(it)) {
            Staging::clear_abandoned(&folder.join(key));
        } else if is_key(&name) && age().is_some_and(|age| age > KEPT_UNUSED) && is_entry(&path) {
            let _ = fs::remove_file(&path);
        }
    }
}

/// The user chooses the folder, and others name files by their checksums too.
fn is_entry(path: &Path) -> bool {
    path.is_file() && Entry::open(path).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_only_named_like_an_entry_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a".repeat(KEY_LENGTH));
        fs::write(&path, "mine").unwrap();
        let file = fs::File::open(&path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        sweep(folder.path());
        assert!(path.exists());
    }
}
