//! The last valid spec, and what `vmrunner resize` has laid over it.

use std::time::Duration;

use super::event::Step;
use super::work::Launch;
use crate::api::Refusal;
use crate::api::status::Status;
use crate::machine::diff::diff;
use crate::machine::facts::HostFacts;
use crate::machine::record::Record;
use crate::machine::{Machine, Setting};
use crate::spec::{Bytes, Loaded, Password, SpecErrors};

#[derive(Debug)]
pub(super) struct Wanted {
    /// As QEMU was started, with the live steps since.
    pub running: Machine,
    pub host: HostFacts,
    pub record: Record,
    pub latest: Loaded,
    /// These two may be above the running maximum, which then caps them.
    pub cpus: u32,
    pub ram: Bytes,
    /// The last that was written.
    pub reset_counter: i64,
    restart_required: Vec<String>,
    error: Option<String>,
    applied: u64,
    refused: u64,
}

impl Wanted {
    pub fn new(loaded: Loaded, launch: Launch) -> Self {
        let spec = &loaded.spec;
        Self {
            cpus: spec.cpus.current,
            ram: spec.ram.current.unwrap_or(spec.ram.maximum),
            reset_counter: spec.reset_counter,
            running: launch.machine,
            host: launch.host,
            record: launch.record,
            latest: loaded,
            restart_required: Vec::new(),
            error: None,
            applied: 1,
            refused: 0,
        }
    }

    pub fn powerdown_timeout(&self) -> Duration {
        Duration::from_secs(self.latest.spec.powerdown_timeout.into())
    }

    /// Returns the live steps.
    pub fn edit(&mut self, result: Result<Loaded, SpecErrors>, step: &mut Step) -> Vec<Setting> {
        let loaded = match result {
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
        let changes = diff(
            &self.running,
            &self.running.edited(spec, &self.host, &self.record),
        );
        let waiting = &changes.restart_required;
        if *waiting != self.restart_required && !waiting.is_empty() {
            step.warn(format!(
                "these changes wait for a restart: {}",
                waiting.join(", ")
            ));
        }
        self.restart_required.clone_from(waiting);
        changes.take(&mut self.running)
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
        let edited = self.running.edited(spec, &self.host, &self.record);
        let steps = diff(&self.running, &edited).steps;
        for (device, setting) in &steps {
            self.running.set(device, setting);
        }
        steps.into_iter().map(|(_, setting)| setting).collect()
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
        self.cpus = cpus.unwrap_or(self.cpus);
        self.ram = ram.unwrap_or(self.ram);
        Ok(())
    }

    pub fn describe(&self, status: &mut Status) {
        status.restart_required.clone_from(&self.restart_required);
        status.spec_error.clone_from(&self.error);
        status.specs_applied = self.applied;
        status.specs_refused = self.refused;
        status.warnings.extend_from_slice(&self.latest.warnings);
    }
}
