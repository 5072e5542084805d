//! Finds UEFI firmware: by QEMU's descriptors (`docs/interop/firmware.json`), then by known names.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::qcow2;
use crate::machine::firmware::{FirmwareImage, Variables, is_qcow2};
use crate::machine::variables::has_platform_key;
use crate::sys::files::{directory_variable, entries};

const KNOWN_FOLDERS: [&str; 9] = [
    // Debian and Alpine, Fedora, Arch
    "/usr/share/OVMF",
    "/usr/share/edk2/ovmf",
    "/usr/share/edk2/ovmf-4m",
    "/usr/share/edk2/x64",
    // Gentoo, NixOS
    "/usr/share/edk2-ovmf",
    "/run/libvirt/nix-ovmf",
    "/run/current-system/sw/share/qemu",
    // openSUSE, and the firmware that comes with QEMU
    "/usr/share/qemu",
    "/usr/local/share/qemu",
];
/// Code whose name has one of these enforces Secure Boot.
const SECURE_MARKS: [&str; 3] = ["secboot", "-smm-", "-secure-"];
/// Code and variables.
const KNOWN_FILES: [(&str, &str); 16] = [
    ("OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.ms.fd"),
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.secboot.fd"),
    ("OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.ms.fd"),
    ("OVMF_CODE_4M.qcow2", "OVMF_VARS_4M.qcow2"),
    ("OVMF_CODE_4M.secboot.qcow2", "OVMF_VARS_4M.secboot.qcow2"),
    ("ovmf-x86_64-code.bin", "ovmf-x86_64-vars.bin"),
    ("ovmf-x86_64-4m-code.bin", "ovmf-x86_64-4m-vars.bin"),
    ("ovmf-x86_64-smm-ms-code.bin", "ovmf-x86_64-smm-ms-vars.bin"),
    ("edk2-x86_64-code.fd", "edk2-i386-vars.fd"),
    // These have no keys, but their code serves a VM that has its own.
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.fd"),
    ("OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.fd"),
    ("OVMF_CODE.secboot.4m.fd", "OVMF_VARS.4m.fd"),
    ("edk2-x86_64-secure-code.fd", "edk2-i386-vars.fd"),
];

/// The images with or without Secure Boot, best first. `folder` replaces the whole search.
pub fn find(folder: Option<&Path>, secure: bool) -> Vec<FirmwareImage> {
    let (descriptor_folders, known_folders) = match folder {
        Some(folder) => (vec![folder.to_owned()], vec![folder]),
        None => (descriptor_folders(), KNOWN_FOLDERS.map(Path::new).into()),
    };
    let known = known_folders
        .into_iter()
        .filter(|it| it.is_dir())
        .flat_map(|folder| {
            KNOWN_FILES.map(|(code, template)| {
                (
                    folder.join(code),
                    folder.join(template),
                    SECURE_MARKS.iter().any(|mark| code.contains(mark)),
                )
            })
        });
    let mut images: Vec<_> = (described(&descriptor_folders).into_iter().chain(known))
        .filter(|(code, _, enforces)| *enforces == secure && code.is_file())
        .filter_map(|(code, template, _)| {
            let variables = if secure || is_qcow2(&template) {
                let store = read_template(&template).ok()?;
                Variables {
                    size: store.len() as u64,
                    has_keys: secure && has_platform_key(&store),
                }
            } else {
                Variables {
                    size: fs::metadata(&template).ok()?.len(),
                    has_keys: false,
                }
            };
            Some(FirmwareImage {
                code,
                secure,
                template,
                variables,
            })
        })
        .collect();
    // A VM that runs on raw code stays on it: other code changes what its TPM measures.
    images.sort_by_key(|image| is_qcow2(&image.code));
    images
}

/// The variables as the guest sees them.
pub fn read_template(path: &Path) -> io::Result<Vec<u8>> {
    let content = fs::read(path)?;
    if !is_qcow2(path) {
        return Ok(content);
    }
    qcow2::unpack(&content).ok_or_else(|| io::Error::other("it is no plain qcow2 image"))
}

fn descriptor_folders() -> Vec<PathBuf> {
    let config = directory_variable("XDG_CONFIG_HOME")
        .or_else(|| Some(std::env::home_dir()?.join(".config")));
    let roots = [PathBuf::from("/usr/share"), PathBuf::from("/etc")]
        .into_iter()
        .chain(config);
    roots.map(|root| root.join("qemu/firmware")).collect()
}

/// Descriptors count in the order of their names, and a later folder's replaces an earlier one's.
fn described(folders: &[PathBuf]) -> Vec<(PathBuf, PathBuf, bool)> {
    let files = folders.iter().flat_map(|folder| entries(folder));
    let files: BTreeMap<_, _> = files
        .map(|path| (path.file_name().map(ToOwned::to_owned), path))
        .collect();
    (files.values())
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "json")
        })
        .filter_map(|path| usable(&serde_json::from_slice(&fs::read(path).ok()?).ok()?))
        .collect()
}

fn usable(descriptor: &Value) -> Option<(PathBuf, PathBuf, bool)> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let has = |list: &str, item: &str| items(&descriptor[list]).any(|other| other == item);
    let for_q35 = items(&descriptor["targets"]).any(|target| {
        let mut machines = items(&target["machines"]).filter_map(Value::as_str);
        target["architecture"] == "x86_64" && machines.any(|name| name.starts_with("pc-q35-"))
    });
    let file = |role: &str| {
        let file = &descriptor["mapping"][role];
        let path = PathBuf::from(file["filename"].as_str()?);
        let format = if is_qcow2(&path) { "qcow2" } else { "raw" };
        (file["format"] == format).then_some(path)
    };
    // Without SMM, the guest could rewrite the keys.
    let secure = has("features", "secure-boot") && has("features", "requires-smm");
    let plain = !has("features", "requires-smm") && !has("features", "enrolled-keys");
    let fits = for_q35 && has("interface-types", "uefi") && (secure || plain);
    fits.then_some((file("executable")?, file("nvram-template")?, secure))
}
