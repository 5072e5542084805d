//! The NICs and disks as the status shows them.

use std::collections::BTreeMap;

use super::tracked::{Stage, Tracked, grows_at_restart, wanted_size};
use crate::api::status::Status;
use crate::api::{DeviceState, DeviceStatus};
use crate::lifecycle::wanted::Wanted;
use crate::machine::disk::FIXED_SIZE;
use crate::machine::{Device, DeviceId};

pub(super) fn describe(all: &BTreeMap<DeviceId, Tracked>, wanted: &Wanted, status: &mut Status) {
    let untracked = Tracked::default();
    let devices = wanted.running.devices.iter().chain(&wanted.coming);
    for device in devices.filter(|it| it.entry.is_some()) {
        let tracked = all.get(&device.id).unwrap_or(&untracked);
        let shown = device_status(device, tracked, all, wanted);
        match shown.state {
            DeviceState::Failed => status.warnings.push(shown.sentence()),
            DeviceState::Adding | DeviceState::Changing | DeviceState::Removing => {
                status.pending.push(shown.sentence());
            }
            _ if tracked.is_growing() && shown.wanted => {
                let title = shown.title();
                status.pending.push(format!("{title}: looking at its size"));
            }
            // The agent is being asked again, after an edit or a SIGHUP.
            _ if tracked.mount.is_some()
                && tracked.pace.attempts() == 0
                && !tracked.pace.is_idle() =>
            {
                status.pending.push(shown.sentence());
            }
            _ => {}
        }
        let waits = tracked.mount.is_some() || (shown.present && grows_at_restart(device, wanted));
        if waits && !status.restart_required.contains(&device.field) {
            status.restart_required.push(device.field.clone());
            status.restart_required.sort_unstable();
        }
        if let (None, Some((job, ..))) = (&status.job, &tracked.job) {
            status.job = Some(job.clone());
        }
        status.warnings.extend_from_slice(&tracked.warnings);
        status.forwards.extend(tracked.forwards.actual());
        status.devices.push(shown);
    }
}

fn device_status(
    device: &Device,
    tracked: &Tracked,
    all: &BTreeMap<DeviceId, Tracked>,
    wanted: &Wanted,
) -> DeviceStatus {
    let (state, reason) = state(device, tracked, all, wanted).unzip();
    let present = tracked.stage == Stage::Present;
    // Until then, they may yet change.
    let has_place = tracked.stage != Stage::Coming;
    let size = wanted.host.disks.get(&device.id).map(|facts| facts.size);
    DeviceStatus {
        kind: device.kind().to_owned(),
        name: device.label.clone().unwrap_or_default(),
        wanted: !wanted.going.contains(&device.id),
        present,
        state: state.unwrap_or_default(),
        reason,
        address: device.address().filter(|_| has_place),
        backend: device
            .backend_name()
            .filter(|_| has_place)
            .map(str::to_owned),
        mac: device.mac().filter(|_| has_place).map(str::to_owned),
        size: size.filter(|_| present),
        desired_size: wanted_size(device).map(|it| it.0).max(size),
    }
}

/// `None` if all is as the spec wants it.
fn state(
    device: &Device,
    tracked: &Tracked,
    all: &BTreeMap<DeviceId, Tracked>,
    wanted: &Wanted,
) -> Option<(DeviceState, String)> {
    use DeviceState::{Adding, Changing, Failed, NeedsRestart, Removing};
    let is_to_go = wanted.changes.departures.contains(&device.id);
    let held_back = wanted.changes.held_back.get(&device.id);
    let held_back = held_back.map(|why| (NeedsRestart, format!("waits for a restart, as {why}")));
    if let Some(problem) = tracked.problem.as_ref().filter(|_| !is_to_go) {
        // Until a first try that has failed half-way is undone.
        let is_undoing = tracked.stage == Stage::Plugging && tracked.pace.attempts() == 0;
        let is_trying = matches!(tracked.stage, Stage::Recording | Stage::Plugging);
        let is_open = is_undoing || (is_trying && held_back.is_some());
        let state = if is_open { Adding } else { Failed };
        return Some((state, problem.clone()));
    }
    let (state, reason) = match (tracked.stage, &tracked.mount) {
        (Stage::Coming, _) if held_back.is_some() => return held_back,
        (Stage::Coming, _) => match (wanted.in_the_way_of(device), &tracked.job) {
            (Some(other), _) => {
                let stays = all.get(&other.id).is_some_and(|it| it.mount.is_some());
                let reason = format!("waits until {} has gone", other.title());
                return Some((if stays { NeedsRestart } else { Adding }, reason));
            }
            (None, Some((.., text))) => (Adding, text.as_str()),
            (None, None) => (Adding, "checking the host"),
        },
        (Stage::Recording, _) => (Adding, "writing its address to the data directory"),
        (Stage::Plugging, _) => (Adding, "plugging it in"),
        (Stage::Present, Some(place)) => {
            let reason =
                format!("the guest has it mounted on {place}; unmount it, or restart the VM");
            return Some((NeedsRestart, reason));
        }
        (Stage::Present, None) if is_to_go && tracked.was_asked_to_leave => (
            Removing,
            "the guest was asked to let go of it, and has not done so yet",
        ),
        (Stage::Present, None) if is_to_go => (Removing, "asking whether the guest uses it"),
        (Stage::Present, None) => {
            let forwards = device.forwards();
            let size = wanted.host.disks.get(&device.id).map(|facts| facts.size);
            if let Some(problem) = tracked.forwards.problem(forwards) {
                return Some((Failed, problem));
            } else if !tracked.forwards.are_met(forwards) {
                (Changing, "its forwards are changing")
            } else if tracked.is_growing() && wanted_size(device).map(|it| it.0) > size {
                (Changing, "growing")
            } else if held_back.is_none() && grows_at_restart(device, wanted) {
                return Some((
                    NeedsRestart,
                    format!("waits for a restart, as {FIXED_SIZE}"),
                ));
            } else {
                return held_back;
            }
        }
    };
    Some((state, reason.to_owned()))
}
