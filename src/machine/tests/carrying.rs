//! A machine that travels with its guest.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::plugging::{Vm, lists, seen_by_guest};
use super::{host, manifest};
use crate::machine::carried::{Carried, Moment, Origin, Particulars};
use crate::machine::diff::diff;
use crate::machine::facts::Accelerator;
use crate::machine::record::Record;
use crate::machine::{Machine, rename_keys};

fn carry(first: &str, vm: &Vm) -> Result<Carried, String> {
    let spec = manifest(first);
    let carried = Carried::new(Origin {
        machine: &vm.running,
        host: &vm.host,
        machine_type: "pc-q35-7.2",
        discs: spec.cdroms.iter().map(|it| it.image.clone()).collect(),
        particulars: Particulars {
            leading_cpus: spec.cpus.current,
            ..Particulars::default()
        },
        moment: Moment::default(),
        spec: &spec,
    })?;
    Ok(serde_json::from_str(&serde_json::to_string(&carried).unwrap()).unwrap())
}

fn start(vm: &str, revision: u32) -> Vm {
    let mut record = Record::new(revision);
    record.machine_type = Some("pc-q35-7.2".into());
    Vm::start(vm, record)
}

/// On a host whose bridges have another MTU.
fn receive(carried: &Carried, own: &str) -> Vm {
    let spec = carried.spec(&manifest(own), &BTreeMap::new(), |_| true);
    let (mut host, ids) = (host(&spec, Accelerator::Kvm), carried.own_ids(&spec));
    rename_keys(&mut host.disks, &ids);
    rename_keys(&mut host.networks, &ids);
    host.networks
        .values_mut()
        .for_each(|it| it.bridge_mtu = Some(1234));
    carried.correct(&mut host).unwrap();
    let running = carried.machine(&spec, &host);
    Vm { running, host }
}

pub fn sample() -> Carried {
    carry("", &start("", 2)).unwrap()
}

fn all_that_the_guest_sees(machine: &Machine) -> impl PartialEq + std::fmt::Debug + use<> {
    let parts = machine
        .devices
        .iter()
        .map(|it| (it.id.clone(), it.guest.clone()));
    BTreeMap::from_iter(parts)
}

#[test]
fn every_field_of_the_hardware_travels_and_an_edit_of_it_waits_for_a_restart() {
    let rich = "machineUuid: 0b7e3f52-6c1d-4a8e-9f20-3d5a7c914be6, hyperv: true, iommu: true, \
        firmware: secure, useTpm: true, bootMenu: true, cpuModel: 'qemu64,+popcnt', \
        cpuTopology: {sockets: 3, coresPerSocket: 2}, maximumRam: 3G, rtcBase: localtime, \
        rtcClock: host, watchdog: reset, extraArgs: [-name, x], machineType: pc-q35-7.2, \
        display: {outputs: 2, spice: {usbRedirects: 1}}, \
        networks: [tap: {mtu: 1400, mac: '52:54:00:00:00:01'}, user: {net: 10.1.0.0/24, restrict: true}, \
        {name: pxe, user: {}, bootindex: 1}], kernel: {path: k, cmdline: c}, \
        disks: [{file: s, bus: sata}, {file: t, bus: scsi}, \
        {file: a.qcow2, sectorSize: 4096, readOnly: true, bootindex: 2}, cdrom: {image: a.iso}]";
    for revision in 0..=2 {
        for (first, own) in [(rich, ""), ("", rich), (rich, rich)] {
            let holder = start(first, revision);
            let vm = receive(&carry(first, &holder).unwrap(), own);
            assert_eq!(
                all_that_the_guest_sees(&vm.running),
                all_that_the_guest_sees(&holder.running)
            );
            let waiting = |vm: &Vm| {
                diff(&vm.running, &vm.running.edited(&manifest(own), &vm.host)).restart_required
            };
            assert_eq!(waiting(&vm).is_empty(), first == own, "{:?}", waiting(&vm));
            assert_eq!(waiting(&vm), waiting(&holder));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn after_any_edits_any_spec_receives_the_machine_that_ran(
        first in lists(),
        edits in prop::collection::vec((lists(), any::<bool>()), 0..3),
        own in lists(),
        revision in 0..=2u32,
    ) {
        let mut holder = start(&first.text(), revision);
        for (edit, lets_go) in edits {
            holder.edit(&edit.text(), lets_go);
        }
        let carried = carry(&first.text(), &holder);
        prop_assume!(carried.is_ok());
        let vm = receive(&carried.unwrap(), &own.text());
        prop_assert_eq!(seen_by_guest(vm.running.devices.iter()), seen_by_guest(holder.running.devices.iter()));
    }
}

#[test]
fn only_a_machine_that_older_releases_would_misread_has_the_later_format() {
    let format = |vm| carry(vm, &start(vm, 2)).unwrap().format();
    assert_eq!(format("disks: [file: a], networks: [user: {}]"), 1);
    for vm in [
        "disks: [{file: a, bus: sata}]",
        "networks: [{user: {}, bootindex: 1}]",
        "kernel: {path: a}",
        "watchdog: none",
    ] {
        assert_eq!(format(vm), 2, "{vm}");
    }
}

#[test]
fn a_kernel_gives_way_only_if_it_is_gone_or_a_snapshot_names_it() {
    let first = "kernel: {path: theirs, initrd: secret}";
    let carried = carry(first, &start(first, 2)).unwrap();
    let own = manifest("kernel: {path: own}");
    let kernel = |it: &Carried, exists| it.spec(&own, &BTreeMap::new(), |_| exists).kernel;
    assert_eq!(kernel(&carried, true), manifest(first).kernel);
    assert_eq!(kernel(&carried, false), own.kernel);
    assert_eq!(kernel(&carried.confined(&own).unwrap(), true), own.kernel);
    assert_eq!(carried.confined(&manifest("")), Err("a `kernel`".into()));
    let (copy, left_out) = carried.own_spec(&manifest(""));
    assert_eq!((copy.kernel, left_out), (None, vec!["its `kernel`".into()]));
}
