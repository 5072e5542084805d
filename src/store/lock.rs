//! The lock that admits one runner to a data directory, and makes it wait for an earlier QEMU.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

use crate::lifecycle::Occupant;
use crate::sys::files::entries;
use crate::sys::locks::{is_locked, try_lock, unlock};
use crate::text::printable;

pub(super) const LOCK_FILE: &str = "runner.lock";
/// Under `--run-as` the folder is QEMU's, which could leave a link or a pipe in a file's place.
const PLAIN_FILE: i32 = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
/// Bytes of the lock file. The runner holds one; QEMU and swtpm inherit the other, as they may
/// outlive a killed runner for a moment.
const RUNNER: Range<i64> = 0..1;
const CHILDREN: Range<i64> = 1..2;
/// Keeps others out between the holder's unlocking and the standby's locking.
const STANDBY: Range<i64> = 2..3;

pub struct Lock {
    runner: File,
    pub for_children: File,
}

impl Lock {
    /// It holds nothing yet.
    pub(super) fn open(directory: &Path) -> io::Result<Self> {
        let open = || {
            let mut options = File::options();
            options.write(true).create(true).mode(0o600);
            options
                .custom_flags(PLAIN_FILE)
                .open(directory.join(LOCK_FILE))
        };
        Ok(Self {
            runner: open()?,
            for_children: open()?,
        })
    }

    /// False if another has it, or any part of it. Then it may be tried again.
    pub fn take(&self) -> io::Result<bool> {
        if !try_lock(&self.runner, RUNNER)? {
            return Ok(false);
        }
        // Only a courtesy, so a full disk does not stop the start.
        let host = nix::unistd::gethostname().unwrap_or_default();
        let holder = format!("process {} on {}\n", std::process::id(), host.display());
        let _ = self.runner.write_all_at(holder.as_bytes(), 0);
        let _ = self.runner.set_len(holder.len() as u64);
        let is_whole = try_lock(&self.for_children, CHILDREN)?;
        if is_whole {
            unlock(&self.runner, STANDBY);
        }
        Ok(is_whole)
    }

    /// False if another standby is answering.
    pub fn stand_by(&self) -> io::Result<bool> {
        try_lock(&self.runner, STANDBY)
    }

    /// By another runner.
    pub fn is_held(&self) -> bool {
        is_locked(&self.runner, RUNNER)
    }

    pub fn has_standby(&self) -> bool {
        is_locked(&self.runner, STANDBY)
    }

    /// From now on the holder counts as a leftover, which a start waits for.
    pub fn leave(&self) {
        unlock(&self.runner, RUNNER);
    }

    /// For children that were killed, and take a while to give back their memory.
    pub fn give_up(&self) {
        unlock(&self.for_children, CHILDREN);
        self.leave();
    }
}

/// Touches nothing.
pub fn occupant(directory: &Path) -> Option<Occupant> {
    let path = directory.join(LOCK_FILE);
    let lock = File::options()
        .read(true)
        .custom_flags(PLAIN_FILE)
        .open(&path)
        .ok()?;
    // In this order, as a standby takes the second before it lets go of the first.
    if !is_locked(&lock, STANDBY) && !is_locked(&lock, RUNNER) {
        return is_locked(&lock, CHILDREN).then(|| leftover(directory));
    }
    let mut holder = Vec::new();
    let _ = lock.take(256).read_to_end(&mut holder);
    Some(Occupant::Runner(format!(
        "this VM is running already: {} is held by another runner ({}); stop that one, or use \
         another --data-dir",
        directory.display(),
        printable(holder.trim_ascii())
    )))
}

pub fn leftover(directory: &Path) -> Occupant {
    Occupant::Leftover(format!(
        "the QEMU or swtpm of an earlier run still holds {}; find it with `fuser`, and end it",
        directory.join(LOCK_FILE).display()
    ))
}

/// Kills the [`Occupant::Leftover`] as far as this process can see it, and returns the ids. Only
/// what inherited the lock is hit, not whatever else has the file open.
pub fn kill_leftovers(directory: &Path) -> Vec<i32> {
    let lock = directory.join(LOCK_FILE);
    let file_id = |path: &Path| {
        fs::metadata(path)
            .ok()
            .map(|about| (about.dev(), about.ino()))
    };
    let range = format!(" {0} {0}", CHILDREN.start);
    let is_lock = |line: &str| line.starts_with("lock:") && line.ends_with(&range);
    let holds_lock = |process: &Path| {
        entries(&process.join("fd")).any(|descriptor| {
            let info = process
                .join("fdinfo")
                .join(descriptor.file_name().unwrap_or_default());
            // By name first, as a look at another's file could hang on its storage.
            descriptor
                .read_link()
                .is_ok_and(|file| file.ends_with(LOCK_FILE))
                && file_id(&descriptor).is_some_and(|id| Some(id) == file_id(&lock))
                && fs::read_to_string(info).is_ok_and(|info| info.lines().any(is_lock))
        })
    };
    entries(Path::new("/proc"))
        .filter_map(|process| Some((process.file_name()?.to_str()?.parse().ok()?, process)))
        // Another start may have got in meanwhile, and its QEMU is no leftover.
        .filter(|(_, process)| {
            holds_lock(process) && matches!(occupant(directory), Some(Occupant::Leftover(_)))
        })
        .filter_map(|(pid, _)| kill(Pid::from_raw(pid), SIGKILL).ok().map(|()| pid))
        .collect()
}
