//! Which device of the record a disk or NIC of an edited spec is.
//!
//! An id follows from the spec alone, so it changes when a device is given a name or an earlier
//! one leaves. The record's entry then moves to the new id, and with it the slot and the MAC.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use uuid::Uuid;

use super::record::{DeviceId, NicTraits, Record};
use super::{disk, network};
use crate::spec::{Disk, Nic, VmSpec};

#[derive(Default)]
pub struct Recognition {
    /// For each id in the spec that is not a new device, its id in the record.
    pub(super) former: BTreeMap<DeviceId, DeviceId>,
    /// A warning for each NIC that could as well be another.
    pub doubts: Vec<String>,
}

pub fn recognise(spec: &VmSpec, uuid: Option<Uuid>, record: &Record) -> Recognition {
    let mut found = Recognition::default();
    disks(&spec.disks, record, &mut found);
    nics(&spec.networks, uuid, record, &mut found);
    found
}

fn disks(disks: &[Disk], record: &Record, found: &mut Recognition) {
    let (same, mut others): (Vec<_>, Vec<_>) =
        (disks.iter()).partition(|it| record.slot(&disk::id(it)).is_some());
    (found.former).extend(same.into_iter().map(|it| (disk::id(it), disk::id(it))));
    // `a.raw` ends both `./a.raw` and `old/a.raw`.
    others.sort_by_key(|it| it.path.components().count());
    for disk in others {
        let is_its_path = |id: &&DeviceId| {
            let written = id.strip_prefix("disk path ");
            written.is_some_and(|written| disk.path.ends_with(tail(Path::new(written))))
        };
        let is_free = |id: &&DeviceId| !found.former.values().any(|taken| taken == *id);
        let candidates = record.slots.keys().filter(is_free).filter(is_its_path);
        if let Some(id) = candidates.max_by_key(|id| id.len()) {
            found.former.insert(disk::id(disk), id.clone());
        }
    }
}

/// What every spelling of a path ends with.
fn tail(path: &Path) -> PathBuf {
    let parts = path.components().rev();
    let parts = parts.take_while(|part| !matches!(part, Component::CurDir | Component::ParentDir));
    Vec::from_iter(parts).into_iter().rev().collect()
}

struct KnownNic<'a> {
    id: &'a DeviceId,
    mac: Option<String>,
    traits: NicTraits,
}

/// Why a NIC is taken for a known one. The best reason comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    SameId,
    SameMac,
    Alike {
        had_left: bool,
        /// Those that the guest can see count first, as a forward may move to another NIC.
        visible_differences: usize,
        is_edited: bool,
        shared: Reverse<usize>,
        differences: usize,
        /// It has been given a name or a MAC, or has lost one.
        is_relabelled: bool,
    },
}

fn nics(nics: &[Nic], uuid: Option<Uuid>, record: &Record, found: &mut Recognition) {
    let wanted = network::identified(nics);
    let traits = network::traits(nics);
    let known = known_nics(uuid, record);
    let mut pairs = Vec::new();
    for (new, (id, nic)) in wanted.iter().enumerate() {
        let pair = |(old, known)| Some((reason(id, nic, &traits[new], known)?, new, old));
        pairs.extend(known.iter().enumerate().filter_map(pair));
    }
    pairs.sort_unstable();
    let mut chosen: Vec<(Reason, usize, usize)> = Vec::new();
    for &(reason, new, old) in &pairs {
        if !chosen.iter().any(|pair| pair.1 == new || pair.2 == old) {
            chosen.push((reason, new, old));
        }
    }

    let is_guess = |reason: Reason| reason > Reason::SameMac;
    for &(reason, new, old) in chosen.iter().filter(|pair| is_guess(pair.0)) {
        let mut rivals = pairs.iter().filter(|it| (it.0, it.1) == (reason, new));
        if known[old].traits.position.is_some()
            && rivals.any(|rival| chosen.iter().all(|pair| pair.2 != rival.2))
        {
            found.doubts.push(format!(
                "a NIC has left the spec that cannot be told apart from {}, which may get its PCI \
                 slot and MAC; give each NIC a `name` before you remove one",
                wanted[new].1.field
            ));
        }
    }

    // Equals keep their order, also where an edit has made them equal or different.
    let are_twins = |(a, of_a): (&str, &NicTraits), (b, of_b): (&str, &NicTraits)| {
        let are_equal = (&of_a.kind, &of_a.settings) == (&of_b.kind, &of_b.settings);
        are_equal && !is_labelled(a) && !is_labelled(b)
    };
    let as_wanted = |new: usize| (wanted[new].0.as_str(), &traits[new]);
    let as_known = |old: usize| (known[old].id.as_str(), &known[old].traits);
    let fits = |new, old| pairs.iter().any(|pair| (pair.1, pair.2) == (new, old));
    chosen.sort_unstable_by_key(|pair| pair.1);
    for a in 0..chosen.len() {
        for b in a + 1..chosen.len() {
            let ((why_a, new_a, old_a), (why_b, new_b, old_b)) = (chosen[a], chosen[b]);
            if old_a > old_b
                && is_guess(why_a.min(why_b))
                && known[old_a].traits.position.is_some()
                && (are_twins(as_known(old_a), as_known(old_b))
                    || are_twins(as_wanted(new_a), as_wanted(new_b)))
                && fits(new_a, old_b)
                && fits(new_b, old_a)
            {
                (chosen[a].2, chosen[b].2) = (old_b, old_a);
            }
        }
    }
    let ids = |(_, new, old): (_, usize, usize)| (wanted[new].0.clone(), known[old].id.clone());
    found.former.extend(chosen.into_iter().map(ids));
}

/// In the order of the last spec, and then those that had left it.
fn known_nics(uuid: Option<Uuid>, record: &Record) -> Vec<KnownNic<'_>> {
    let ids = record.slots.keys().filter(|id| id.starts_with("nic "));
    let known = |id| KnownNic {
        id,
        mac: network::default_mac(id, uuid, record),
        traits: (record.nics.get(id).cloned()).unwrap_or_else(|| traits_in_id(id, record)),
    };
    let mut known: Vec<_> = ids.map(known).collect();
    known.sort_by_key(|nic| nic.traits.position.unwrap_or(usize::MAX));
    known
}

/// An older record has only the id.
fn traits_in_id(id: &str, record: &Record) -> NicTraits {
    let ranked = id.strip_prefix("nic ").filter(|_| !is_labelled(id));
    let (kind, rank) = (ranked.and_then(|id| id.rsplit_once(" #"))).unwrap_or_default();
    NicTraits {
        kind: kind.to_owned(),
        mac: id.strip_prefix("nic mac ").map(str::to_owned),
        settings: Vec::new(),
        // Any start that records the boot order records the NICs that it has.
        position: rank.parse().ok().filter(|_| record.boot.is_none()),
    }
}

fn is_labelled(id: &str) -> bool {
    id.starts_with("nic name ") || id.starts_with("nic mac ")
}

fn reason(id: &str, nic: &Nic, new: &NicTraits, known: &KnownNic) -> Option<Reason> {
    let old = &known.traits;
    if is_labelled(id) && id == known.id {
        return Some(Reason::SameId);
    }
    if nic.name.is_some() && known.id.starts_with("nic name ") {
        return None;
    }
    if new.mac.is_some() && new.mac.as_ref() == old.mac.as_ref().or(known.mac.as_ref()) {
        return Some(Reason::SameMac);
    }
    if new.kind != old.kind || (new.mac.is_some() && old.mac.is_some()) {
        return None;
    }
    let shared = old.settings.iter().filter(|it| new.settings.contains(it));
    let shared = shared.count();
    let differences = match old.settings.len() {
        // Every NIC has a model among its settings, so these were not recorded.
        0 => 0,
        count => (count + new.settings.len()).saturating_sub(2 * shared),
    };
    let visible = |these: &NicTraits, those: &NicTraits| {
        let settings = these.settings.iter().filter(|it| !network::is_forward(it));
        settings.filter(|it| !those.settings.contains(it)).count()
    };
    let visible_differences = differences.min(visible(old, new) + visible(new, old));
    let (is_edited, had_left) = (differences > 0, old.position.is_none());
    let is_relabelled = is_labelled(id) || is_labelled(known.id);
    let may_be_back = !is_relabelled && (!is_edited || id == known.id);
    (!had_left || may_be_back).then_some(Reason::Alike {
        had_left,
        visible_differences,
        is_edited,
        shared: Reverse(shared),
        differences,
        is_relabelled,
    })
}
