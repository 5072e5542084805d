//! NICs and disks that come and go live, and the root ports that they come to.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::{host, manifest};
use crate::machine::diff::{Diff, diff};
use crate::machine::facts::{Accelerator, HostFacts};
use crate::machine::record::Record;
use crate::machine::{Device, Machine, Part, Value, first_record, java};

/// A spec's NICs and disks, as they are written.
#[derive(Clone, Debug)]
pub struct Lists {
    nics: Vec<String>,
    disks: Vec<String>,
}

impl Lists {
    pub fn text(&self) -> String {
        let (nics, disks) = (self.nics.join(", "), self.disks.join(", "));
        format!("networks: [{nics}], disks: [{disks}]")
    }
}

/// Of each row at most one way to write it, in any order. The first ways are the likely ones.
fn some_of(rows: &'static [&'static [&'static str]]) -> impl Strategy<Value = Vec<String>> {
    let way =
        |row: &&'static [&'static str]| prop_oneof![4 => select(&row[..2]), 1 => select(*row)];
    let ways: Vec<_> = rows.iter().map(way).collect();
    let chosen = ways.prop_flat_map(|all| subsequence(all, 0..=rows.len()));
    chosen
        .prop_shuffle()
        .prop_map(|all| all.into_iter().map(str::to_owned).collect())
}

pub fn lists() -> impl Strategy<Value = Lists> {
    const NICS: &[&[&str]] = &[
        &[
            "{name: a, user: {}}",
            "{name: a, user: {forwards: [{hostPort: 1, guestPort: 1}]}}",
            "{name: a, tap: {}}",
        ],
        &[
            "{user: {}}",
            "{user: {forwards: [{hostPort: 2, guestPort: 2}]}}",
            "{name: u, user: {}}",
        ],
        &[
            "{user: {net: 10.1.0.0/24}}",
            "{user: {net: 10.1.0.0/24}}",
            "{user: {}}",
        ],
        &[
            "{tap: {}}",
            "{tap: {bridge: br1}}",
            "{tap: {device: e1000}}",
        ],
        &[
            "{name: m, tap: {mac: '52:54:00:00:00:01'}}",
            "{name: n, tap: {mac: '52:54:00:00:00:01'}}",
        ],
    ];
    const DISKS: &[&[&str]] = &[
        &[
            "{name: a, file: a}",
            "{name: a, file: a, size: 1Gi}",
            "{name: a, file: a, readOnly: true}",
        ],
        &[
            "{file: b}",
            "{file: b, size: 2Gi}",
            "{file: ./b}",
            "{name: b, file: b}",
        ],
        &[
            "{name: c, file: c}",
            "{name: d, file: c}",
            "{name: c, file: c, bootindex: 1}",
        ],
        &[
            "{file: e}",
            "{file: f}",
            "{file: e, bus: scsi}",
            "{file: f, bus: nvme}",
        ],
    ];
    (some_of(NICS), some_of(DISKS), prop::bool::weighted(0.9)).prop_map(
        |(nics, mut disks, has_boot_disk)| {
            disks.splice(..0, has_boot_disk.then(|| "{file: boot}".to_owned()));
            Lists { nics, disks }
        },
    )
}

/// By slot. It leaves out a `bootindex` that only repeats the firmware's own order.
pub fn seen_by_guest<'a>(
    devices: impl Iterator<Item = &'a Device>,
) -> BTreeMap<Option<u8>, Vec<Part>> {
    let seen = |device: &Device| {
        let mut parts = device.guest.parts.clone();
        for part in &mut parts {
            (part.properties).retain(|it| !matches!(it, ("bootindex", Value::Number(1_000_000..))));
        }
        (device.guest.slot, parts)
    };
    devices.map(seen).collect()
}

pub struct Vm {
    pub running: Machine,
    pub host: HostFacts,
}

impl Vm {
    pub fn start(vm: &str, mut record: Record) -> Self {
        let spec = manifest(vm);
        let host = host(&spec, Accelerator::Kvm);
        let running = Machine::new(&spec, &host, &mut record).unwrap();
        Self { running, host }
    }

    fn restart(&self, vm: &str) -> Self {
        Self::start(
            vm,
            Record::parse(self.running.record.to_json().as_bytes()).unwrap(),
        )
    }

    /// Takes all steps, but for departures unless the guest `lets_go`. Returns what is left.
    pub fn edit(&mut self, vm: &str, lets_go: bool) -> Diff {
        let spec = manifest(vm);
        for _ in 0..100 {
            let wanted = self.running.edited(&spec, &self.host);
            let mut changes = diff(&self.running, &wanted);
            changes.take(&mut self.running);
            let is_free =
                |new: &&Device| !self.running.devices.iter().any(|old| old.clashes_with(new));
            let arrival =
                (changes.arrivals.iter().filter_map(|id| wanted.device(id))).find(is_free);
            match (arrival, changes.departures.first().filter(|_| lets_go)) {
                (Some(new), _) => {
                    let (id, facts) = (new.id.clone(), super::facts_of(new));
                    self.host.disks.extend(facts.0.map(|it| (id.clone(), it)));
                    self.host
                        .networks
                        .extend(facts.1.map(|it| (id.clone(), it)));
                    let wanted = self.running.edited(&spec, &self.host);
                    self.running.attach(&id, &wanted);
                }
                (None, Some(id)) => self.running.detach(id),
                (None, None) => return changes,
            }
        }
        panic!("the edit never ends: {vm}");
    }

    fn listed(&self) -> impl Iterator<Item = &Device> {
        self.running.devices.iter().filter(|it| it.entry.is_some())
    }

    fn places(&self) -> Vec<String> {
        let place = |it: &Device| {
            format!(
                "{} {}",
                it.label.as_ref().unwrap(),
                &it.address().unwrap()[..2]
            )
        };
        self.listed().map(place).collect()
    }

    fn ports(&self) -> usize {
        self.running.board.io_windows.len()
    }
}

fn named_disks(names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let disks = names
        .into_iter()
        .map(|it| format!("{{name: {it}, file: {it}}}"));
    format!("disks: [{}]", Vec::from_iter(disks).join(", "))
}

#[test]
fn a_disk_that_comes_live_has_its_place_in_the_specs_order() {
    let mut vm = Vm::start(&named_disks(["a", "d"]), Record::new(2));
    vm.edit(&named_disks(["a", "c", "d"]), true);
    vm.edit(&named_disks(["a", "b", "c", "d", "e"]), true);
    let labels = vm.running.disks().into_iter().map(|it| it.label);
    assert_eq!(Vec::from_iter(labels), ["a", "b", "c", "d", "e"]);
}

#[test]
fn eight_more_fit_live_and_the_next_start_has_eight_spares_again() {
    let mut vm = Vm::start(&named_disks(0..1), Record::new(2));
    let left = vm.edit(&named_disks(0..10), true);
    assert_eq!(Vec::from_iter(left.held_back.keys()), ["disk name 9"]);
    assert_eq!(
        (vm.listed().count(), left.restart_required),
        (9, vec!["spec.vm.disks".into()])
    );
    assert_eq!(vm.restart(&named_disks(0..10)).ports(), 18);
    assert_eq!(vm.restart(&named_disks(0..72)).ports(), 80);
}

#[test]
fn no_disk_comes_before_the_boot_disk() {
    let mut vm = Vm::start(
        &format!("networks: [user: {{}}], {}", named_disks(["boot"])),
        Record::new(2),
    );
    vm.edit(&named_disks(["boot"]), true);
    vm.edit(
        &format!(
            "networks: [{{name: n, tap: {{}}}}], {}",
            named_disks(["d", "boot"])
        ),
        true,
    );
    assert_eq!(vm.places(), ["d 03", "boot 02", "n 01"]);
    assert_eq!(
        vm.restart(&named_disks(["e", "boot"])).places(),
        ["e 03", "boot 02"]
    );
}

#[test]
fn the_boot_disk_neither_goes_nor_comes_twice_and_its_heir_boots() {
    let mut vm = Vm::start(&named_disks(["boot", "data"]), Record::new(2));
    let left = vm.edit(
        "disks: [{name: root, file: boot}, {name: data, file: data}]",
        true,
    );
    assert_eq!(
        Vec::from_iter(left.held_back.keys()),
        ["disk name boot", "disk name root"]
    );
    let replaced = named_disks(["data", "new"]);
    vm.edit(&replaced, true);
    assert_eq!(vm.places(), ["boot 01", "data 02"]);
    assert_eq!(vm.restart(&replaced).places(), ["data 02", "new 01"]);
    let boots = |vm: Vm| {
        vm.listed()
            .find(|it| vm.running.boots_from(it))
            .unwrap()
            .title()
    };
    assert_eq!(boots(vm.restart(&replaced)), "disk new");
    assert_eq!(
        boots(vm.restart(&named_disks(["new", "boot", "data"]))),
        "disk boot"
    );
}

#[test]
fn a_size_that_is_meant_for_another_file_grows_nothing() {
    let vm = Vm::start("disks: [{name: a, file: a, size: 1Gi}]", Record::new(2));
    let steps = |disk: &str| {
        let spec = manifest(&format!("disks: [{disk}]"));
        diff(&vm.running, &vm.running.edited(&spec, &vm.host)).steps
    };
    assert_eq!(steps("{name: a, file: a, size: 2Gi}").len(), 1);
    assert_eq!(steps("{name: a, file: b, size: 2Gi}"), []);
}

#[test]
fn a_nic_that_needs_io_space_passes_over_a_free_port_without_it() {
    let mut vm = Vm::start("networks: [{name: a, tap: {}}]", Record::new(2));
    vm.edit("networks: []", true);
    vm.edit("networks: [{name: b, tap: {device: e1000}}]", true);
    assert_eq!(vm.places(), ["b 02"]);
}

#[test]
fn an_edit_that_no_start_would_take_is_refused() {
    let vm = Vm::start(&named_disks(0..1), Record::new(1));
    let check = |text: &str| vm.running.check_edit(&manifest(text), &vm.host);
    assert!(
        check(&named_disks(0..25))
            .unwrap_err()
            .contains("no PCI slot")
    );
    assert_eq!(
        check(&format!("hardwareRevision: 2, {}", named_disks(0..25))),
        Ok(())
    );
}

#[test]
fn io_space_is_never_used_up() {
    let nics = |count| {
        format!(
            "networks: [{}]",
            vec!["tap: {device: e1000}"; count].join(", ")
        )
    };
    for (count, more) in [
        (0, named_disks(0..72)),
        (3, named_disks(0..20)),
        (8, String::new()),
    ] {
        let vm = Vm::start(&format!("{}, {more}", nics(count)), Record::new(2));
        let windows = &vm.running.board.io_windows;
        assert_eq!(windows.iter().filter(|it| **it).count(), 8);
        assert!(windows[..count].iter().all(|it| *it));
    }
    assert_eq!(
        first_record(&manifest(&nics(9)), false).revision().number,
        1
    );
}

#[test]
fn moving_up_keeps_the_macs_the_order_and_the_boot_disk() {
    let before = "networks: [user: {}, tap: {}], disks: [file: a]";
    let after = "networks: [user: {}, tap: {}], disks: [file: b, file: a], hardwareRevision: 2";
    for record in [Record::new(1), java::record(&manifest(before), "")] {
        let mut old = Vm::start(before, record);
        let waiting = old.edit(after, true).restart_required;
        assert_eq!(waiting, ["spec.vm.disks", "spec.vm.hardwareRevision"]);
        let new = old.restart(after);
        let macs =
            |vm: &Vm| Vec::from_iter(vm.listed().filter_map(|it| Some(it.mac()?.to_owned())));
        assert_eq!(macs(&new), macs(&old));
        assert_eq!(new.places(), ["0 01", "1 02", "/vms/b 04", "/vms/a 03"]);
        assert!(new.running.boots_from(new.listed().last().unwrap()));
        // Nothing moves it down again.
        let mut later = new.restart(&after.replace("Revision: 2", "Revision: 1"));
        assert_eq!(later.running.devices, new.running.devices);
        assert_eq!(later.edit(after, true).restart_required, [""; 0]);
    }
}

#[test]
fn what_the_revision_cannot_do_is_refused_with_the_way_up() {
    for vm in ["minimumRam: 512Mi", "maximumCpus: 256", &named_disks(0..25)] {
        let spec = manifest(vm);
        let start = |revision| {
            Machine::new(
                &spec,
                &host(&spec, Accelerator::Kvm),
                &mut Record::new(revision),
            )
        };
        assert!(start(1).unwrap_err().contains("`hardwareRevision: 2`"));
        assert!(start(2).is_ok());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn after_any_edits_the_machine_is_that_of_a_cold_start_but_for_what_waits(
        revision in select(&[1, 2, 2, 2][..]),
        first in lists(),
        edits in prop::collection::vec((lists(), any::<bool>()), 1..6),
    ) {
        let mut vm = Vm::start(&first.text(), Record::new(revision));
        for (lists, lets_go) in &edits {
            vm.edit(&lists.text(), *lets_go);
        }
        let last = edits.last().unwrap().0.text();
        let left = vm.edit(&last, true);
        let cold = vm.restart(&last);
        prop_assert_eq!((left.arrivals.len(), left.departures.len()), (0, 0));

        // Before revision 2, a device's names in QEMU follow its place in the list.
        let waits = |it: &Device| left.restart_required.contains(&it.field);
        let is_done = |it: &&Device| !(left.held_back.contains_key(&it.id) || revision < 2 && waits(it));
        let [running, started] = [seen_by_guest(vm.listed().filter(is_done)), seen_by_guest(cold.listed())];
        for device in vm.listed().filter(is_done) {
            let slot = device.guest.slot;
            prop_assert_eq!(running.get(&slot), started.get(&slot));
            let twin = cold.listed().find(|it| it.guest.slot == slot).unwrap();
            prop_assert_eq!((&device.setting, &device.backend.wishes), (&twin.setting, &twin.backend.wishes));
        }
        let mut lacking = cold.listed().filter(|it| !running.contains_key(&it.guest.slot));
        prop_assert!(lacking.all(waits) && vm.listed().filter(|it| !is_done(it)).all(waits));
    }
}
