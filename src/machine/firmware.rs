//! Chooses the UEFI firmware, and maps it into the machine.

use std::path::{Path, PathBuf};

use super::context::Context;
use super::device::Device;
use super::part::Part;
use super::record::Record;
use super::variables::trusts;
use crate::spec::{Firmware, VmSpec};

pub const VARIABLES_FILE: &str = "fw-vars.fd";
const VARIABLES_2M: u64 = 131_072;
const VARIABLES_4M: u64 = 540_672;
/// They sign Windows and Linux's shim, in place of those of 2011.
const CERTIFICATES_OF_2023: [&str; 2] = ["Windows UEFI CA 2023", "Microsoft UEFI CA 2023"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variables {
    pub size: u64,
    pub has_keys: bool,
}

/// Firmware code, and the variables that a new VM starts with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirmwareImage {
    pub code: PathBuf,
    /// The code enforces Secure Boot, and needs SMM for that.
    pub secure: bool,
    pub template: PathBuf,
    pub variables: Variables,
}

#[derive(Debug, PartialEq, Eq)]
pub struct FirmwareChoice<'a> {
    pub image: &'a FirmwareImage,
    pub warning: Option<String>,
}

/// `images` are in order of preference. `stored` describes the VM's own variables, if it has any.
pub fn choose<'a>(
    spec: &VmSpec,
    images: &'a [FirmwareImage],
    stored: Option<Variables>,
    record: &Record,
) -> Result<FirmwareChoice<'a>, String> {
    let (wanted, name) = (spec.firmware, spec.firmware.name());
    let revision = record.revision_after(spec.hardware_revision);
    // The Java runner takes 2M code for these names, and its manager's VMs may go back to it.
    let preferred = match revision.prefers_4m_firmware && !spec.directories.data_in_home {
        true => VARIABLES_4M,
        false => VARIABLES_2M,
    };
    let wants_4m = matches!(wanted, Firmware::Uefi4m | Firmware::Secure4m);
    let fitting = images
        .iter()
        .filter(|image| image.secure == wanted.is_secure());
    let Some(stored) = stored else {
        let sized = fitting.filter(|image| !wants_4m || image.variables.size == VARIABLES_4M);
        let image = (sized.clone())
            .filter(|image| image.variables.has_keys == wanted.is_secure())
            .min_by_key(|image| image.variables.size != preferred);
        let without_keys = sized.max_by_key(|image| image.variables.size);
        let warning = None;
        return (image.map(|image| FirmwareChoice { image, warning }))
            .ok_or_else(|| none_for_a_new_vm(name, without_keys));
    };

    // Code and variables of different sizes hang, or boot and never save.
    let size = size_name(stored.size);
    let image = fitting
        .into_iter()
        .find(|image| image.variables.size == stored.size);
    let image = image.ok_or_else(|| {
        format!(
            "this VM's {VARIABLES_FILE} is {size}, and no `{name}` firmware of that size was found; \
             install one (Debian 12's ovmf has 2M and 4M) or name its folder with --firmware-dir. \
             The file was left alone"
        )
    })?;
    let warning = match (wanted.is_secure(), stored.has_keys) {
        (true, false) if !revision.may_lack_keys && !record.had_keys => {
            return Err(format!(
                "firmware `{name}` (spec.vm.firmware) would not enforce Secure Boot, as this VM's \
                 {VARIABLES_FILE} has no keys; go back to `uefi`, or move that file out of the data \
                 directory to start with fresh variables, which loses the boot entries"
            ));
        }
        (true, false) => Some(format!(
            "Secure Boot is NOT enforced: this VM's {VARIABLES_FILE} has no keys; enrol some in the \
             guest, or move that file away to start with fresh variables"
        )),
        (false, true) => Some(format!(
            "this VM's {VARIABLES_FILE} has Secure Boot keys, which firmware `{name}` does not \
             protect or enforce; use `secure` for that"
        )),
        _ if wants_4m && stored.size != VARIABLES_4M => Some(format!(
            "firmware is `{name}`, but this VM's {VARIABLES_FILE} is {size}; keeping it, with code of its size"
        )),
        _ => None,
    };
    Ok(FirmwareChoice { image, warning })
}

fn none_for_a_new_vm(name: &str, without_keys: Option<&FirmwareImage>) -> String {
    match without_keys {
        Some(image) => format!(
            "this host has `{name}` firmware (spec.vm.firmware), but no variables with Secure Boot \
             keys; install virt-firmware, and in this VM's data directory run `virt-fw-vars --input \
             {} --output {VARIABLES_FILE} --enroll-redhat --secure-boot`, which enrols Microsoft's. \
             Or name a folder that has such variables with --firmware-dir, or use `firmware: uefi`",
            image.template.display()
        ),
        None => format!(
            "no `{name}` firmware was found (spec.vm.firmware); install OVMF (Debian and Alpine: \
             ovmf, Fedora and Arch: edk2-ovmf, openSUSE: qemu-ovmf-x86_64), or name its folder with \
             --firmware-dir"
        ),
    }
}

/// A warning for variables with keys, if they would refuse a current boot loader.
pub fn lacking_certificates(store: &[u8], path: &Path) -> Option<String> {
    let mut lacking = CERTIFICATES_OF_2023.to_vec();
    lacking.retain(|name| !trusts(store, name));
    (!lacking.is_empty()).then(|| {
        format!(
            "the variables in {} lack `{}`, so Secure Boot refuses a loader that has only that \
             signature; use a newer OVMF for a new VM, or add what is lacking to the stopped VM's \
             {VARIABLES_FILE} with `virt-fw-vars --add-db` (suspend BitLocker first)",
            path.display(),
            lacking.join("` and `")
        )
    })
}

/// Of a distribution's firmware file. A VM's own variables are always raw.
pub fn is_qcow2(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == "qcow2")
}

fn size_name(size: u64) -> String {
    match size {
        VARIABLES_2M => "for 2M firmware".into(),
        VARIABLES_4M => "for 4M firmware".into(),
        _ => format!("{size} bytes long"),
    }
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let Some(code) = &cx.host.firmware_code else {
        return Vec::new();
    };
    // Only code in SMM may write the variables.
    let protection = Part::of("global")
        .set("driver", "cfi.pflash01")
        .set("property", "secure")
        .set("value", true);
    let flash = |unit: u32, format: &str| {
        Part::of("drive")
            .set("if", "pflash")
            .set("unit", unit)
            .set("format", format)
    };
    let code_format = if is_qcow2(code) { "qcow2" } else { "raw" };
    let variables = cx.host.data_dir.join(VARIABLES_FILE);
    vec![
        Device::built_in("flash").guest(cx.board.firmware.is_secure().then_some(protection)),
        Device::built_in("firmware").backend([
            flash(0, code_format)
                .set("readonly", true)
                .set("file", code.as_path()),
            flash(1, "raw").set("file", variables.as_path()),
        ]),
    ]
}
