//! What the scripts have built, and the QEMUs to test with.

use std::env;
use std::path::{Path, PathBuf};

use super::run;
use super::skip::Lack;

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const VMRUNNER: &str = env!("CARGO_BIN_EXE_vmrunner");

/// A file among the fixtures, and the script that makes it.
pub fn fixture(name: &str, script: &str) -> Result<String, Lack> {
    let folder = env::var_os("VMRUNNER_TEST_FIXTURES")
        .map_or_else(|| Path::new(PROJECT).join("target/fixtures"), PathBuf::from);
    let path = folder.join(name).display().to_string();
    if Path::new(&path).exists() {
        Ok(path)
    } else {
        Err(format!("needs {path}, which {script} makes"))
    }
}

pub fn guest() -> Result<String, Lack> {
    fixture("guest/guest.raw", "scripts/build-guest")
}

/// For `--qemu`: version 10 or newer.
pub fn qemu10() -> Result<String, Lack> {
    fixture("qemu10/qemu-system-x86_64", "scripts/unpack-qemu10")
}

pub fn system_qemu_major() -> u32 {
    let banner = run(&["qemu-system-x86_64", "--version"]);
    let version = banner.split_whitespace().nth(3).unwrap();
    version.split('.').next().unwrap().parse().unwrap()
}

/// `tcg`, unless `VMRUNNER_TEST_ACCEL` says `kvm`.
pub fn accelerator() -> String {
    env::var("VMRUNNER_TEST_ACCEL").unwrap_or_else(|_| "tcg".to_owned())
}

pub fn under_kvm() -> bool {
    accelerator() == "kvm"
}

/// Whether a tap's packets should bypass QEMU.
pub fn has_vhost() -> bool {
    under_kvm() && Path::new("/dev/vhost-net").exists()
}
