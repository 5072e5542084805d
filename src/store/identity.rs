//! Checks what a data directory holds against the spec, and warns of what a start would change.

use std::path::{Path, PathBuf};

use super::data_dir::{self, JAVA_TEMPLATE_FILE, Stored};
use super::{lock, owner};
use crate::host::{Findings, Look, Verdict, firmware};
use crate::machine::firmware::choose;
use crate::machine::record::Record;
use crate::machine::{first_record, java, network, recognition};
use crate::qemu::extra_args;
use crate::spec::{Firmware, VmSpec};
use crate::sys::account::as_qemu;
use crate::sys::files::check_writable;

pub fn check_directory(look: &mut Look) {
    let data = &look.settings.data_dir;
    // The directory itself will be given to QEMU's user, but not the way to it.
    let above = data.ancestors().skip(1).find(|path| path.exists());
    let above = above.unwrap_or(data).join(".");
    let reachable = || as_qemu(look.settings.account.as_ref(), || above.metadata());
    let usable = check_writable(data).and_then(|()| reachable());
    let usable = usable.map_err(|error| data_dir::unwritable(data, &error).message);
    match usable.and_then(|_| owner::check(look.spec, look.settings)) {
        Ok(None) => look.findings.fine("data", data.display().to_string()),
        Ok(Some(former)) => {
            let text = format!(
                "{} was last used by {former}, which is gone or describes another VM; this spec \
                 takes it over",
                data.display()
            );
            look.findings.add("data", Verdict::Note, text);
        }
        Err(text) => look.findings.fail("data", text),
    }
    if let Some(original) = &look.settings.copy_of {
        check_original(look, original);
    }
}

fn check_original(look: &mut Look, original: &Path) {
    let (shown, findings) = (original.display(), &mut look.findings);
    match data_dir::identity_files(original, look.spec.use_tpm) {
        Err(failure) => findings.fail("data", failure.message),
        Ok(files) if files.is_empty() => {
            let text = format!("{shown} holds no VM to copy, so this run is a new machine");
            findings.add("data", Verdict::Note, text);
        }
        Ok(_) if lock::occupant(original).is_some() => {
            let text = format!(
                "the VM of {shown} is running; this copy has the same UUID and MAC addresses, so \
                 keep the two off one network"
            );
            findings.warn("data", text);
        }
        Ok(_) => {
            let text = format!("this run uses a copy of {shown}, which stays as it is");
            findings.add("data", Verdict::Note, text);
        }
    }
}

pub fn record(look: &mut Look, stored: &Stored) -> Record {
    let (spec, directory, findings) = (look.spec, look.settings.identity_dir(), &mut look.findings);
    let record = match (&stored.record, &stored.java_template) {
        (Some(record), _) => record.clone(),
        (None, Some(template)) => {
            let text = "the Java runner made this VM; it keeps its hardware";
            findings.add("data", Verdict::Note, text);
            java::record(spec, template)
        }
        (None, None) => {
            let has_files = stored.uuid.is_some() || stored.variables.is_some();
            if has_files && !stored.is_unfinished {
                let text = "the data directory is not new, but has no machine.json; if the guest \
                            has run before, its machine type and PCI slots may change";
                findings.warn("data", text);
            }
            // One that has run had no root ports, or it would have a record.
            let raw = [&spec.extra_args[..], &look.settings.extras.arguments].concat();
            let has_run = has_files && !stored.is_unfinished;
            first_record(spec, has_run || extra_args::effects(&raw).count_on_flat_bus)
        }
    };
    check_revision(spec, &record, findings);
    let has_run = stored.record.is_some();
    if has_run && spec.machine_uuid.or(stored.uuid).is_none() {
        let text = "this VM has run before, but has neither a uuid.txt nor a machineUuid now; it \
                    gets a new UUID, and so new default MACs and a new cloud-init instance";
        findings.warn("data", text);
    }
    if spec.use_tpm
        && let Err(text) = data_dir::check_tpm_link(directory)
    {
        findings.fail("data", text);
    } else if has_run && spec.use_tpm && data_dir::lacks_tpm_state(directory) {
        let text = "this VM has had a TPM, but its tpm2-00.permall is missing; it gets a new TPM, \
                    without the old one's keys";
        findings.warn("data", text);
    }
    for text in recognition::recognise(spec, spec.machine_uuid.or(stored.uuid), &record).doubts {
        findings.warn("network", text);
    }
    if network::keeps_default_nic(spec, &record) {
        let text = "the spec has no network, but this VM keeps the user-mode NIC that QEMU gave \
                    it under the Java runner; name a network to replace it";
        findings.warn("network", text);
    }
    if spec.keeps_saved_template && stored.java_template.is_some() {
        let text = format!(
            "updateTemplate is false, but the saved {JAVA_TEMPLATE_FILE} is not used except for \
             its machine type; move any edits of yours to `extraArgs`"
        );
        findings.warn("data", text);
    }
    record
}

fn check_revision(spec: &VmSpec, record: &Record, findings: &mut Findings) {
    let own = record.revision().number;
    match spec.hardware_revision.filter(|written| *written != own) {
        Some(lower) if lower < own => {
            let text = format!(
                "spec.vm.hardwareRevision is {lower}, but this VM keeps its revision {own}, as none \
                 is ever lowered; restore a backup of the data directory to go back"
            );
            findings.warn("data", text);
        }
        Some(higher) => {
            let text = format!(
                "this VM moves from hardware revision {own} to {higher}, which the guest may see \
                 as new hardware, with other names for its NICs"
            );
            match spec.use_tpm {
                true => findings.warn("data", text + "; BitLocker may ask for its recovery key"),
                false => findings.add("data", Verdict::Note, text),
            }
        }
        None => {}
    }
}

/// The code that fits the VM's variables, and their template if it has none yet. BIOS has neither.
pub fn firmware(
    look: &mut Look,
    stored: &Stored,
    record: &mut Record,
) -> (Option<PathBuf>, Option<PathBuf>) {
    let (wanted, findings) = (look.spec.firmware, &mut look.findings);
    if wanted == Firmware::Bios {
        findings.fine("firmware", "QEMU's own BIOS");
        return (None, None);
    }
    let images = firmware::find(look.settings.firmware_dir.as_deref(), wanted.is_secure());
    let (image, warning) = match choose(look.spec, &images, stored.variables, record) {
        Ok(choice) => (choice.image, choice.warning),
        Err(text) => {
            findings.fail("firmware", text);
            return (Some("<no firmware found>".into()), None);
        }
    };
    match warning {
        Some(warning) => findings.warn("firmware", warning),
        None => findings.fine("firmware", image.code.display().to_string()),
    }
    if stored.record.is_some() && stored.variables.is_none() {
        let text = "this VM has run before but has no fw-vars.fd; it gets fresh UEFI variables, \
                    without any boot entries or keys that it had";
        findings.warn("firmware", text);
    }
    record.had_keys = match stored.variables {
        Some(variables) => record.had_keys || variables.has_keys,
        None => image.variables.has_keys,
    };
    (
        Some(image.code.clone()),
        stored.variables.is_none().then(|| image.template.clone()),
    )
}
