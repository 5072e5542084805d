//! Programs, accelerator, directories, firmware and memory.

use std::path::{Path, PathBuf};

use super::{Look, Verdict};
use crate::failure::Failure;
use crate::host::account::as_qemu;
use crate::host::data_dir::{self, JAVA_TEMPLATE_FILE, Stored};
use crate::host::{cgroup, files, firmware, kvm, process, runtime_dir};
use crate::plan::{self, Accelerator, Record};
use crate::spec::{AcceleratorChoice, Firmware};

impl Look<'_> {
    pub(super) fn qemu(&mut self) -> PathBuf {
        let packages = "Debian: qemu-system-x86, Fedora: qemu-kvm, Arch: qemu-desktop";
        self.program("qemu", &self.settings.qemu, packages)
    }

    pub(super) fn swtpm(&mut self) -> PathBuf {
        if !self.spec.use_tpm {
            return self.settings.swtpm.clone();
        }
        self.program(
            "swtpm",
            &self.settings.swtpm,
            "spec.vm.useTpm needs the package swtpm",
        )
    }

    fn program(&mut self, subject: &'static str, name: &Path, packages: &str) -> PathBuf {
        process::find_program(name).unwrap_or_else(|| {
            let name = name.display();
            let text = format!(
                "`{name}` was not found; install it ({packages}), or name it with --{subject}"
            );
            self.findings.fail(subject, text);
            name.to_string().into()
        })
    }

    pub(super) fn accelerator(&mut self) -> Accelerator {
        let choice = self.settings.accelerator;
        let kvm =
            (choice != AcceleratorChoice::Tcg).then(|| kvm::check(self.settings.account.as_ref()));
        match kvm {
            Some(Ok(())) => {
                self.findings.fine("kvm", "KVM is usable");
                return Accelerator::Kvm;
            }
            Some(Err(why)) if choice == AcceleratorChoice::Kvm => {
                self.findings.fail(
                    "kvm",
                    format!("KVM is not usable: {why}; or use `accelerator: auto`"),
                );
                return Accelerator::Kvm;
            }
            Some(Err(why)) => self.findings.warn(
                "kvm",
                format!("KVM IS NOT USABLE, so the guest is emulated (TCG) and much slower: {why}"),
            ),
            None => self
                .findings
                .fine("kvm", "not needed: the accelerator is tcg"),
        }
        for note in plan::notes_without_kvm(self.spec) {
            self.findings.add("cpu", Verdict::Note, note);
        }
        Accelerator::Tcg
    }

    pub(super) fn directories(&mut self) {
        let (data, runtime) = (&self.settings.data_dir, &self.settings.runtime_dir);
        // The directory itself will be given to QEMU's user, but not the way to it.
        let above = data
            .ancestors()
            .skip(1)
            .find(|path| path.exists())
            .unwrap_or(data)
            .join(".");
        let reachable = || as_qemu(self.settings.account.as_ref(), || std::fs::metadata(above));
        match files::check_writable(data).and_then(|()| reachable()) {
            Ok(_) => self.findings.fine("data", data.display().to_string()),
            Err(error) => self
                .findings
                .fail("data", data_dir::unwritable(data, &error).message),
        }
        match runtime_dir::check(runtime) {
            Ok(()) => self.findings.fine("runtime", runtime.display().to_string()),
            Err(text) => self.findings.fail("runtime", text),
        }
        let this_host = nix::unistd::gethostname().unwrap_or_default();
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
        if let Some(host) = &self.spec.host
            && short(host) != short(&this_host.to_string_lossy())
        {
            let text = format!(
                "spec.vm.host is `{host}`, but this is `{}`",
                this_host.display()
            );
            self.findings.warn("host", text);
        }
    }

    pub(super) fn record(&mut self, stored: &Stored) -> Result<Record, Failure> {
        let spec = self.spec;
        let mut record = match (&stored.record, &stored.java_template) {
            (Some(record), _) => record.clone(),
            (None, Some(template)) => {
                self.findings.add(
                    "data",
                    Verdict::Note,
                    "the Java runner made this VM; it keeps its hardware",
                );
                Record::of_java_runner(spec, template)
            }
            (None, None) => {
                if stored.uuid.is_some() || stored.variables.is_some() {
                    let text = "the data directory is not new, but has no machine.json; if the \
                                guest has run before, its machine type and PCI slots may change";
                    self.findings.warn("data", text);
                }
                Record::default()
            }
        };
        record.place_devices(spec).map_err(Failure::bad_input)?;
        if stored.record.is_some() && spec.machine_uuid.or(stored.uuid).is_none() {
            let text = "this VM has run before, but has neither a uuid.txt nor a machineUuid now; it \
                        gets a new UUID, and so new default MACs and a new cloud-init instance";
            self.findings.warn("data", text);
        }
        if spec.use_tpm
            && let Err(text) = data_dir::check_tpm_link(&self.settings.data_dir)
        {
            self.findings.fail("data", text);
        } else if stored.record.is_some()
            && spec.use_tpm
            && data_dir::lacks_tpm_state(&self.settings.data_dir)
        {
            let text = "this VM has had a TPM, but its tpm2-00.permall is missing; it gets a new TPM, \
                        without the old one's keys";
            self.findings.warn("data", text);
        }
        if record.has_default_nic(spec) {
            let text = "the spec has no network, but this VM keeps the user-mode NIC that QEMU gave \
                        it under the Java runner; name a network to replace it";
            self.findings.warn("network", text);
        }
        if spec.keeps_saved_template && stored.java_template.is_some() {
            let text = format!(
                "updateTemplate is false, but the saved {JAVA_TEMPLATE_FILE} is not used except for \
                 its machine type; move any edits of yours to `extraArgs`"
            );
            self.findings.warn("data", text);
        }
        Ok(record)
    }

    /// The code, and the template if the VM needs variables.
    pub(super) fn firmware(
        &mut self,
        stored: &Stored,
        record: &mut Record,
    ) -> Option<(PathBuf, Option<PathBuf>)> {
        let wanted = self.spec.firmware;
        if wanted == Firmware::Bios {
            self.findings.fine("firmware", "QEMU's own BIOS");
            return None;
        }
        let images = firmware::find(self.settings.firmware_dir.as_deref(), wanted.is_secure());
        let choice = match plan::choose_firmware(wanted, &images, stored.variables, record) {
            Ok(choice) => choice,
            Err(text) => {
                self.findings.fail("firmware", text);
                return Some(("<no firmware found>".into(), None));
            }
        };
        match choice.warning {
            Some(warning) => self.findings.warn("firmware", warning),
            None => self
                .findings
                .fine("firmware", choice.image.code.display().to_string()),
        }
        if stored.record.is_some() && stored.variables.is_none() {
            let text = "this VM has run before but has no fw-vars.fd; it gets fresh UEFI variables, \
                        without any boot entries or keys that it had";
            self.findings.warn("firmware", text);
        }
        record.had_keys = match stored.variables {
            Some(variables) => record.had_keys || variables.has_keys,
            None => choice.image.variables.has_keys,
        };
        Some((
            choice.image.code.clone(),
            stored
                .variables
                .is_none()
                .then(|| choice.image.template.clone()),
        ))
    }

    pub(super) fn memory(&mut self) {
        let needed = plan::footprint(self.spec);
        match cgroup::memory_limit() {
            Some(limit) if limit < needed => self.findings.warn(
                "memory",
                format!(
                    "the memory limit is {limit}, but maximumRam and overhead may take {needed}, \
                     whatever currentRam says; raise the limit, or the OOM killer may end the VM"
                ),
            ),
            Some(limit) => self.findings.fine(
                "memory",
                format!("needs up to {needed}; the limit is {limit}"),
            ),
            None => self
                .findings
                .fine("memory", format!("needs up to {needed}; there is no limit")),
        }
    }
}
