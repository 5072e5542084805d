//! What is wrong with a VM that goes on running.
//!
//! A healthy VM that nobody asks about costs nothing here. Events tell of most faults. Storage that
//! hangs raises none, so it is examined when a client asks, during a stop, and while it hangs.

mod faults;
mod files;
mod resets;
mod stalls;

use std::collections::BTreeMap;

use super::event::{Step, Time};
use super::observation::Kept;
use crate::api::{Ailment, AilmentKind};
use crate::machine::Machine;
use crate::machine::disk::Attached;

/// The log names each ailment this often at most, as one may come and go without end.
const MOST_LOGGED: u32 = 20;

#[derive(Debug, Default)]
pub(super) struct Health {
    pub stalls: stalls::Stalls,
    pub faults: faults::Faults,
    pub files: files::Files,
    pub resets: resets::Resets,
    /// Why each NIC that is cut off is so.
    networks: BTreeMap<String, String>,
    /// Of shares and USB devices.
    attachments: Vec<Ailment>,
    pub tpm_is_suspended: bool,
    /// Until the next reset.
    pub tpm_gave_up: bool,
    current: Vec<Ailment>,
    times_logged: BTreeMap<(String, String), u32>,
}

impl Health {
    pub fn new(kept: Vec<Kept>) -> Self {
        Self {
            files: files::Files::new(kept),
            ..Self::default()
        }
    }

    pub fn examine(&mut self) {
        self.stalls.examine();
        self.files.look_again();
    }

    pub fn is_examining(&self) -> bool {
        self.stalls.is_examining() || self.files.is_examining()
    }

    pub fn network_changed(&mut self, nic: String, fault: Option<String>) {
        match fault {
            Some(fault) => self.networks.insert(nic, fault),
            None => self.networks.remove(&nic),
        };
    }

    pub fn attachment_changed(
        &mut self,
        kind: AilmentKind,
        subject: String,
        fault: Option<String>,
    ) {
        (self.attachments).retain(|it| (it.kind, &it.subject) != (kind, &subject));
        self.attachments
            .extend(fault.map(|it| kind.of(subject, it)));
    }

    /// Takes in the devices that have come, and forgets those that have gone.
    pub fn follow(
        &mut self,
        machine: &Machine,
        disks: &[Attached],
        is_ephemeral: bool,
        step: &mut Step,
    ) {
        let nics = || machine.devices.iter().filter(|it| it.nic().is_some());
        (self.networks).retain(|nic, _| nics().any(|it| it.label.as_ref() == Some(nic)));
        self.faults.keep_to(disks);
        // Such a run has nothing to lose, and unlinks its own disks.
        if !is_ephemeral {
            self.files.keep_disks(disks, step);
        }
    }

    pub fn ailments(&self) -> &[Ailment] {
        &self.current
    }

    /// What may keep a guest from powering off, or QEMU from answering.
    pub fn obstacles(&self) -> impl Iterator<Item = &str> {
        use AilmentKind::{DirectoryStalled, DiskCorrupt, DiskStalled, ShareLost};
        let all = self.current.iter();
        all.filter(|it| {
            matches!(
                it.kind,
                DiskStalled | DiskCorrupt | DirectoryStalled | ShareLost
            )
        })
        .map(|it| it.message.as_str())
    }

    pub fn reconcile(&mut self, disks: &[Attached], stands_still: bool, step: &mut Step) {
        self.stalls.reconcile(disks, stands_still, step);
        self.files.reconcile(step);
        self.faults.forget(step.now);
        self.resets.forget(step.now);
        let found = self.diagnose(disks);
        self.log_changes(&found, step);
        self.current = found;
    }

    fn diagnose(&self, disks: &[Attached]) -> Vec<Ailment> {
        let mut found = self.files.ailments();
        found.extend(self.faults.ailments(disks));
        for stalled in self.stalls.ailments(disks) {
            found.extend((!stalled.is_among(&found)).then_some(stalled));
        }
        found.extend(self.networks.iter().map(|(nic, fault)| {
            AilmentKind::NetworkDown.of(nic, format!("network {nic} is cut off: {fault}"))
        }));
        found.extend_from_slice(&self.attachments);
        found.extend(self.resets.ailment());
        let tpm = if self.tpm_is_suspended {
            Some("swtpm was suspended, so the TPM hangs; send it SIGCONT")
        } else {
            self.tpm_gave_up.then_some(
                "the TPM refuses all commands until the guest is reset, and keeps its last saved \
                 state; check the data directory's volume for room",
            )
        };
        found.extend(tpm.map(|text| AilmentKind::TpmFailing.of("", text)));
        found
    }

    fn log_changes(&mut self, found: &[Ailment], step: &mut Step) {
        let key = |ailment: &Ailment| (ailment.kind.name(), ailment.subject.clone());
        for new in found.iter().filter(|it| !it.is_among(&self.current)) {
            let times = self.times_logged.entry(key(new)).or_default();
            *times = times.saturating_add(1);
            if *times <= MOST_LOGGED {
                step.error(&new.message);
            }
        }
        for old in self.current.iter().filter(|it| !it.is_among(found)) {
            if self.times_logged.get(&key(old)) <= Some(&MOST_LOGGED) {
                let what = old.message.split(';').next().unwrap_or_default();
                step.info(format!("no longer so: {what}"));
            }
        }
    }

    pub fn next(&self) -> Option<Time> {
        let times = [
            self.stalls.next(),
            self.files.next(),
            self.faults.next(),
            self.resets.next(),
        ];
        times.into_iter().flatten().min()
    }
}
