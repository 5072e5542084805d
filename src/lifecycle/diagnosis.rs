//! Puts what QEMU and swtpm print into the log, and finds in their last words why they failed.

use super::event::{Child, Step};
use crate::api::{Exit, Failure};

const KEPT_LINES: usize = 6;
const TPM_GAVE_UP: &str = "Entered failure mode";
const UNKNOWN_MACHINE: &str = "unsupported machine type";
const NO_HYPERV: &str = "this host's KVM lacks Hyper-V support; set hyperv to false";
const TPM_REFUSED: &str = "TPM result for CMD_INIT";

/// What QEMU says when the host lacks something that no check could see, or that was taken from
/// us after the check; and the remedy.
const HOST_PROBLEMS: [(&str, &str); 14] = [
    (
        "ioctl(KVM_CREATE_VM) failed",
        "KVM makes no VM; stop any other hypervisor, or use `accelerator: tcg`",
    ),
    (
        "System Management Mode not supported",
        "Secure Boot needs SMM, which this host's KVM lacks; use `firmware: uefi`",
    ),
    (
        "Address space limit",
        "the CPU model cannot address maximumRam; lower it, or add `host-phys-bits=on` to cpuModel",
    ),
    (
        "Is another process using the image",
        "another VM has this disk open; stop it first",
    ),
    (
        "Could not set up host forwarding rule",
        "a forwarded port is in use; choose another",
    ),
    (
        "failed to initialize spice server",
        "the SPICE port is in use; choose another",
    ),
    (
        "-spice: invalid option",
        "this QEMU lacks SPICE; `vmrunner doctor` names the package",
    ),
    (
        "There is no option group 'spice'",
        "this QEMU lacks SPICE; `vmrunner doctor` names the package",
    ),
    (
        "Unknown protocol",
        "this QEMU cannot read URLs; `vmrunner doctor` names the package",
    ),
    (
        "CURL: Error opening file",
        "a CD image's URL cannot be read; check it",
    ),
    (
        "Cannot allocate memory",
        "the host has too little memory for maximumRam",
    ),
    ("doesn't allow setting HyperV", NO_HYPERV),
    ("is not supported by kernel", NO_HYPERV),
    (
        UNKNOWN_MACHINE,
        "set machineType to one that `qemu-system-x86_64 -machine help` lists",
    ),
];

#[derive(Default)]
pub(super) struct LastWords {
    swtpm: Vec<String>,
    qemu: Vec<String>,
}

impl LastWords {
    pub fn hear(&mut self, child: Child, text: &str, step: &mut Step) {
        if text.trim().is_empty() || (child == Child::Swtpm && is_hex_dump(text)) {
            return;
        }
        let prefix = format!("{}: ", child.name());
        let line = format!("{prefix}{}", text.strip_prefix(&prefix).unwrap_or(text));
        step.warn(&line);
        if line.contains(TPM_GAVE_UP) {
            step.error(
                "the TPM refuses all commands until the guest is reset, and keeps its last saved \
                 state; check the data directory's volume for room",
            );
        }
        let kept = match child {
            Child::Qemu => &mut self.qemu,
            Child::Swtpm => &mut self.swtpm,
        };
        kept.push(line);
        kept.drain(..kept.len().saturating_sub(KEPT_LINES));
    }

    fn lines(&self) -> impl Iterator<Item = &String> {
        self.swtpm.iter().chain(&self.qemu)
    }

    fn include(&self, words: &str) -> bool {
        self.lines().any(|line| line.contains(words))
    }

    pub fn blame_the_machine_type(&self) -> bool {
        self.include(UNKNOWN_MACHINE)
    }

    pub fn explain(&self, mut failure: Failure, was_starting: bool) -> Failure {
        if failure.exit != Exit::Failed {
            return failure;
        }
        let problem = HOST_PROBLEMS.iter().find(|(words, _)| self.include(words));
        if let Some((_, remedy)) = problem.filter(|_| was_starting) {
            failure = Failure::host(format!("{failure}: {remedy}"));
        }
        if was_starting && self.include(TPM_REFUSED) {
            failure.message += ": swtpm cannot use its state; check the data directory's owner and \
                mode, and that AppArmor lets swtpm in; else restore tpm2-00.permall from a backup";
        }
        for line in self.lines() {
            failure.message += &format!("\n  {line}");
        }
        failure
    }
}

/// swtpm prints the command that made it fail, and with it the guest's keys and passwords.
fn is_hex_dump(line: &str) -> bool {
    let is_byte = |word: &str| word.len() == 2 && word.chars().all(|c| c.is_ascii_hexdigit());
    line.split_whitespace().all(is_byte)
}
