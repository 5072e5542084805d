//! The last valid spec, and what `vmrunner resize` has laid over it.

use std::time::Duration;

use super::event::Step;
use super::preview::Baseline;
use super::recording::Recording;
use super::work::Launch;
use crate::api::Refusal;
use crate::api::status::Status;
use crate::machine::diff::{Diff, diff};
use crate::machine::facts::HostFacts;
use crate::machine::{Device, DeviceId, Machine, Setting, ram_sizes};
use crate::spec::{Bytes, Loaded, Password, SpecErrors, VmSpec};

#[derive(Debug)]
pub(super) struct Wanted {
    /// As QEMU was started, with the live steps since.
    pub running: Machine,
    pub host: HostFacts,
    pub recording: Recording,
    /// From that machine to the latest spec's.
    pub changes: Diff,
    /// The NICs and disks that only the spec has, and those that only the machine has.
    pub coming: Vec<Device>,
    pub going: Vec<DeviceId>,
    /// What the machine was built from.
    pub first: VmSpec,
    pub latest: Loaded,
    /// These two may be above the running maximum, which then caps them.
    pub cpus: u32,
    pub ram: Bytes,
    /// The last that was written.
    pub reset_counter: i64,
    /// What was found to fit the host at the start.
    first_footprint: Bytes,
    overhead: Bytes,
    error: Option<String>,
    applied: u64,
    refused: u64,
}

impl Wanted {
    pub fn new(mut loaded: Loaded, launch: Launch) -> Self {
        let cpus = launch.incoming.as_ref().map(|it| it.machine.moment.cpus);
        if let Some(incoming) = launch.incoming {
            loaded.spec = incoming.spec;
        }
        let spec = &loaded.spec;
        Self {
            first: spec.clone(),
            cpus: cpus.unwrap_or(spec.cpus.current),
            ram: spec.ram.current.unwrap_or(spec.ram.maximum),
            reset_counter: spec.reset_counter,
            first_footprint: ram_sizes::footprint(spec),
            overhead: ram_sizes::overhead(spec),
            recording: Recording::new(launch.machine.record.clone()),
            changes: diff(&launch.machine, &launch.machine),
            coming: Vec::new(),
            going: Vec::new(),
            running: launch.machine,
            host: launch.host,
            latest: loaded,
            error: None,
            applied: 1,
            refused: 0,
        }
    }

    /// It was made up for a guest that has arrived, and the runner's own is to count as the first.
    pub fn forget_first_spec(&mut self) {
        self.applied = 0;
    }

    pub fn powerdown_timeout(&self) -> Duration {
        Duration::from_secs(self.latest.spec.powerdown_timeout.into())
    }

    /// Returns the live steps.
    pub fn edit(&mut self, result: Result<Loaded, SpecErrors>, step: &mut Step) -> Vec<Setting> {
        let check = |loaded: Loaded| match self.running.check_edit(&loaded.spec, &self.host) {
            Ok(()) => Ok(loaded),
            Err(why) => Err(SpecErrors(vec![why], None)),
        };
        let loaded = match result.and_then(check) {
            Ok(loaded) => loaded,
            Err(errors) => {
                for error in &errors.0 {
                    step.error(format!("the edit changes nothing: {error}"));
                }
                self.error = Some(errors.to_string());
                self.refused += 1;
                return errors
                    .1
                    .map_or_else(Vec::new, |it| self.follow_password(it));
            }
        };
        if self.error.take().is_some() {
            step.info("the spec is valid again");
        }
        self.applied += 1;
        for warning in loaded
            .warnings
            .iter()
            .filter(|new| !self.latest.warnings.contains(new))
        {
            step.warn(warning);
        }
        let before = std::mem::replace(&mut self.latest, loaded).spec;
        let spec = &self.latest.spec;
        if spec.powerdown_timeout != before.powerdown_timeout {
            step.info(format!(
                "powerdownTimeout: now {} s",
                spec.powerdown_timeout
            ));
        }
        if spec.on_termination != before.on_termination {
            step.info(format!("onTermination: now {}", spec.on_termination.name()));
        }
        let waited = std::mem::take(&mut self.changes.restart_required);
        let steps = self.compare();
        let waiting = &self.changes.restart_required;
        if *waiting != waited && !waiting.is_empty() {
            step.warn(format!(
                "these changes wait for a restart: {}",
                waiting.join(", ")
            ));
        }
        steps
    }

    /// Returns the live steps, of which there are some only after an edit.
    fn compare(&mut self) -> Vec<Setting> {
        let edited = self.running.edited(&self.latest.spec, &self.host);
        self.changes = diff(&self.running, &edited);
        let only_in = |these: &Machine, those: &Machine| -> Vec<Device> {
            let listed = these.devices.iter().filter(|it| it.entry.is_some());
            listed
                .filter(|it| those.device(&it.id).is_none())
                .cloned()
                .collect()
        };
        self.coming = only_in(&edited, &self.running);
        self.going = only_in(&self.running, &edited)
            .into_iter()
            .map(|it| it.id)
            .collect();
        self.changes.take(&mut self.running)
    }

    /// As it runs, or else as it is to come.
    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        (self.running.device(id)).or_else(|| self.coming.iter().find(|it| it.id == *id))
    }

    /// Whether this arrival is still one, and of the same kind.
    pub fn still_awaits(&self, device: &Device) -> bool {
        let now = self.device(&device.id).map(|it| &it.backend.wishes);
        self.changes.arrivals.contains(&device.id) && now == Some(&device.backend.wishes)
    }

    /// The departure that an arrival has to wait for.
    pub fn in_the_way_of(&self, arrival: &Device) -> Option<&Device> {
        let mut departures = self
            .changes
            .departures
            .iter()
            .filter_map(|id| self.device(id));
        departures.find(|it| it.clashes_with(arrival))
    }

    /// For an arrival whose facts are known.
    pub fn attach(&mut self, id: &DeviceId) {
        let edited = self.running.edited(&self.latest.spec, &self.host);
        self.running.attach(id, &edited);
        self.recording.hurry();
        self.compare();
    }

    pub fn detach(&mut self, id: &DeviceId) {
        self.running.detach(id);
        self.host.disks.remove(id);
        self.host.networks.remove(id);
        self.compare();
    }

    pub fn is_stored(&self) -> bool {
        self.recording.has(&self.running.record)
    }

    pub fn baseline(&self) -> Baseline {
        Baseline {
            running: self.running.clone(),
            host: self.host.clone(),
            spec: self.latest.spec.clone(),
            reset_counter: self.reset_counter,
        }
    }

    /// For RAM that is plugged after the start, whose own check could not see it.
    pub fn memory_warning(&self) -> Option<String> {
        let ram = self.ram.min(self.running.board.maximum_ram);
        let needed = Bytes(ram.0.saturating_add(self.overhead.0));
        let limit = self
            .host
            .memory_limit
            .filter(|limit| needed > self.first_footprint.max(*limit))?;
        Some(format!(
            "the memory limit was {limit} at the start, but {ram} of RAM and the overhead may take \
             {needed}; raise the limit, or the OOM killer may end the VM"
        ))
    }

    /// Changes the password of the last valid spec, and nothing else.
    fn follow_password(&mut self, password: Password) -> Vec<Setting> {
        let spec = &mut self.latest.spec;
        let Some(current) = spec
            .display
            .spice
            .as_mut()
            .and_then(|it| it.password.as_mut())
        else {
            return Vec::new();
        };
        *current = password;
        self.compare()
    }

    pub fn resize(&mut self, cpus: Option<u32>, ram: Option<Bytes>) -> Result<(), Refusal> {
        let board = &self.running.board;
        if let Some(cpus) = cpus.filter(|cpus| !(1..=board.maximum_cpus).contains(cpus)) {
            return Err(Refusal::OutOfRange {
                wanted: format!("{cpus} CPUs"),
                most: board.maximum_cpus.to_string(),
                field: "maximumCpus",
            });
        }
        if let Some(ram) = ram.filter(|ram| !(1..=board.maximum_ram.0).contains(&ram.0)) {
            return Err(Refusal::OutOfRange {
                wanted: format!("{ram} of RAM"),
                most: board.maximum_ram.to_string(),
                field: "maximumRam",
            });
        }
        let least = board.ram_bounds().least;
        if ram.is_some_and(|ram| ram < least) {
            return Err(Refusal::Failed(format!(
                "the guest keeps {least}, as a PCI device of the host keeps the balloon from \
                 freeing anything; a lower minimumRam lets it have less"
            )));
        }
        self.cpus = cpus.unwrap_or(self.cpus);
        self.ram = ram.unwrap_or(self.ram);
        Ok(())
    }

    pub fn describe(&self, status: &mut Status) {
        (status.restart_required).clone_from(&self.changes.restart_required);
        status.spec_error.clone_from(&self.error);
        status.specs_applied = self.applied;
        status.specs_refused = self.refused;
        status.warnings.extend_from_slice(&self.latest.warnings);
        status.warnings.extend(self.memory_warning());
    }
}
