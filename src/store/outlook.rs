//! Whether a start will be able to use the files of the data directory. It touches nothing.

use std::fs;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, eaccess, geteuid};

use super::data_dir::{
    RECORD_FILE, SWTPM_LOCK_FILE, TPM_HEADROOM, TPM_STATE_FILE, UUID_FILE, unwritable,
};
use super::lock::LOCK_FILE;
use crate::host::{Findings, Look};
use crate::machine::firmware::VARIABLES_FILE;
use crate::spec::Firmware;

/// What is written in place, and so must be a file that is open to us.
pub fn check_files(look: &mut Look) {
    let (has_tpm, has_uefi) = (look.spec.use_tpm, look.spec.firmware != Firmware::Bios);
    for (name, is_used, access) in [
        (LOCK_FILE, true, AccessFlags::W_OK),
        (VARIABLES_FILE, has_uefi, AccessFlags::W_OK),
        (SWTPM_LOCK_FILE, has_tpm, AccessFlags::W_OK),
        (TPM_STATE_FILE, has_tpm, AccessFlags::R_OK),
    ] {
        let path = look.settings.data_dir.join(name);
        let problem = match is_used.then(|| path.metadata()) {
            Some(Ok(about)) if about.is_file() => eaccess(&path, access).err().map(Into::into),
            Some(Ok(_)) => Some(io::Error::other("it is not a regular file")),
            _ => None,
        };
        if let Some(error) = problem {
            look.findings
                .fail("data", unwritable(&path, &error).message);
        }
    }
}

/// What a start has yet to write.
pub struct Writes {
    pub uuid: bool,
    /// Their size.
    pub variables: Option<u64>,
    pub tpm: bool,
    pub record: bool,
}

/// For `doctor`. A start finds out by writing, which also sees a quota.
pub fn check_room(directory: &Path, writes: &Writes, findings: &mut Findings) {
    let volume = directory.ancestors().find_map(|path| statvfs(path).ok());
    // Some file systems count nothing.
    let Some(volume) = volume.filter(|volume| volume.blocks() > 0) else {
        return;
    };
    let mut blocks = if geteuid().is_root() {
        volume.blocks_free()
    } else {
        volume.blocks_available()
    };
    let mut inodes = (volume.files() > 0).then(|| volume.files_available());
    let tpm_state = fs::metadata(directory.join(TPM_STATE_FILE)).map_or(0, |about| about.len());
    let is_new = !directory.join(LOCK_FILE).exists();
    for (name, bytes) in [
        (LOCK_FILE, is_new.then_some(1)),
        (UUID_FILE, writes.uuid.then_some(1)),
        (VARIABLES_FILE, writes.variables),
        (
            TPM_STATE_FILE,
            writes.tpm.then_some(tpm_state + TPM_HEADROOM),
        ),
        (RECORD_FILE, writes.record.then_some(1)),
    ] {
        let Some(bytes) = bytes else { continue };
        let needed = bytes.div_ceil(volume.fragment_size().max(1));
        // The lock works without its content.
        if inodes == Some(0) || (needed > blocks && name != LOCK_FILE) {
            let failure = unwritable(&directory.join(name), &Errno::ENOSPC.into());
            return findings.fail("data", failure.message);
        }
        // The TPM's room is only tried, and then free again.
        if name != TPM_STATE_FILE {
            blocks = blocks.saturating_sub(needed);
            inodes = inodes.map(|inodes| inodes - 1);
        }
    }
}
