//! What it takes to get from the machine that runs to the one that is wanted.

use std::collections::{BTreeMap, BTreeSet};

use super::device::{Device, Setting};
use super::drives::Drives;
use super::record::{DeviceId, NicTraits};
use super::{Machine, cdrom, root_ports};
use crate::spec::Bus;

#[derive(Clone, Debug, PartialEq)]
pub struct Diff {
    /// These three can be done while the guest runs.
    pub steps: Vec<(DeviceId, Setting)>,
    pub arrivals: Vec<DeviceId>,
    pub departures: Vec<DeviceId>,
    /// Every other change, by its path in a manifest.
    pub restart_required: Vec<String>,
    /// The NICs and disks among those, each with the reason.
    pub held_back: BTreeMap<DeviceId, &'static str>,
    drives: Drives,
    /// What the record is to know the running NICs by.
    nics: Vec<(DeviceId, NicTraits)>,
}

impl Diff {
    /// Notes the steps in the machine that they were worked out for, and returns them. Arrivals
    /// and departures take their time, and are noted one by one.
    pub fn take(&mut self, running: &mut Machine) -> Vec<Setting> {
        running.board.drives.clone_from(&self.drives);
        running.record.nics.extend(self.nics.drain(..));
        for (device, setting) in &self.steps {
            running.set(device, setting);
        }
        self.steps.drain(..).map(|(_, setting)| setting).collect()
    }
}

const NO_PORTS: &str = "only from hardware revision 2 on can it come or go while the guest runs";

const ON_SATA: &str = "a `sata` disk cannot come or go while the guest runs";

/// `wanted` comes from [`Machine::edited`].
pub fn diff(running: &Machine, wanted: &Machine) -> Diff {
    let drives = running.board.drives.edited(&wanted.board.drives);
    let steps = wanted.devices.iter();
    let steps = steps
        .filter_map(|new| step(running, &drives, new))
        .collect();
    let mut paths = board_changes(running, wanted);
    let (mut arrivals, mut departures, mut held_back) = (Vec::new(), Vec::new(), BTreeMap::new());
    let mut hold_back = |device: &Device, changed: Vec<String>, reason| {
        held_back.extend((device.entry.as_ref().and(reason)).map(|why| (device.id.clone(), why)));
        paths.extend(changed);
    };
    let gone = running.devices.iter();
    for old in gone.filter(|old| wanted.device(&old.id).is_none()) {
        match obstacle_to_leaving(running, old) {
            None => departures.push(old.id.clone()),
            reason => hold_back(old, vec![old.field.clone()], reason),
        }
    }
    // The next start gives it the boot disk's place, and it may well have the same file system.
    let boot_disk_goes = (running.boot.disk.as_ref()).is_some_and(|id| wanted.device(id).is_none());
    let is_new_disk = |it: &&Device| it.disk().is_some() && running.device(&it.id).is_none();
    let heir = wanted.devices.iter().find(is_new_disk);
    let heir = heir.filter(|_| boot_disk_goes).map(|it| &it.id);
    for new in &wanted.devices {
        match running.device(&new.id) {
            Some(old) => {
                let is_edited = old.backend.wishes != new.backend.wishes;
                let reason = is_edited.then_some("its settings have changed");
                hold_back(old, device_changes(old, new), reason);
            }
            None => match obstacle_to_coming(running, new, &departures)
                .or((heir == Some(&new.id)).then_some("it replaces the boot disk"))
            {
                None => arrivals.push(new.id.clone()),
                reason => hold_back(new, vec![new.field.clone()], reason),
            },
        }
    }

    let is_covered = |path: &String| {
        let parent = path.rsplit_once('.');
        parent.is_some_and(|(parent, _)| paths.contains(parent))
    };
    let restart_required = paths
        .iter()
        .filter(|path| !is_covered(path))
        .cloned()
        .collect();
    let nics = running.devices.iter().filter_map(|old| {
        let [mut traits, new] = [running, wanted].map(|it| it.record.nics.get(&old.id).cloned());
        match (held_back.contains_key(&old.id), new?) {
            (false, new) => traits = Some(new),
            (true, new) => traits.as_mut()?.position = Some(new.position?),
        }
        Some((old.id.clone(), traits?))
    });
    Diff {
        nics: nics.collect(),
        steps,
        arrivals,
        departures,
        restart_required,
        held_back,
        drives,
    }
}

fn obstacle_to_leaving(running: &Machine, old: &Device) -> Option<&'static str> {
    if !root_ports::fits(&running.board.io_windows, old) {
        return Some(NO_PORTS);
    }
    match old.disk().map(|disk| disk.bus) {
        _ if running.boots_from(old) => Some("it is the boot disk"),
        Some(Bus::Sata) => Some(ON_SATA),
        // With QEMU 10 Linux reaches it by multipath, which the agent cannot trace to a disk.
        Some(Bus::Nvme) => Some("the guest agent cannot tell whether an `nvme` disk is mounted"),
        _ => None,
    }
}

fn obstacle_to_coming(
    running: &Machine,
    new: &Device,
    departures: &[DeviceId],
) -> Option<&'static str> {
    let mut staying = running
        .devices
        .iter()
        .filter(|it| !departures.contains(&it.id));
    if !running.record.revision().root_ports {
        Some(NO_PORTS)
    } else if new.disk().is_some_and(|disk| disk.bus == Bus::Sata) {
        Some(ON_SATA)
    } else if new.has_pod_address() {
        Some("QEMU takes the socket for passt only at its start")
    } else if !root_ports::fits(&running.board.io_windows, new) {
        Some("this run has no spare port for it")
    } else {
        let clashes = staying.any(|old| old.clashes_with(new));
        clashes.then_some("a device that stays until then has its file or its MAC")
    }
}

fn step(running: &Machine, drives: &Drives, new: &Device) -> Option<(DeviceId, Setting)> {
    let (id, setting) = match new.setting.clone()? {
        Setting::Disc { drive, image } => {
            let drive = drives.running(drive)?;
            (cdrom::id(drive), Setting::Disc { drive, image })
        }
        // The size may be meant for another file, and no disk is ever shrunk back.
        Setting::Size(_) if running.device(&new.id)?.backend.wishes != new.backend.wishes => {
            return None;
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
