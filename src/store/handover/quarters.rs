//! A folder in the data directory for one try: the key of its stream, and the TPM's files of a
//! guest that is not ours yet.
//!
//! swtpm overwrites its state as soon as a guest is loaded, and cannot be pointed at another
//! folder later. So it is told `..`, and runs in an empty folder that is moved from here into the
//! data directory once the guest is ours.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::host::Settings;
use crate::store::data_dir::{SWTPM_LOCK_FILE, TPM_STATE_FILE, unwritable};
use crate::store::versioned::{is_id, new_id};
use crate::sys::account::{Account, as_qemu};
use crate::sys::files::{entries, make_directory};

const PREFIX: &str = "transit-";
const ANCHOR_SUFFIX: &str = "-swtpm";
const KEY_FILE: &str = "keys.psk";
/// What QEMU calls itself in the handshake.
const KEY_OWNER: &str = "qemu";

/// Removed when it is dropped.
pub struct Quarters {
    pub path: PathBuf,
    /// swtpm's working directory, wherever it is now.
    pub anchor: PathBuf,
    account: Option<Account>,
}

impl Quarters {
    pub fn create(settings: &Settings, key: Option<&str>) -> Result<Self, String> {
        let name = format!("{PREFIX}{}", new_id());
        let path = settings.data_dir.join(&name);
        let quarters = Self {
            anchor: path.join(name + ANCHOR_SUFFIX),
            account: settings.account.clone(),
            path,
        };
        // As QEMU's user, who owns the data directory and could put links in our way.
        let fill = || {
            make_directory(&quarters.anchor, 0o700)?;
            let line = key.map(|key| format!("{KEY_OWNER}:{key}\n"));
            line.map_or(Ok(()), |line| fs::write(quarters.path.join(KEY_FILE), line))
        };
        match as_qemu(settings.account.as_ref(), fill) {
            Ok(()) => Ok(quarters),
            Err(error) => Err(unwritable(&quarters.path, &error).message),
        }
    }

    /// From now on swtpm writes to the data directory. The state that is there stays: it is what
    /// the guest's last swtpm has written.
    pub fn move_tpm(&mut self, data_dir: &Path) -> Result<(), String> {
        let anchor = data_dir.join(self.anchor.file_name().unwrap_or_default());
        let (own, real) = (|name| self.path.join(name), |name| data_dir.join(name));
        let move_in = || -> io::Result<()> {
            fs::rename(&self.anchor, &anchor)?;
            let _ = fs::rename(own(SWTPM_LOCK_FILE), real(SWTPM_LOCK_FILE));
            // Only if the state was lost meanwhile.
            let _ = fs::hard_link(own(TPM_STATE_FILE), real(TPM_STATE_FILE));
            Ok(())
        };
        as_qemu(self.account.as_ref(), move_in).map_err(|it| unwritable(&anchor, &it).message)?;
        self.anchor = anchor;
        Ok(())
    }

    /// All but an anchor that has moved.
    pub fn vacate(&self) {
        let _ = fs::remove_dir_all(&self.path);
    }

    /// What killed runners have left, but for the anchor of the swtpm that runs. Under the lock.
    pub fn remove_abandoned(data_dir: &Path, own: Option<&Self>) {
        for folder in entries(data_dir).filter(|path| own.is_none_or(|it| it.anchor != *path)) {
            let name = folder.file_name().and_then(|name| name.to_str());
            let id = name
                .and_then(|name| name.strip_prefix(PREFIX))
                .unwrap_or_default();
            let _ = match id.strip_suffix(ANCHOR_SUFFIX) {
                Some(id) if is_id(id) => fs::remove_dir(&folder),
                None if is_id(id) => fs::remove_dir_all(&folder),
                _ => Ok(()),
            };
        }
    }
}

impl Drop for Quarters {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.anchor);
        self.vacate();
    }
}
