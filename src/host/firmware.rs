//! Finds UEFI firmware: by QEMU's descriptors (`docs/interop/firmware.json`), then by known names.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::machine::firmware::{FirmwareImage, Variables};
use crate::machine::variables::has_platform_key;
use crate::sys::files::{directory_variable, entries};

/// Of Debian, Fedora and Arch.
const KNOWN_FOLDERS: [&str; 4] = [
    "/usr/share/OVMF",
    "/usr/share/edk2/ovmf",
    "/usr/share/edk2/ovmf-4m",
    "/usr/share/edk2/x64",
];
/// Code and variables. Code whose name has `secboot` enforces Secure Boot.
const KNOWN_FILES: [(&str, &str); 9] = [
    ("OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.ms.fd"),
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.secboot.fd"),
    ("OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.ms.fd"),
    // These have no keys, but their code serves a VM that has its own.
    ("OVMF_CODE.secboot.fd", "OVMF_VARS.fd"),
    ("OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.fd"),
    ("OVMF_CODE.secboot.4m.fd", "OVMF_VARS.4m.fd"),
];

/// The images with or without Secure Boot, best first. `folder` replaces the whole search.
pub fn find(folder: Option<&Path>, secure: bool) -> Vec<FirmwareImage> {
    let (descriptor_folders, known_folders) = match folder {
        Some(folder) => (vec![folder.to_owned()], vec![folder]),
        None => (descriptor_folders(), KNOWN_FOLDERS.map(Path::new).into()),
    };
    let known = known_folders.into_iter().flat_map(|folder| {
        KNOWN_FILES.map(|(code, template)| {
            (
                folder.join(code),
                folder.join(template),
                code.contains("secboot"),
            )
        })
    });
    (described(&descriptor_folders).into_iter().chain(known))
        .filter(|(code, _, enforces)| *enforces == secure && code.is_file())
        .filter_map(|(code, template, _)| {
            let size = fs::metadata(&template).ok()?.len();
            let has_keys = secure && has_platform_key(&fs::read(&template).ok()?);
            Some(FirmwareImage {
                code,
                secure,
                template,
                variables: Variables { size, has_keys },
            })
        })
        .collect()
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
    let raw_file = |role: &str| {
        let file = &descriptor["mapping"][role];
        file["filename"]
            .as_str()
            .filter(|_| file["format"] == "raw")
            .map(PathBuf::from)
    };
    // Without SMM, the guest could rewrite the keys.
    let secure = has("features", "secure-boot") && has("features", "requires-smm");
    let plain = !has("features", "requires-smm") && !has("features", "enrolled-keys");
    let fits = for_q35 && has("interface-types", "uefi") && (secure || plain);
    fits.then_some((raw_file("executable")?, raw_file("nvram-template")?, secure))
}
