//! The boot order with an installer, another bus, or a NIC that boots.

use super::{host, manifest};
use crate::machine::facts::Accelerator;
use crate::machine::record::Record;
use crate::machine::{Device, Machine};

/// One VM's starts, each with its spec and the order that the firmware is told. A disk is blank at
/// a start whose spec begins with `blank`.
#[track_caller]
fn follow(starts: &[(&str, &str)]) {
    let mut record = Record::new(2);
    for (count, (text, expected)) in starts.iter().enumerate() {
        let spec = manifest(text.trim_start_matches("blank"));
        let mut host = host(&spec, Accelerator::Kvm);
        host.fresh_variables = count == 0;
        (host.disks.values_mut()).for_each(|it| it.is_blank = text.starts_with("blank"));
        let mut machine = Machine::new(&spec, &host, &mut record).unwrap();
        assert_eq!(Machine::new(&spec, &host, &mut record).unwrap(), machine);

        let index = |it: &Device| {
            let index = it.guest.parts.last()?.number("bootindex")?;
            Some((index, it.id.rsplit(' ').next()?.to_owned()))
        };
        let mut told = Vec::from_iter(machine.devices.iter().filter_map(index));
        told.sort_unstable();
        let told = Vec::from_iter(told.into_iter().map(|it| it.1));
        assert_eq!(told.join(" "), *expected, "start {count}: {text}");
        machine.has_booted();
        record = Record::parse(machine.record.to_json().as_bytes()).unwrap();
    }
}

#[test]
fn uefi_is_told_once_that_a_blank_disk_comes_before_the_cd() {
    follow(&[
        ("blank disks: [cdrom: {}, file: a]", "a cd0"),
        ("disks: [cdrom: {}, file: a]", ""),
        ("disks: [cdrom: {}, {file: a, bus: nvme}]", "a cd0"),
        ("disks: [cdrom: {}, {file: a, bus: nvme}]", ""),
        ("disks: [cdrom: {}, file: a]", "a cd0"),
    ]);
}

#[test]
fn no_other_vm_is_told_anything_new() {
    follow(&[
        ("disks: [cdrom: {}, file: a]", ""),
        ("blank disks: [cdrom: {}, file: a]", ""),
        ("blank disks: [cdrom: {}, {file: a, bootindex: 1}]", "a"),
    ]);
}

#[test]
fn what_has_no_index_stays_in_the_order() {
    let installs = "blank disks: [cdrom: {}, {file: a, bootindex: 1}]";
    follow(&[(installs, "a cd0"), (installs, "a cd0")]);
    let network = "networks: [{name: n, user: {}, bootindex: 1000000}]";
    follow(&[
        (
            &format!("{network}, disks: [cdrom: {{}}, file: a]"),
            "n a cd0",
        ),
        (&format!("{network}, disks: [cdrom: {{}}]"), "n cd0"),
    ]);
}

#[test]
fn uefi_is_told_once_that_a_nic_no_longer_boots() {
    let without = "networks: [{name: n, user: {}}], disks: [file: a]";
    follow(&[
        (
            "networks: [{name: n, user: {}, bootindex: 1}], disks: [file: a]",
            "n a",
        ),
        (without, "a"),
        (without, ""),
    ]);
}

#[test]
fn neither_a_watchdog_nor_the_order_of_the_list_changes_another_device() {
    let mut record = Record::new(2);
    let mut start = |text| {
        let spec = manifest(text);
        Machine::new(&spec, &host(&spec, Accelerator::Kvm), &mut record).unwrap()
    };
    let serial = |machine: &Machine| {
        let drive = machine.device(&"disk path a".into())?.guest.parts.last()?;
        drive.text("serial").map(str::to_owned)
    };
    let before = start("disks: [{file: a, bus: sata}, {file: b, bus: sata}]");
    let after = start("disks: [{file: b, bus: sata}, {file: a, bus: sata}], watchdog: reset");
    assert_eq!(serial(&after).unwrap(), serial(&before).unwrap());
    assert_eq!(after.record.slot("watchdog"), Some(0x14));
}
