//! A guest that has run before, from a saved state, a snapshot or its holder's offer, and whether the
//! disks here are its own. All of it blocks, and nothing is written.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::api::{Failure, Way};
use crate::host::Settings;
use crate::lifecycle::Incoming;
use crate::machine::DeviceId;
use crate::machine::carried::{Carried, CarriedDisk};
use crate::machine::record::Saved;
use crate::spec::{Location, VmSpec};
use crate::store::handover::messages::Offer;
use crate::store::marks::{self, Marks};
use crate::store::saved::State;

pub struct Guest {
    pub incoming: Incoming,
    /// `None` if it comes from its holder, or from a snapshot.
    pub state: Option<State>,
    /// The arguments after `--` that it ran with.
    pub arguments: Vec<String>,
}

impl Guest {
    pub(super) fn saved(saved: &Saved, spec: &VmSpec, settings: &Settings) -> Result<Self, String> {
        let (state, contents) = State::open(saved, settings)?;
        let objection = |_: &CarriedDisk, before: &Marks, now: &Marks| {
            marks::change(before, now).map(|how| format!("has changed since the save: {how}"))
        };
        let spec = find_disks(
            &contents.machine,
            &contents.marks,
            spec,
            settings,
            objection,
        )?;
        Ok(Self {
            incoming: Incoming {
                way: Way::Save,
                machine: Arc::new(contents.machine),
                spec,
                id: Some(saved.id.clone()),
            },
            state: Some(state),
            arguments: contents.arguments,
        })
    }

    /// `None` unless this run is a copy of a snapshot with memory.
    pub(super) fn forked(spec: &VmSpec, settings: &Settings) -> Option<Result<Self, Failure>> {
        let (fork, memory) = (settings.fork.as_ref()?, settings.forked_memory()?);
        let guest = |mut machine: Carried| {
            machine.moment.is_paused = false;
            Self {
                incoming: Incoming {
                    way: Way::Save,
                    spec: machine.spec(spec, &BTreeMap::new(), exists),
                    machine: Arc::new(machine),
                    id: None,
                },
                state: None,
                arguments: memory.arguments.clone(),
            }
        };
        Some(fork.machine.confined(spec).map(guest).map_err(|lack| Failure::bad_input(format!(
"the snapshot's guest cannot go on without {lack}, which a copy gets only from a spec of its own; name one that has it with -c"
))))
    }

    pub(super) fn offered(
        offer: Offer,
        spec: &VmSpec,
        settings: &Settings,
    ) -> Result<Self, String> {
        let shares_kernel = settings.node().shares_kernel(&offer.holder.node);
        let objection = |disk: &CarriedDisk, theirs: &Marks, ours: &Marks| {
            let text = "is not the one that the holder is using; both need it on shared storage";
            (!marks::is_same(disk, theirs, ours, shares_kernel)).then(|| text.to_owned())
        };
        let spec = find_disks(&offer.machine, &offer.marks, spec, settings, objection)?;
        Ok(Self {
            incoming: Incoming {
                way: Way::Handover,
                machine: Arc::new(offer.machine),
                spec,
                id: Some(offer.id),
            },
            state: None,
            arguments: offer.arguments,
        })
    }
}

/// Each is where `spec` says, as it may have been moved, or else where it was. Returns the spec to
/// run the guest with.
fn find_disks(
    machine: &Carried,
    marks: &BTreeMap<DeviceId, Marks>,
    spec: &VmSpec,
    settings: &Settings,
    objection: impl Fn(&CarriedDisk, &Marks, &Marks) -> Option<String>,
) -> Result<VmSpec, String> {
    let (mut paths, node) = (machine.new_paths(spec), settings.node());
    for disk in &machine.all_disks() {
        let check = |path: &Path| {
            let found = marks::take(disk, path, &node);
            let found = found.map_err(|why| format!("a disk ({}): {why}", disk.field))?;
            let known = marks.get(&disk.id).cloned().unwrap_or_default();
            let refusal = |why| format!("disk {} ({}) {why}", path.display(), disk.field);
            objection(disk, &known, &found)
                .map(refusal)
                .map_or(Ok(()), Err)
        };
        let new = paths.get(&disk.id).filter(|path| **path != disk.path);
        match new.map(|path| check(path)) {
            Some(Ok(())) => continue,
            Some(Err(why)) if !disk.path.exists() => return Err(why),
            _ => check(&disk.path)?,
        }
        paths.remove(&disk.id);
    }

    Ok(machine.spec(spec, &paths, exists))
}

fn exists(image: &Location) -> bool {
    !matches!(image, Location::Path(path) if !path.exists())
}
