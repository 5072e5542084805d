//! Finds QEMU, swtpm and the helpers of devices, and tries them.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::findings::{Findings, Verdict};
use super::look::Look;
use crate::api::{Exit, Failure};
use crate::lifecycle::ChildEnd;
use crate::lifecycle::remedies::{
    BAD_ARGUMENT, BROKEN_PROGRAM, NO_SPICE, NO_URLS, NO_USB_HOST, NO_USB_REDIRECT, NO_VGA, OLD_QEMU,
};
use crate::qemu::extra_args::Sorted;
use crate::spec::{Location, VmSpec};
use crate::sys::spawn::{Helper, find_program};
use crate::text::{printable, without_url_secrets};

const OLDEST_QEMU: (u32, u32) = (7, 2);
/// An older one maps a file for writing only if it may write to it, and then punches holes into it.
const FIRST_TO_SHARE_RAM: (u32, u32) = (8, 2);
const HELPER_PATIENCE: Duration = Duration::from_secs(20);
const USUAL_QEMU: &str = "qemu-system-x86_64";
/// Red Hat's distributions have only these.
const OTHER_QEMUS: [&str; 2] = ["qemu-kvm", "/usr/libexec/qemu-kvm"];

pub fn qemu(look: &mut Look) -> PathBuf {
    let packages = "Debian: qemu-system-x86, Fedora: qemu-kvm, Arch: qemu-desktop, openSUSE: \
                    qemu-x86, Alpine: qemu-system-x86_64";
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

fn locate(name: &Path) -> Option<PathBuf> {
    let others = OTHER_QEMUS.iter().filter(|_| name == Path::new(USUAL_QEMU));
    let mut names = [name].into_iter().chain(others.map(Path::new));
    names.find_map(find_program)
}

pub(super) fn find(
    subject: &'static str,
    name: &Path,
    packages: &str,
    findings: &mut Findings,
) -> PathBuf {
    locate(name).unwrap_or_else(|| {
        let name = name.display();
        let text =
            format!("`{name}` was not found; install it ({packages}), or name it with --{subject}");
        findings.fail(subject, text);
        name.to_string().into()
    })
}

/// Runs them, which is too slow for every start. One that is missing is left to [`find`].
pub fn try_out(spec: &VmSpec, qemu: &Path, swtpm: &Path, findings: &mut Findings) {
    if let Some(qemu) = locate(qemu)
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
            if numbers(&version) >= (major, minor) {
                findings.fine(subject, format!("{path}, version {version}"));
                return true;
            }
            format!("{path}, version {version}, is too old; {OLD_QEMU}")
        }
        Err(failure) => {
            let text = format!("{path} does not run: {failure}; {BROKEN_PROGRAM}");
            findings.add(subject, Verdict::Failure(failure.exit), text);
            return false;
        }
    };
    findings.fail(subject, problem);
    false
}

/// It runs QEMU. One that does not say cannot.
pub fn can_share_ram(qemu: &Path) -> bool {
    let version = locate(qemu).and_then(|qemu| version(&qemu).ok());
    version.is_some_and(|it| numbers(&it) >= FIRST_TO_SHARE_RAM)
}

fn numbers(version: &str) -> (u32, u32) {
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

fn version(program: &Path) -> Result<String, Failure> {
    let answer = Helper::default().ask(program, &["--version"]);
    let (succeeded, text) = answer.map_err(|error| match error.kind() {
        // As a start that it would hold up.
        io::ErrorKind::TimedOut => Failure::new(Exit::Failed, error),
        _ => Failure::host(error),
    })?;
    let mut words = text.split_whitespace();
    match words.find(|word| *word == "version").and(words.next()) {
        Some(version) if succeeded => Ok(version.trim_end_matches(',').to_owned()),
        _ if succeeded || text.trim().is_empty() => Err(Failure::host("it names no version")),
        _ => Err(Failure::host(printable(text.trim().as_bytes()))),
    }
}

/// Runs a device's helper with a `socket` that ends at once. Fails with its last words.
pub(super) fn try_helper(look: &Look, argv: &[String], socket: OwnedFd) -> Result<(), String> {
    let helper = Helper {
        descriptors: vec![socket],
        account: look.settings.account.as_ref(),
        ..Helper::default()
    };
    let began = Instant::now();
    match helper.run(argv, |_| began.elapsed() < HELPER_PATIENCE) {
        Ok((ChildEnd::Code(0), _)) => Ok(()),
        Ok(_) if began.elapsed() >= HELPER_PATIENCE => Err("it hangs".into()),
        Ok((end, text)) => {
            let lines = Vec::from_iter(text.lines().filter(|it| !is_helpers_noise(it)));
            let last = lines[lines.len().saturating_sub(2)..].join("; ");
            let last = Some(printable(last.as_bytes())).filter(|it| !it.is_empty());
            Err(last.unwrap_or_else(|| end.in_brief("it")))
        }
        Err(error) => Err(error.to_string()),
    }
}

/// What passt says at each start, and QEMU's virtiofsd at each end.
pub fn is_helpers_noise(line: &str) -> bool {
    let noise = [
        "bytes to syslog",
        "to nobody",
        "routable interface for IPv",
        "Unexpected poll revents",
    ];
    line.trim().is_empty() || noise.iter().any(|it| line.contains(it))
}

/// Checks the names of options, devices and their properties, and has QEMU act on none of them.
pub fn check_arguments(qemu: &Path, all: &[String], sorted: &Sorted) -> Result<(), String> {
    let refuse = |why: &str| {
        let why = without_url_secrets(&printable(why.trim().as_bytes()));
        Err(format!("{why}; {BAD_ARGUMENT}"))
    };
    if sorted.left_out.is_empty() {
        return Ok(());
    }
    // QEMU looks up every option before it obeys the first, and this one ends it.
    let question = ["-version"]
        .into_iter()
        .chain(all.iter().map(String::as_str));
    if let Ok((false, text)) = Helper::default().ask(qemu, &Vec::from_iter(question)) {
        return refuse(&text);
    }
    for (model, keys) in sorted.devices() {
        let Ok((_, help)) = Helper::default().ask(qemu, &["-device", &format!("{model},help")])
        else {
            continue;
        };
        if help.contains(&format!("'{model}' not found")) {
            return refuse(&format!("QEMU has no device `{model}`"));
        }
        let is_known = |key: &&str| {
            // The help names only the length of a list.
            ["id", "bus"].contains(key) || key.contains('[') || help.contains(&format!(" {key}=<"))
        };
        if let Some(key) = keys.into_iter().find(|key| !is_known(key)) {
            return refuse(&format!("QEMU's device `{model}` has no property `{key}`"));
        }
    }
    Ok(())
}

fn check_modules(spec: &VmSpec, qemu: &Path, findings: &mut Findings) {
    let spice = spec.display.spice.as_ref();
    let has_url = spec
        .cdroms
        .iter()
        .any(|cdrom| matches!(cdrom.image, Some(Location::Url(_))));
    let has_redirects = spice.is_some_and(|spice| spice.usb_redirects > 0);
    let has_usb = spec.devices.iter().any(|it| it.usb().is_some());
    // QEMU lists a block driver even where its module is missing, but only `curl` itself
    // complains that it has no URL.
    let no_url = ["-drive", "if=none,readonly=on,driver=https"];
    let modules = [
        (true, "virtio-vga", ["-device", "help"], NO_VGA),
        (spice.is_some(), "spice", ["-audiodev", "help"], NO_SPICE),
        (
            has_redirects,
            "usb-redir",
            ["-device", "help"],
            NO_USB_REDIRECT,
        ),
        (has_usb, "usb-host", ["-device", "help"], NO_USB_HOST),
        (has_url, "curl", no_url, NO_URLS),
    ];
    let mut present = Vec::new();
    for (_, name, question, remedy) in modules.into_iter().filter(|(needed, ..)| *needed) {
        let (_, list) = Helper::default()
            .ask(qemu, &[&["-machine", "none"], &question[..]].concat())
            .unwrap_or_default();
        if list.split([' ', '\n', '"']).any(|word| word == name) {
            present.push(name);
        } else {
            findings.fail("modules", remedy);
        }
    }
    if !present.is_empty() {
        findings.fine("modules", present.join(", "));
    }
}
