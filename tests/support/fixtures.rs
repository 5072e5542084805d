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

/// A file for QEMU's `-readconfig` that boots the guest's kernel under BIOS. Nothing is compressed,
/// as an emulated CPU unpacks slowly.
pub fn direct_boot(folder: &Path) -> String {
    // With `-initrd`, QEMU would put it over the ACPI tables of a machine with a TPM. Linux
    // does not reserve the place that `initrdmem` names, so `memmap` does.
    const ADDRESS: u64 = 128 << 20;
    // Copies, as the fixtures may be closed to QEMU's user.
    let [kernel, initrd] = ["vmlinux", "initrd.cpio"].map(|name| {
        let copy = folder.join(format!(".{name}"));
        let original = fixture(&format!("guest/{name}"), "scripts/build-guest");
        std::fs::copy(original.unwrap(), &copy).unwrap();
        copy.display().to_string()
    });
    let (options, size) = (
        kernel_options(),
        Path::new(&initrd).metadata().unwrap().len(),
    );
    format!(
        r#"[machine]
        kernel = "{kernel}"
        append = "{options} initrdmem={ADDRESS},{size} memmap={size}${ADDRESS}"
[device]
        driver = "loader"
        file = "{initrd}"
        addr = "{ADDRESS}"
        force-raw = "on"
"#
    )
}

pub fn kernel_options() -> &'static str {
    let loader = include_str!("../guest/syslinux.cfg");
    loader.split_once("APPEND").unwrap().1.trim()
}

/// For `--qemu`: version 10 or newer.
pub fn qemu10() -> Result<String, Lack> {
    fixture("qemu10/qemu-system-x86_64", "scripts/unpack-qemu10")
}

/// For `--passt` or `--virtiofsd`: the one that the image has.
pub fn helper(name: &str) -> Result<String, Lack> {
    fixture(&format!("helpers/{name}"), "scripts/unpack-helpers")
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
