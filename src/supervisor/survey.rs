//! Looks at the host and the data directory for one spec, and changes nothing.
//!
//! `run` stops at any failure, `plan` shows them as warnings, and `doctor` shows every finding.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::guest::Guest;
use crate::api::{Failure, Way};
use crate::host::tap::TapMaker;
use crate::host::{self, Findings, Leases, Look, Settings, Verdict};
use crate::lifecycle::refusal_of_state;
use crate::machine::facts::{Accelerator, DiskFacts, HostFacts, NetworkFacts};
use crate::machine::record::Record;
use crate::machine::{DeviceId, Machine, blockers, disk, has_iommu, rename_keys};
use crate::qemu::transit::receiving;
use crate::qemu::{Command, arguments, extra_args};
use crate::spec::{AcceleratorChoice, Disk, Firmware, Loaded, OnTermination, VmSpec};
use crate::store::data_dir::Stored;
use crate::store::handover::holder;
use crate::store::saved::State;
use crate::store::{extra_drives, identity, images, outlook};

pub struct Survey {
    pub findings: Findings,
    /// For a guest that has run before, it has that guest's hardware.
    pub spec: VmSpec,
    pub guest: Option<Guest>,
    /// The files of a state that this start resumes or discards.
    pub used_state: Vec<PathBuf>,
    pub facts: HostFacts,
    pub stored: Stored,
    pub record: Record,
    /// For a VM that has no variables yet.
    pub variables_template: Option<PathBuf>,
    pub tap_maker: Option<TapMaker>,
    pub leases: Leases,
}

impl Survey {
    /// It blocks. It fails only where not even a plan can be made.
    pub fn take(spec: &VmSpec, settings: &Settings) -> Result<Self, Failure> {
        let stored = Stored::read(settings.identity_dir())?;
        let saved = stored.record.as_ref().and_then(Record::saved).cloned();
        let (mut findings, mut guest) = (Findings::default(), None);
        if let Ok(Some(text)) | Err(text) = holder::objection(settings) {
            findings.fail("holder", text);
        }
        match &saved {
            Some(_) if settings.scratch.is_some() => {
                let text = "this run boots, and leaves the saved guest for a later one";
                findings.add("saved", Verdict::Note, text);
            }
            Some(saved) if settings.discarded_state.as_ref() == Some(&saved.id) => {
                let text = format!(
                    "the saved state {} is discarded, and the guest boots",
                    saved.id
                );
                findings.warn("saved", text);
            }
            Some(saved) => match Guest::saved(saved, spec, settings) {
                Ok(found) => guest = Some(found),
                Err(why) => findings.fail("saved", refusal_of_state(&saved.id, &why)),
            },
            None => {}
        }
        if let Some(found) = Guest::forked(spec, settings) {
            guest = Some(found?);
        }
        let mut survey = Self::look(spec, guest, stored, settings, findings)?;
        if let Some(saved) = saved.filter(|_| settings.scratch.is_none()) {
            survey.used_state.extend(State::find(&saved, settings));
            if survey.guest.is_some() && survey.findings.check().is_err() {
                let text = refusal_of_state(&saved.id, "this host is not ready for its machine");
                survey.findings.fail("saved", text);
            }
        }
        Ok(survey)
    }

    pub(super) fn for_standby(guest: Guest, settings: &Settings) -> Result<Self, Failure> {
        let (spec, stored) = (
            guest.incoming.spec.clone(),
            Stored::read(&settings.data_dir)?,
        );
        Self::look(&spec, Some(guest), stored, settings, Findings::default())
    }

    fn look(
        spec: &VmSpec,
        guest: Option<Guest>,
        stored: Stored,
        settings: &Settings,
        findings: Findings,
    ) -> Result<Self, Failure> {
        let incoming = guest.as_ref().map(|it| &it.incoming);
        let spec = incoming.map_or(spec, |it| &it.spec);
        let settings = &Settings {
            accelerator: match incoming.map(|it| it.machine.accelerator) {
                Some(Accelerator::Kvm) => AcceleratorChoice::Kvm,
                Some(Accelerator::Tcg) => AcceleratorChoice::Tcg,
                None => settings.accelerator,
            },
            ..settings.clone()
        };
        let mut look = Look {
            findings,
            is_standby: incoming.is_some_and(|it| it.way == Way::Handover),
            ..Look::new(spec, settings)
        };
        let qemu = host::programs::qemu(&mut look);
        let swtpm = host::programs::swtpm(&mut look);
        let accelerator = host::kvm::accelerator(&mut look);
        identity::check_directory(&mut look);
        outlook::check_files(&mut look);
        check_place(&mut look);
        if let Some(text) = blocked_way(spec, settings) {
            look.findings.warn("saving", text);
        }
        let mut record = identity::record(&mut look, &stored);
        let (firmware_code, variables_template) =
            identity::firmware(&mut look, &stored, &mut record);
        let disks: BTreeMap<_, _> = spec
            .disks
            .iter()
            .map(|it| (disk::id(it), check_disk(&mut look, it)))
            .collect();
        let native_aio = host::disk::native_aio(&mut look, disks.values());
        extra_drives::check(&mut look);
        host::disk::check_cds(&mut look);
        host::kernel::check(&mut look);
        let _gdb = host::ports::gdb(&mut look);
        let (tap_maker, mut networks) = check_networks(&mut look);
        let spice_port = host::ports::spice(&mut look);
        let vnc_port = host::ports::vnc(&mut look);
        host::pod_network::check(&mut look, &mut networks, [spice_port, vnc_port]);
        let extra_args =
            extra_args::effects(&[&spec.extra_args[..], &settings.extras.arguments].concat());
        let memory_limit = host::memory::check(&mut look, accelerator, extra_args);
        let shares = host::shares::check(&mut look, extra_args);
        let claims = host::vfio::check(&mut look, has_iommu(spec, &record));
        let usb = host::usb::check(&mut look);
        let facts = HostFacts {
            qemu,
            swtpm,
            accelerator,
            data_dir: settings.data_dir.clone(),
            uuid: spec.machine_uuid.or(stored.uuid),
            firmware_code,
            fresh_variables: stored.variables.is_none(),
            disks,
            networks,
            shares,
            claims,
            usb,
            spice_port,
            vnc_port,
            lacks_ipv4: spice_port.is_some() && host::ports::lacks_ipv4(tap_maker.is_some()),
            native_aio,
            memory_limit,
            ram_file: (settings.forked_memory().filter(|it| it.is_shared))
                .and_then(|it| Some(it.ram.clone()?.0)),
            extra_args,
        };
        record.set_saved(None);
        let mut survey = Self {
            findings: look.findings,
            leases: look.leases,
            spec: spec.clone(),
            facts,
            stored,
            record,
            variables_template,
            tap_maker,
            used_state: Vec::new(),
            guest,
        };
        survey.fit_to_guest(settings);
        // For the slots, of which there may be too few.
        survey.machine()?;
        Ok(survey)
    }

    fn fit_to_guest(&mut self, settings: &Settings) {
        let Some(guest) = &self.guest else { return };
        let machine = &guest.incoming.machine;
        let own_ids = machine.own_ids(&self.spec);
        rename_keys(&mut self.facts.disks, &own_ids);
        rename_keys(&mut self.facts.networks, &own_ids);
        rename_keys(&mut self.leases, &own_ids);
        self.record = machine.record.clone();
        if let Err(text) = machine.correct(&mut self.facts) {
            self.findings.fail("network", text);
        }
        let lacks_kernel = (self.findings.0.iter())
            .any(|it| it.subject == "kernel" && matches!(it.verdict, Verdict::Failure(_)));
        if lacks_kernel {
            let text = "the guest goes on with the kernel in its RAM, so any files of the same kind \
                        will do at those paths; its next reset boots them";
            self.findings.fail("kernel", text);
        }
        if guest.arguments != settings.extras.arguments {
            let text = "the guest has run with other arguments after `--`; it cannot go on if they \
                        have made its machine another";
            self.findings.warn("saved", text);
        }
    }

    pub fn machine(&mut self) -> Result<Machine, Failure> {
        match &self.guest {
            Some(guest) => Ok(guest.incoming.machine.machine(&self.spec, &self.facts)),
            None => {
                Machine::new(&self.spec, &self.facts, &mut self.record).map_err(Failure::bad_input)
            }
        }
    }

    /// The machine, and the command lines of QEMU and swtpm.
    pub fn plan(
        &mut self,
        settings: &Settings,
    ) -> Result<(Machine, Command, Option<Command>), Failure> {
        let machine = self.machine()?;
        let mut qemu = arguments::qemu(&machine, &self.facts, &settings.extras);
        let arriving = self.guest.iter().map(|it| &*it.incoming.machine);
        qemu.argv.extend(arriving.flat_map(receiving::arguments));
        let swtpm = arguments::swtpm(&machine, &self.facts, self.guest.is_some());
        Ok((machine, qemu, swtpm))
    }

    /// For a start that goes ahead.
    pub(super) fn log(&self, loaded: &Loaded) {
        for text in self.findings.texts(Verdict::Note) {
            tracing::info!("{text}");
        }
        for text in (loaded.warnings.iter()).chain(self.findings.texts(Verdict::Warning)) {
            tracing::warn!("{text}");
        }
    }
}

/// A start goes ahead all the same, as SIGTERM falls back on a power-down.
pub(super) fn blocked_way(spec: &VmSpec, settings: &Settings) -> Option<String> {
    let way = Some(settings.on_termination(spec)).filter(|it| *it != OnTermination::Powerdown)?;
    let found = blockers::blockers(spec, &settings.extras.arguments);
    (!found.is_empty()).then(|| blockers::refusal(&found, way.name()))
}

fn check_place(look: &mut Look) {
    let runtime = &look.settings.runtime_dir;
    match host::runtime_dir::check(runtime) {
        Ok(()) => look.findings.fine("runtime", runtime.display().to_string()),
        Err(text) => look.findings.fail("runtime", text),
    }
    let this_host = nix::unistd::gethostname().unwrap_or_default();
    let this_host = this_host.to_string_lossy();
    let short = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
    if let Some(host) = look
        .spec
        .host
        .as_ref()
        .filter(|host| short(host) != short(&this_host))
    {
        look.findings.warn(
            "host",
            format!("spec.vm.host is `{host}`, but this is `{this_host}`"),
        );
    }
}

pub(super) fn check_networks(
    look: &mut Look,
) -> (Option<TapMaker>, BTreeMap<DeviceId, NetworkFacts>) {
    let tap_maker = host::network::tap_maker(look);
    host::bridge_helper::check(look, tap_maker);
    (tap_maker, host::network::check(look, tap_maker))
}

pub(super) fn check_disk(look: &mut Look, disk: &Disk) -> DiskFacts {
    let path = disk.path.display();
    let needs_overlay = look.is_ephemeral() && (!disk.read_only || images::has_work(disk));
    let may_install = look.spec.firmware != Firmware::Bios && !look.spec.cdroms.is_empty();
    // What a plan assumes of a disk that does not open.
    let mut facts = DiskFacts {
        block_device: disk.path.starts_with("/dev"),
        direct: true,
        overlay: needs_overlay.then(|| format!("<an overlay of {path}>").into()),
        ..DiskFacts::default()
    };
    match images::check(disk, &images::Start::of(look)) {
        Ok(warnings) => {
            warnings
                .into_iter()
                .for_each(|text| look.findings.warn("disk", text));
            if disk.path.exists() {
                host::disk::take(look, disk, &mut facts);
                facts.size = images::size_of(&disk.path, disk.format);
                facts.is_blank = may_install && is_blank(disk);
            } else {
                facts.is_blank = disk.source.is_none();
                look.findings.fine("disk", format!("{path} will be made"));
            }
        }
        Err(failure) => look
            .findings
            .add("disk", Verdict::Failure(failure.exit), failure.message),
    }
    facts
}

/// Whether it begins with zeros, where a partition table or a file system would be.
fn is_blank(disk: &Disk) -> bool {
    let Ok(image) = images::Image::open(&disk.path, disk.format) else {
        return false;
    };
    let is_zero = |bytes: &[u8]| bytes.iter().all(|byte| *byte == 0);
    match image.qcow2() {
        None => is_zero(&image.head),
        Some(qcow2) if qcow2.has_backing_file() || qcow2.has_data_file() => false,
        Some(qcow2) => (0..image.size.min(image.head.len() as u64))
            .step_by(512)
            .all(|place| {
                let sector = qcow2.read(&image.file, place, 512);
                sector.is_ok_and(|it| it.is_none_or(|bytes| is_zero(&bytes)))
            }),
    }
}
