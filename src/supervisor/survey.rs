//! Looks at the host and the data directory for one spec, and changes nothing.
//!
//! `run` stops at any failure, `plan` shows them as warnings, and `doctor` shows every finding.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::api::Failure;
use crate::host::tap::TapMaker;
use crate::host::{self, Findings, Leases, Look, Settings, Verdict};
use crate::machine::facts::{DiskFacts, HostFacts, NetworkFacts};
use crate::machine::record::Record;
use crate::machine::{DeviceId, Machine, disk};
use crate::qemu::extra_args;
use crate::spec::{Disk, VmSpec};
use crate::store::data_dir::Stored;
use crate::store::{extra_drives, identity, images, outlook};

pub struct Survey {
    pub findings: Findings,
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
        let mut look = Look {
            spec,
            settings,
            findings: Findings::default(),
            leases: Leases::new(),
        };
        let qemu = host::programs::qemu(&mut look);
        let swtpm = host::programs::swtpm(&mut look);
        let accelerator = host::kvm::accelerator(&mut look);
        identity::check_directory(&mut look);
        outlook::check_files(&mut look);
        check_place(&mut look);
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
        let _gdb = host::ports::gdb(&mut look);
        let (tap_maker, networks) = check_networks(&mut look);
        let spice_port = host::ports::spice(&mut look);
        let extra_args =
            extra_args::effects(&[&spec.extra_args[..], &settings.extras.arguments].concat());
        let memory_limit = host::memory::check(&mut look, accelerator, extra_args);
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
            spice_port,
            lacks_ipv4: spice_port.is_some() && host::ports::lacks_ipv4(tap_maker.is_some()),
            native_aio,
            memory_limit,
            extra_args,
        };
        let mut survey = Self {
            findings: look.findings,
            facts,
            stored,
            record,
            variables_template,
            tap_maker,
            leases: look.leases,
        };
        // For the slots, of which there may be too few.
        survey.machine(spec)?;
        Ok(survey)
    }

    pub fn machine(&mut self, spec: &VmSpec) -> Result<Machine, Failure> {
        Machine::new(spec, &self.facts, &mut self.record).map_err(Failure::bad_input)
    }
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
            } else {
                look.findings.fine("disk", format!("{path} will be made"));
            }
        }
        Err(failure) => look
            .findings
            .add("disk", Verdict::Failure(failure.exit), failure.message),
    }
    facts
}
