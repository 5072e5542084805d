//! The VM's identity: UUID, UEFI variables, TPM state and the record of its machine.
//!
//! What cannot be read is an error and stays as it is: starting afresh would make another machine.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use uuid::Uuid;

use super::account::Account;
use super::files::{
    check_room, is_byte_locked, make_directory, sync_parent, try_lock_byte, write_atomically,
};
use crate::failure::Failure;
use crate::plan::{Record, VARIABLES_FILE, Variables, has_platform_key};
use crate::text::printable;

const UUID_FILE: &str = "uuid.txt";
const RECORD_FILE: &str = "machine.json";
const LOCK_FILE: &str = "runner.lock";
pub const JAVA_TEMPLATE_FILE: &str = "VM.ftl.yaml";
const TPM_STATE_FILE: &str = "tpm2-00.permall";
const SWTPM_LOCK_FILE: &str = ".lock";
const SWTPM_FILES: [&str; 4] = [
    TPM_STATE_FILE,
    "tpm2-00.volatilestate",
    "TMP2-00.permall",
    SWTPM_LOCK_FILE,
];
const LARGEST_FILE: u64 = 16 << 20;
/// For the TPM's state to grow in. It starts at under 2 KiB.
const TPM_HEADROOM: u64 = 32 << 10;
/// Under `--run-as` the folder is QEMU's, which could leave a link or a pipe in a file's place.
const PLAIN_FILE: i32 = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;

/// Of the lock file. The runner holds one; QEMU and swtpm inherit the other, as they may outlive
/// a killed runner for a moment.
const RUNNER_BYTE: i64 = 0;
const CHILDREN_BYTE: i64 = 1;

#[derive(Debug, Default, PartialEq)]
pub struct Stored {
    pub uuid: Option<Uuid>,
    pub record: Option<Record>,
    pub variables: Option<Variables>,
    pub java_template: Option<String>,
}

impl Stored {
    /// Touches nothing.
    pub fn read(directory: &Path) -> Result<Self, Failure> {
        let unusable = |name: &str, why: &dyn std::fmt::Display| {
            Failure::host(format!(
                "cannot use {}: {why}",
                directory.join(name).display()
            ))
        };
        let read = |name: &str| {
            read_if_present(&directory.join(name))
                .map_err(|error| unusable(name, &format!("{error}; check its owner and mode")))
        };
        let record = read(RECORD_FILE)?
            .map(|json| Record::parse(&json))
            .transpose();
        let record = record.map_err(|error| unusable(RECORD_FILE, &error))?;
        let uuid = read(UUID_FILE)?.map(|text| {
            let text = String::from_utf8_lossy(&text);
            Uuid::parse_str(text.lines().next().unwrap_or_default().trim()).map_err(|_| {
                unusable(
                    UUID_FILE,
                    &"it holds no UUID; restore it, or remove it to get a new one",
                )
            })
        });
        let variables = |store: Vec<u8>| Variables {
            size: store.len() as u64,
            has_keys: has_platform_key(&store),
        };
        Ok(Self {
            record,
            uuid: uuid.transpose()?,
            variables: read(VARIABLES_FILE)?.map(variables),
            java_template: read(JAVA_TEMPLATE_FILE)?
                .map(|text| String::from_utf8_lossy(&text).into()),
        })
    }
}

/// swtpm has run here, and its state is gone.
pub fn lacks_tpm_state(directory: &Path) -> bool {
    directory.join(SWTPM_LOCK_FILE).exists() && !directory.join(TPM_STATE_FILE).exists()
}

/// swtpm would put a new TPM in place of a link whose volume is not mounted yet.
pub fn check_tpm_link(directory: &Path) -> Result<(), String> {
    let state = directory.join(TPM_STATE_FILE);
    if state.is_symlink() && !state.exists() {
        return Err(format!(
            "{} is a link to something that does not exist; put the TPM's state in its place",
            state.display()
        ));
    }
    Ok(())
}

fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let file = match File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)
    {
        // A link to a volume that is not mounted yet is not a missing file.
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
            return Ok(None);
        }
        file => file?,
    };
    let mut content = Vec::with_capacity(
        file.metadata()?
            .len()
            .min(LARGEST_FILE)
            .try_into()
            .unwrap_or(0),
    );
    file.take(LARGEST_FILE).read_to_end(&mut content)?;
    Ok(Some(content))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Occupant {
    Nobody,
    /// The message says which.
    Runner(String),
    /// The QEMU or swtpm of a runner that was killed.
    Leftover,
}

/// Touches nothing.
pub fn occupant(directory: &Path) -> Occupant {
    let mut options = File::options();
    options.read(true).custom_flags(PLAIN_FILE);
    let Ok(lock) = options.open(directory.join(LOCK_FILE)) else {
        return Occupant::Nobody;
    };
    if is_byte_locked(&lock, RUNNER_BYTE) {
        let mut holder = Vec::new();
        let _ = lock.take(256).read_to_end(&mut holder);
        Occupant::Runner(format!(
            "this VM is running already: {} is held by another runner ({}); stop that one, or use \
             another --data-dir",
            directory.display(),
            printable(holder.trim_ascii())
        ))
    } else if is_byte_locked(&lock, CHILDREN_BYTE) {
        Occupant::Leftover
    } else {
        Occupant::Nobody
    }
}

/// Kills the [`Occupant::Leftover`] as far as this process can see it, and returns the ids. Only
/// what inherited the lock is hit, not whatever else has the file open.
pub fn kill_leftovers(directory: &Path) -> Vec<i32> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let lock = directory.join(LOCK_FILE);
    let file_id = |path: &Path| {
        fs::metadata(path)
            .ok()
            .map(|about| (about.dev(), about.ino()))
    };
    let range = format!(" {CHILDREN_BYTE} {CHILDREN_BYTE}");
    let is_lock = |line: &str| line.starts_with("lock:") && line.ends_with(&range);
    let holds_lock = |process: &Path| {
        entries(&process.join("fd")).any(|descriptor| {
            let info = process.join("fdinfo").join(descriptor.file_name());
            // By name first, as a look at another's file could hang on its storage.
            fs::read_link(descriptor.path()).is_ok_and(|file| file.ends_with(LOCK_FILE))
                && file_id(&descriptor.path()).is_some_and(|id| Some(id) == file_id(&lock))
                && fs::read_to_string(info).is_ok_and(|info| info.lines().any(is_lock))
        })
    };
    entries(Path::new("/proc"))
        .filter_map(|process| Some((process.file_name().to_str()?.parse().ok()?, process.path())))
        // Another start may have got in meanwhile, and its QEMU is no leftover.
        .filter(|(_, process)| holds_lock(process) && occupant(directory) == Occupant::Leftover)
        .filter_map(|(pid, _)| kill(Pid::from_raw(pid), SIGKILL).ok().map(|()| pid))
        .collect()
}

/// Locked for as long as it lives.
pub struct DataDir {
    pub path: PathBuf,
    _runner_lock: File,
    children_lock: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> Result<Self, Failure> {
        let lock = |byte: i64| -> io::Result<Option<File>> {
            let mut options = File::options();
            options
                .write(true)
                .create(true)
                .mode(0o600)
                .custom_flags(PLAIN_FILE);
            let file = options.open(path.join(LOCK_FILE))?;
            Ok(try_lock_byte(&file, byte)?.then_some(file))
        };
        // The user of `--run-as` must be able to pass through the parents.
        let made = make_directory(path, 0o711)
            .and_then(|made| if made { sync_parent(path) } else { Ok(()) });
        let locks = made.and_then(|()| Ok(lock(RUNNER_BYTE)?.zip(lock(CHILDREN_BYTE)?)));
        let Some((runner_lock, children_lock)) = locks.map_err(|error| unwritable(path, &error))?
        else {
            return Err(match occupant(path) {
                Occupant::Runner(message) => Failure::host(message),
                _ => left_over(path),
            });
        };
        // Only a courtesy, so a full disk does not stop the start.
        let host = nix::unistd::gethostname().unwrap_or_default();
        let holder = format!("process {} on {}\n", std::process::id(), host.display());
        let _ = runner_lock.write_all_at(holder.as_bytes(), 0);
        let _ = runner_lock.set_len(holder.len() as u64);
        Ok(Self {
            path: path.to_owned(),
            _runner_lock: runner_lock,
            children_lock,
        })
    }

    pub fn children_lock(&self) -> BorrowedFd<'_> {
        self.children_lock.as_fd()
    }

    pub fn create_uuid(&self) -> Result<Uuid, Failure> {
        let uuid = Uuid::new_v4();
        self.write(UUID_FILE, format!("{uuid}\n").as_bytes())
            .map(|()| uuid)
    }

    pub fn create_variables(&self, template: &Path) -> Result<(), Failure> {
        let content = fs::read(template).map_err(|error| {
            Failure::host(format!("cannot read {}: {error}", template.display()))
        })?;
        self.write(VARIABLES_FILE, &content)
    }

    pub fn write_record(&self, record: &Record) -> Result<(), Failure> {
        self.write(RECORD_FILE, record.to_json().as_bytes())
    }

    /// swtpm saves by writing a copy. Without room it starts all the same, and a new TPM then
    /// runs with seeds that the next start will not have.
    pub fn check_room_for_tpm(&self) -> Result<(), Failure> {
        let state = self.path.join(TPM_STATE_FILE);
        let size = fs::metadata(&state).map_or(0, |about| about.len().min(LARGEST_FILE));
        check_room(&self.path, size + TPM_HEADROOM).map_err(|error| unwritable(&state, &error))
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<(), Failure> {
        let path = self.path.join(name);
        write_atomically(&path, content).map_err(|error| unwritable(&path, &error))
    }

    /// What QEMU and swtpm write. swtpm replaces its state by renaming, so it needs the folder.
    pub fn give_to(&self, account: &Account) -> Result<(), Failure> {
        let files = SWTPM_FILES
            .iter()
            .chain([&VARIABLES_FILE])
            .map(|name| self.path.join(name));
        files
            .chain([self.path.join(".")])
            .try_for_each(|path| account.give(&path))
    }
}

pub fn unwritable(path: &Path, error: &io::Error) -> Failure {
    let remedy = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "make room on that volume",
        _ => "check its owner and mode, or choose another --data-dir",
    };
    Failure::host(format!(
        "cannot write {}: {error}; {remedy}",
        path.display()
    ))
}

pub fn left_over(directory: &Path) -> Failure {
    Failure::host(format!(
        "the QEMU or swtpm of an earlier run still holds {}; find it with `fuser`, and end it",
        directory.join(LOCK_FILE).display()
    ))
}
