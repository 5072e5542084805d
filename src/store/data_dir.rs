//! The VM's identity: UUID, UEFI variables, TPM state and the record of its machine.
//!
//! What cannot be read is an error and stays as it is: starting afresh would make another machine.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::lock::{LOCK_FILE, Lock};
use crate::api::Failure;
use crate::host::firmware::read_template;
use crate::lifecycle::Kept;
use crate::machine::firmware::{VARIABLES_FILE, Variables};
use crate::machine::record::Record;
use crate::machine::variables::has_platform_key;
use crate::spec::{Firmware, VmSpec};
use crate::sys::account::Account;
use crate::sys::files::{Replacement, check_room, make_directory, sync_parent, write_atomically};

pub const UUID_FILE: &str = "uuid.txt";
pub const RECORD_FILE: &str = "machine.json";
/// Empty, and there from the first write to a new directory until it has its record.
pub(super) const UNFINISHED_FILE: &str = "first-start";
pub const JAVA_TEMPLATE_FILE: &str = "VM.ftl.yaml";
pub const TPM_STATE_FILE: &str = "tpm2-00.permall";
pub(super) const SWTPM_LOCK_FILE: &str = ".lock";
pub(super) const SWTPM_FILES: [&str; 4] = [
    TPM_STATE_FILE,
    "tpm2-00.volatilestate",
    "TMP2-00.permall",
    SWTPM_LOCK_FILE,
];
const LARGEST_FILE: u64 = 16 << 20;
/// For the TPM's state to grow in. It starts at under 2 KiB.
pub(super) const TPM_HEADROOM: u64 = 32 << 10;

#[derive(Debug, Default, PartialEq)]
pub struct Stored {
    pub uuid: Option<Uuid>,
    pub record: Option<Record>,
    pub variables: Option<Variables>,
    pub java_template: Option<String>,
    /// All that is here comes from first starts that failed before the guest ran.
    pub is_unfinished: bool,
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
            is_unfinished: directory.join(UNFINISHED_FILE).exists(),
        })
    }
}

/// The files that make a directory's VM what it is, by name. Touches nothing.
pub fn identity_files(
    directory: &Path,
    with_tpm: bool,
) -> Result<Vec<(&'static str, Vec<u8>)>, Failure> {
    let names = [
        UUID_FILE,
        RECORD_FILE,
        VARIABLES_FILE,
        JAVA_TEMPLATE_FILE,
        UNFINISHED_FILE,
    ];
    let tpm = SWTPM_FILES.into_iter().filter(|_| with_tpm);
    let mut files = Vec::new();
    for name in names.into_iter().chain(tpm) {
        let path = directory.join(name);
        let content = read_if_present(&path).map_err(|error| {
            Failure::host(format!(
                "cannot copy {}: {error}; check its owner and mode",
                path.display()
            ))
        })?;
        files.extend(content.map(|content| (name, content)));
    }
    Ok(files)
}

/// What is there for as long as a VM with this spec runs.
pub fn kept_files(directory: &Path, spec: &VmSpec) -> Vec<Kept> {
    let open = |name| Kept::OpenData(directory.join(name));
    let replaced = |name| Kept::Data(directory.join(name));
    let files = [
        spec.use_tpm.then(|| replaced(TPM_STATE_FILE)),
        (spec.firmware != Firmware::Bios).then(|| open(VARIABLES_FILE)),
        spec.machine_uuid.is_none().then(|| replaced(UUID_FILE)),
        Some(replaced(RECORD_FILE)),
        Some(open(LOCK_FILE)),
    ];
    files.into_iter().flatten().collect()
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

pub fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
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
    let mut content = Vec::new();
    file.take(LARGEST_FILE).read_to_end(&mut content)?;
    Ok(Some(content))
}

/// Locked for as long as it lives.
pub struct DataDir {
    pub path: PathBuf,
    pub lock: Lock,
}

impl DataDir {
    /// `None` if another has it.
    pub fn lock(path: &Path) -> Result<Option<Self>, Failure> {
        Self::open(path, Lock::take)
    }

    /// `None` if another standby is at work.
    pub fn stand_by(path: &Path) -> Result<Option<Self>, Failure> {
        Self::open(path, Lock::stand_by)
    }

    fn open(path: &Path, take: fn(&Lock) -> io::Result<bool>) -> Result<Option<Self>, Failure> {
        let lock = || {
            // The user of `--run-as` must be able to pass through the parents.
            if make_directory(path, 0o711)? {
                sync_parent(path)?;
            }
            let lock = Lock::open(path)?;
            Ok(take(&lock)?.then_some(lock))
        };
        let lock = lock().map_err(|error| unwritable(path, &error))?;
        Ok(lock.map(|lock| Self {
            path: path.to_owned(),
            lock,
        }))
    }

    /// For a temporary directory, so nothing is synced.
    pub fn fill(&self, files: Vec<(&str, Vec<u8>)>) -> Result<(), Failure> {
        files.into_iter().try_for_each(|(name, content)| {
            let path = self.path.join(name);
            fs::write(&path, content).map_err(|error| unwritable(&path, &error))
        })
    }

    /// It only spares the next start a false warning, so it may fail.
    pub fn mark_unfinished(&self) {
        let _ = File::create_new(self.path.join(UNFINISHED_FILE));
    }

    pub fn mark_finished(&self) {
        let _ = fs::remove_file(self.path.join(UNFINISHED_FILE));
    }

    pub fn create_uuid(&self) -> Result<Uuid, Failure> {
        let uuid = Uuid::new_v4();
        self.write(UUID_FILE, format!("{uuid}\n").as_bytes())
            .map(|()| uuid)
    }

    pub fn create_variables(&self, template: &Path) -> Result<(), Failure> {
        let content = read_template(template).map_err(|error| {
            Failure::host(format!("cannot read {}: {error}", template.display()))
        })?;
        self.write(VARIABLES_FILE, &content)
    }

    pub fn write_record(&self, record: &Record) -> Result<(), Failure> {
        self.write(RECORD_FILE, record.to_json().as_bytes())
    }

    /// An error means that the record is as it was. Otherwise it returns any doubt.
    pub fn commit_record(&self, record: &Record) -> Result<Option<String>, String> {
        let path = self.path.join(RECORD_FILE);
        let failed = |error| unwritable(&path, &error).message;
        let draft = Replacement::write(&path, "", record.to_json().as_bytes());
        Ok(draft.map_err(failed)?.publish().err().map(failed))
    }

    /// swtpm saves by writing a copy. Without room it starts all the same, and a new TPM then
    /// runs with seeds that the next start will not have.
    pub fn check_room_for_tpm(&self) -> Result<(), Failure> {
        let state = self.path.join(TPM_STATE_FILE);
        let size = fs::metadata(&state).map_or(0, |about| about.len().min(LARGEST_FILE));
        check_room(&self.path, size + TPM_HEADROOM).map_err(|error| unwritable(&state, &error))
    }

    /// swtpm sets the mode of its state when it loads it, which only the owner may. So a state
    /// that is ours by its group alone, as `fsGroup` leaves it, is replaced by a copy.
    pub fn adopt_tpm_state(&self) -> Result<(), Failure> {
        let (state, user) = (self.path.join(TPM_STATE_FILE), nix::unistd::geteuid());
        let is_foreign = |it: fs::Metadata| it.is_file() && it.uid() != user.as_raw();
        if user.is_root() || !state.symlink_metadata().is_ok_and(is_foreign) {
            return Ok(());
        }
        let content = fs::read(&state).map_err(|error| unwritable(&state, &error))?;
        self.write(TPM_STATE_FILE, &content)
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
