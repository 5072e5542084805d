//! What the last words of QEMU and swtpm say about a failure.

use super::Supervisor;
use super::prepare::Prepared;
use crate::failure::{Exit, Failure};
use crate::host::process::Spawn;
use crate::plan::nearest_machine_type;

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

pub(super) fn explain(mut failure: Failure, last_lines: &[String], was_starting: bool) -> Failure {
    if failure.exit != Exit::Failed {
        return failure;
    }
    let problem = HOST_PROBLEMS
        .iter()
        .find(|(words, _)| last_lines.iter().any(|line| line.contains(words)));
    if let Some((_, remedy)) = problem.filter(|_| was_starting) {
        failure = Failure::host(format!("{failure}: {remedy}"));
    }
    if was_starting && last_lines.iter().any(|line| line.contains(TPM_REFUSED)) {
        failure.message += ": swtpm cannot use its state; check the data directory's owner and \
                            mode, and that AppArmor lets swtpm in; else restore tpm2-00.permall from a backup";
    }
    for line in last_lines {
        failure.message += &format!("\n  {line}");
    }
    failure
}

impl Supervisor {
    /// Returns whether another start is worth it. Asking only now spares every other start a QEMU run.
    pub(super) fn take_nearest_machine_type(
        &self,
        last_lines: &[String],
        prepared: &mut Prepared,
    ) -> bool {
        let survey = &mut prepared.survey;
        let Some(dropped) = &survey.record.machine_type else {
            return false;
        };
        if self.run.loaded.spec.machine_type.is_some()
            || !last_lines.iter().any(|line| line.contains(UNKNOWN_MACHINE))
        {
            return false;
        }
        let (_, help) = Spawn::default()
            .ask(&survey.facts.qemu, &["-machine", "help"])
            .unwrap_or_default();
        let Some(nearest) = nearest_machine_type(dropped, &help) else {
            return false;
        };
        let warning = format!(
            "this QEMU lacks the VM's machine type {dropped}; using {nearest} from now on, which \
             the guest may see as new hardware"
        );
        tracing::warn!("{warning}");
        survey.findings.warn("machine", warning);
        survey.record.machine_type = Some(nearest.to_owned());
        true
    }
}
