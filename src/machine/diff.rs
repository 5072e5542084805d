//! What it takes to get from the machine that runs to the one that is wanted.

use std::collections::BTreeSet;

use super::device::{Device, Setting};
use super::drives::Drives;
use super::record::DeviceId;
use super::{Machine, cdrom};

#[derive(Debug, PartialEq)]
pub struct Diff {
    /// What can be done while the guest runs.
    pub steps: Vec<(DeviceId, Setting)>,
    /// Every other change, by its path in a manifest.
    pub restart_required: Vec<String>,
    drives: Drives,
}

impl Diff {
    /// Notes the live steps in the machine that they were worked out for, and returns them.
    pub fn take(self, running: &mut Machine) -> Vec<Setting> {
        running.board.drives = self.drives;
        for (device, setting) in &self.steps {
            running.set(device, setting);
        }
        self.steps.into_iter().map(|(_, setting)| setting).collect()
    }
}

/// `wanted` comes from [`Machine::edited`].
pub fn diff(running: &Machine, wanted: &Machine) -> Diff {
    let drives = running.board.drives.edited(&wanted.board.drives);
    let steps = wanted.devices.iter();
    let steps = steps
        .filter_map(|new| step(running, &drives, new))
        .collect();
    let mut paths = board_changes(running, wanted);
    for new in &wanted.devices {
        match running.device(&new.id) {
            Some(old) => paths.extend(device_changes(old, new)),
            None => paths.extend([new.field.clone()]),
        }
    }
    let gone = running
        .devices
        .iter()
        .filter(|old| wanted.device(&old.id).is_none());
    paths.extend(gone.map(|old| old.field.clone()));

    let is_covered = |path: &String| {
        let parent = path.rsplit_once('.');
        parent.is_some_and(|(parent, _)| paths.contains(parent))
    };
    let restart_required = paths
        .iter()
        .filter(|path| !is_covered(path))
        .cloned()
        .collect();
    Diff {
        steps,
        restart_required,
        drives,
    }
}

fn step(running: &Machine, drives: &Drives, new: &Device) -> Option<(DeviceId, Setting)> {
    let (id, setting) = match new.setting.clone()? {
        Setting::Disc { drive, image } => {
            let drive = drives.running(drive)?;
            (cdrom::id(drive), Setting::Disc { drive, image })
        }
        setting => (new.id.clone(), setting),
    };
    (*running.device(&id)?.setting.as_ref()? != setting).then_some((id, setting))
}

fn board_changes(running: &Machine, wanted: &Machine) -> BTreeSet<String> {
    let (old, mut new) = (running.board.fields(), wanted.board.fields());
    new.retain(|path, value| old.get(path) != Some(value));
    if wanted.board.maximum_cpus_follows_from_topology && new.contains_key("spec.vm.cpuTopology") {
        new.remove("spec.vm.maximumCpus");
    }
    new.into_iter().map(|(path, _)| path).collect()
}

fn device_changes(old: &Device, new: &Device) -> Vec<String> {
    let wishes = old.backend.wishes.iter().zip(&new.backend.wishes);
    let changed = wishes.filter(|((_, old), (_, new))| old != new);
    let mut paths: Vec<_> = changed
        .map(|((old_key, _), (new_key, value))| {
            // What is gone is named as it was written.
            match if value.is_null() { *old_key } else { *new_key } {
                "" => new.field.clone(),
                key => format!("{}.{key}", new.field),
            }
        })
        .collect();
    if paths.is_empty() && !old.parts().eq(new.parts()) {
        paths.push(new.field.clone());
    }
    paths
}
