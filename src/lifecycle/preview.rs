//! What an edit would do to the running VM, from the same diff that would do it.

use std::collections::BTreeMap;

use crate::api::{LiveChange, Preview};
use crate::machine::diff::{Diff, diff};
use crate::machine::disk::FIXED_SIZE;
use crate::machine::facts::HostFacts;
use crate::machine::{Device, DeviceId, Machine, Setting};
use crate::spec::{Bytes, Forward, VmSpec};

/// A copy of all that an edit is compared with.
pub struct Baseline {
    pub running: Machine,
    pub(super) host: HostFacts,
    pub(super) spec: VmSpec,
    pub(super) reset_counter: i64,
}

pub struct Forecast<'a> {
    before: &'a Baseline,
    spec: &'a VmSpec,
    wanted: Machine,
    changes: Diff,
}

impl Baseline {
    pub fn check(&self, spec: &VmSpec) -> Result<(), String> {
        self.running.check_edit(spec, &self.host)
    }

    pub fn forecast<'a>(&'a self, spec: &'a VmSpec) -> Forecast<'a> {
        let wanted = self.running.edited(spec, &self.host);
        Forecast {
            changes: diff(&self.running, &wanted),
            before: self,
            spec,
            wanted,
        }
    }
}

fn change(action: &str, subject: impl ToString, detail: impl ToString) -> LiveChange {
    LiveChange {
        action: action.to_owned(),
        subject: subject.to_string(),
        detail: detail.to_string(),
    }
}

impl Forecast<'_> {
    pub fn arrivals(&self) -> impl Iterator<Item = &Device> {
        (self.changes.arrivals.iter()).filter_map(|id| self.wanted.device(id))
    }

    pub fn departures(&self) -> impl Iterator<Item = &Device> {
        (self.changes.departures.iter()).filter_map(|id| self.before.running.device(id))
    }

    /// `mounts` has where the guest has mounted any of the departures.
    pub fn preview(&self, mounts: &BTreeMap<DeviceId, String>) -> Preview {
        let mut preview = Preview {
            name: self.before.running.board.name.to_string(),
            restart_required: self.changes.restart_required.clone(),
            ..Preview::default()
        };
        let (kept, going): (Vec<_>, Vec<_>) = self
            .departures()
            .partition(|it| mounts.contains_key(&it.id));
        let mut hold_back = |device: &Device, why: &str| {
            preview.restart_required.push(device.field.clone());
            let title = device.title();
            (preview.warnings).push(format!("{title} waits for a restart, as {why}"));
        };
        for (id, why) in &self.changes.held_back {
            let device = self.before.running.device(id).or(self.wanted.device(id));
            device.into_iter().for_each(|device| hold_back(device, why));
        }
        for (device, place) in kept.iter().filter_map(|it| Some((it, mounts.get(&it.id)?))) {
            hold_back(device, &format!("the guest has it mounted on {place}"));
        }
        let at = |device: &Device| format!("at {}", device.address().unwrap_or_default());
        let mut live = Vec::from_iter(going.iter().map(|it| change("remove", it.title(), at(it))));
        for device in self.arrivals() {
            match kept.iter().find(|it| it.clashes_with(device)) {
                Some(other) => hold_back(device, &format!("{} has its file", other.title())),
                None => live.push(change("add", device.title(), at(device))),
            }
        }
        for (id, setting) in &self.changes.steps {
            let Some(device) = self.before.running.device(id) else {
                continue;
            };
            let changes = self.step(device, setting);
            match device.disk().is_some_and(|disk| !disk.bus.grows_live()) {
                true => changes.iter().for_each(|_| hold_back(device, FIXED_SIZE)),
                false => live.extend(changes),
            }
        }
        let (old, new) = (&self.before.spec, self.spec);
        if old.powerdown_timeout != new.powerdown_timeout {
            live.push(change(
                "set",
                "powerdownTimeout",
                format!("to {} s", new.powerdown_timeout),
            ));
        }
        if old.on_termination != new.on_termination {
            let way = new.on_termination.name();
            live.push(change("set", "onTermination", format!("to {way}")));
        }
        if old.guest_shutdown_stops != new.guest_shutdown_stops {
            live.push(change(
                "set",
                "guestShutdownStops",
                format!("to {}", new.guest_shutdown_stops),
            ));
        }
        preview.restart_required.sort_unstable();
        preview.restart_required.dedup();
        Preview { live, ..preview }
    }

    fn step(&self, device: &Device, setting: &Setting) -> Vec<LiveChange> {
        let board = &self.before.running.board;
        let set = |subject: &str, value: &dyn ToString| {
            Some(change("set", subject, format!("to {}", value.to_string())))
        };
        Vec::from_iter(match setting {
            Setting::Cpus(count) => set("CPUs", &board.maximum_cpus.min(*count)),
            Setting::Ram { target, .. } => {
                target.and_then(|it| set("RAM", &it.min(board.maximum_ram)))
            }
            Setting::Disc { drive, image } => {
                let image = image.as_ref().map_or("empty".into(), ToString::to_string);
                set(&format!("CD drive {drive}"), &image)
            }
            Setting::Password(_) => set("the display password", &"a new one"),
            Setting::LoggedInUser(user) => {
                let name = user.as_ref().and_then(|it| it.name());
                set("the logged-in user", &name.unwrap_or("nobody"))
            }
            Setting::ResetCounter(count) => (*count > Some(self.before.reset_counter))
                .then(|| change("reset", "the guest", "as resetCounter goes up")),
            Setting::Size(size) => {
                let now = self
                    .before
                    .host
                    .disks
                    .get(&device.id)
                    .map(|it| Bytes(it.size));
                let can_grow = device.disk().is_some_and(|disk| !disk.read_only);
                let sizes = now.zip(*size).filter(|(now, size)| can_grow && size > now);
                sizes.map(|(now, size)| {
                    change("grow", device.title(), format!("from {now} to {size}"))
                })
            }
            Setting::Forwards(new) => return forward_changes(device, new),
        })
    }
}

fn forward_changes(device: &Device, new: &[Forward]) -> Vec<LiveChange> {
    let (mut added, mut changes) = (new.to_vec(), Vec::new());
    for old in device.forwards() {
        match added.iter().position(|it| it == old) {
            Some(index) => drop(added.remove(index)),
            None => changes.push(change("remove", "forward", old)),
        }
    }
    changes.extend(added.iter().map(|it| change("add", "forward", it)));
    changes
}
