//! Chooses the UEFI firmware, and maps it into the machine.

use std::path::PathBuf;

use super::context::Context;
use super::device::Device;
use super::part::Part;
use super::record::Record;
use crate::spec::Firmware;

pub const VARIABLES_FILE: &str = "fw-vars.fd";
const VARIABLES_2M: u64 = 131_072;
const VARIABLES_4M: u64 = 540_672;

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
    wanted: Firmware,
    images: &'a [FirmwareImage],
    stored: Option<Variables>,
    record: &Record,
) -> Result<FirmwareChoice<'a>, String> {
    let name = wanted.name();
    let wants_4m = matches!(wanted, Firmware::Uefi4m | Firmware::Secure4m);
    let fitting = images
        .iter()
        .filter(|image| image.secure == wanted.is_secure());
    let Some(stored) = stored else {
        let image = fitting
            .filter(|image| image.variables.has_keys == wanted.is_secure())
            .filter(|image| !wants_4m || image.variables.size == VARIABLES_4M)
            .min_by_key(|image| image.variables.size != VARIABLES_2M);
        let keys = if wanted.is_secure() {
            " with Secure Boot keys enrolled"
        } else {
            ""
        };
        return image.map(|image| FirmwareChoice { image, warning: None }).ok_or_else(|| {
            format!(
                "no `{name}` firmware{keys} was found (spec.vm.firmware); install OVMF (Debian: ovmf, \
                 Fedora and Arch: edk2-ovmf), or name its folder with --firmware-dir"
            )
        });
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
        (true, false) if !record.revision().may_lack_keys && !record.had_keys => {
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
    let flash = |unit: u32| {
        Part::of("drive")
            .set("if", "pflash")
            .set("unit", unit)
            .set("format", "raw")
    };
    let variables = cx.host.data_dir.join(VARIABLES_FILE);
    vec![
        Device::built_in("flash").guest(cx.board.firmware.is_secure().then_some(protection)),
        Device::built_in("firmware").backend([
            flash(0).set("readonly", true).set("file", code.as_path()),
            flash(1).set("file", variables.as_path()),
        ]),
    ]
}
