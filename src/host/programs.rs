//! Finds QEMU and swtpm, and for `doctor` also tries them.

use std::path::{Path, PathBuf};

use super::findings::Findings;
use super::look::Look;
use crate::spec::{Location, VmSpec};
use crate::sys::spawn::{Helper, find_program};

const OLDEST_QEMU: (u32, u32) = (7, 2);

pub fn qemu(look: &mut Look) -> PathBuf {
    let packages = "Debian: qemu-system-x86, Fedora: qemu-kvm, Arch: qemu-desktop";
    find("qemu", &look.settings.qemu, packages, &mut look.findings)
}

pub fn swtpm(look: &mut Look) -> PathBuf {
    let name = &look.settings.swtpm;
    if !look.spec.use_tpm {
        return name.clone();
    }
    find(
        "swtpm",
        name,
        "spec.vm.useTpm needs the package swtpm",
        &mut look.findings,
    )
}

fn find(subject: &'static str, name: &Path, packages: &str, findings: &mut Findings) -> PathBuf {
    find_program(name).unwrap_or_else(|| {
        let name = name.display();
        let text =
            format!("`{name}` was not found; install it ({packages}), or name it with --{subject}");
        findings.fail(subject, text);
        name.to_string().into()
    })
}

/// Runs them, which is too slow for every start. One that is missing is left to [`find`].
pub fn try_out(spec: &VmSpec, qemu: &Path, swtpm: &Path, findings: &mut Findings) {
    if let Some(qemu) = find_program(qemu)
        && check_version("qemu", &qemu, OLDEST_QEMU, findings)
    {
        check_modules(spec, &qemu, findings);
    }
    if let Some(swtpm) = find_program(swtpm).filter(|_| spec.use_tpm) {
        check_version("swtpm", &swtpm, (0, 0), findings);
    }
}

/// Returns whether the program will do.
fn check_version(
    subject: &'static str,
    program: &Path,
    (major, minor): (u32, u32),
    findings: &mut Findings,
) -> bool {
    let path = program.display();
    let problem = match version(program) {
        Ok(version) => {
            let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
            if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= (major, minor) {
                findings.fine(subject, format!("{path}, version {version}"));
                return true;
            }
            format!("{path}, version {version}, is too old; install {major}.{minor} or later")
        }
        Err(error) => format!("{path} does not run: {error}; reinstall it"),
    };
    findings.fail(subject, problem);
    false
}

fn version(program: &Path) -> Result<String, String> {
    let answer = Helper::default().ask(program, &["--version"]);
    let (succeeded, text) = answer.map_err(|error| error.to_string())?;
    let mut words = text.split_whitespace();
    match words.find(|word| *word == "version").and(words.next()) {
        Some(version) if succeeded => Ok(version.trim_end_matches(',').to_owned()),
        _ if succeeded || text.trim().is_empty() => Err("it names no version".into()),
        _ => Err(crate::text::printable(text.trim().as_bytes())),
    }
}

fn check_modules(spec: &VmSpec, qemu: &Path, findings: &mut Findings) {
    let spice = spec.display.spice.as_ref();
    let spice_packages =
        "qemu-system-modules-spice (Debian) or qemu-ui-spice-core and qemu-audio-spice";
    let has_url = spec
        .cdroms
        .iter()
        .any(|cdrom| matches!(cdrom.image, Some(Location::Url(_))));
    let modules = [
        (
            true,
            "virtio-vga",
            ["-device", "help"],
            "qemu-system-common (Debian) or qemu-device-display-virtio-vga",
        ),
        (
            spice.is_some(),
            "spice",
            ["-audiodev", "help"],
            spice_packages,
        ),
        (
            spice.is_some_and(|spice| spice.usb_redirects > 0),
            "usb-redir",
            ["-device", "help"],
            "qemu-system-common (Debian) or qemu-device-usb-redirect",
        ),
        (
            has_url,
            "https",
            ["-drive", "format=help"],
            "qemu-block-extra (Debian) or qemu-block-curl",
        ),
    ];
    let mut present = Vec::new();
    for (_, name, question, packages) in modules.into_iter().filter(|(needed, ..)| *needed) {
        let (_, list) = Helper::default()
            .ask(qemu, &[&["-machine", "none"], &question[..]].concat())
            .unwrap_or_default();
        if list.split([' ', '\n', '"']).any(|word| word == name) {
            present.push(name);
        } else {
            findings.fail(
                "modules",
                format!("this QEMU lacks `{name}`; install {packages}"),
            );
        }
    }
    if !present.is_empty() {
        findings.fine("modules", present.join(", "));
    }
}
