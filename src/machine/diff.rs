//! What it takes to get from the machine that runs to the one that is wanted.

use std::collections::BTreeSet;

use super::Machine;
use super::device::{Device, Setting};
use super::record::DeviceId;

#[derive(Debug, PartialEq)]
pub struct Diff {
    /// What can be done while the guest runs.
    pub steps: Vec<(DeviceId, Setting)>,
    /// Every other change, by its path in a manifest.
    pub restart_required: Vec<String>,
}

/// `wanted` comes from [`Machine::edited`].
pub fn diff(running: &Machine, wanted: &Machine) -> Diff {
    let mut steps = Vec::new();
    let mut paths = board_changes(running, wanted);
    for new in &wanted.devices {
        let Some(old) = running.device(&new.id) else {
            paths.insert(new.field.clone());
            continue;
        };
        paths.extend(device_changes(old, new));
        if let (Some(old), Some(setting)) = (&old.setting, &new.setting)
            && old != setting
        {
            steps.push((new.id.clone(), setting.clone()));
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
    }
}

fn board_changes(running: &Machine, wanted: &Machine) -> BTreeSet<String> {
    let (old, mut new) = (running.board.fields(), wanted.board.fields());
    new.retain(|path, value| old.get(path) != Some(value));
    // Beside a topology, the maximum only follows from it.
    if wanted.board.cpu_topology.is_some() {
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
