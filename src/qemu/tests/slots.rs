use super::*;
use crate::machine::java;
use crate::machine::record::{RecordError, nearest_machine_type};

/// The slot of each device whose options contain one of `marks`.
fn slots(vm: &str, record: &mut Record, marks: &[&str]) -> Vec<u8> {
    let spec = manifest(vm);
    let plan = plan_on(&spec, &host(&spec, Accelerator::Kvm), record);
    *record = Record::parse(record.to_json().as_bytes()).unwrap();
    let slot = |mark: &&str| {
        let device = values(&plan, "-device")
            .into_iter()
            .find(|device| device.contains(mark))
            .unwrap();
        u8::from_str_radix(device.rsplit_once("addr=0x").unwrap().1, 16).unwrap()
    };
    marks.iter().map(slot).collect()
}

const BUILT_IN: [&str; 6] = [
    "virtio-balloon",
    "virtio-serial",
    "qemu-xhci",
    "virtio-rng",
    "virtio-vga",
    "intel-hda",
];

#[test]
fn no_device_moves_when_others_come_and_go() {
    let mut record = Record::new(1);
    let first =
        "networks: [{name: a, user: {}}, {name: b, user: {}}], disks: [{file: x}, {file: y}]";
    assert_eq!(slots(first, &mut record, &BUILT_IN), [1, 2, 3, 4, 5, 6]);
    assert_eq!(
        slots(first, &mut record, &["net0", "net1", "disk0", "disk1"]),
        [7, 8, 9, 10]
    );
    let fewer = "networks: [{name: b, user: {}}], disks: [{file: y}]";
    assert_eq!(slots(fewer, &mut record, &["net0", "disk0"]), [8, 10]);
    let others = "networks: [{name: b, user: {}}], disks: [{file: z}, {file: y}, {file: x}]";
    assert_eq!(
        slots(others, &mut record, &["net0", "disk0", "disk1", "disk2"]),
        [8, 7, 10, 9]
    );
    assert_eq!(
        slots(first, &mut record, &["net0", "net1", "disk0", "disk1"]),
        [7, 8, 9, 10]
    );
}

#[test]
fn a_java_machine_without_a_nic_keeps_qemus_and_the_shifted_slots() {
    let vm = "disks: [{file: x}]";
    let template = "# pc-q35-1.0\n  - [ \"-machine\", \"pc-q35-9.2,usb=off\" ]";
    let mut record = java::record(&manifest(vm), template);
    assert_eq!(record.machine_type.as_deref(), Some("pc-q35-9.2"));
    assert_eq!(slots(vm, &mut record, &BUILT_IN), [2, 3, 4, 5, 6, 7]);
    assert_eq!(slots(vm, &mut record, &["e1000e", "disk0"]), [1, 8]);
}

#[test]
fn a_java_machine_keeps_its_macs_and_gains_no_hardware() {
    let spec = manifest("networks: [{tap: {}}, {tap: {bridge: br1}}], disks: [{file: x}]");
    let mut record = java::record(&spec, "");
    let plan = plan_on(&spec, &host(&spec, Accelerator::Kvm), &mut record);
    let devices = values(&plan, "-device").join("\n");
    for kept in [
        "net0,mac=52:54:00:12:34:56",
        "net1,mac=52:54:00:12:34:57",
        "num-queues=1,",
        "ide-cd,bus=ide.2",
    ] {
        assert!(devices.contains(kept), "{kept} in {devices}");
    }
    for new in ["pvpanic", "free-page-reporting", "mq=on"] {
        assert!(!devices.contains(new), "{new} in {devices}");
    }
}

#[test]
fn a_java_machine_keeps_its_mac_on_another_bridge() {
    let before = manifest("networks: [{tap: {}}]");
    let mut record = java::record(&before, "");
    plan_on(&before, &host(&before, Accelerator::Kvm), &mut record);
    let spec = manifest("networks: [{tap: {bridge: br1}}]");
    let plan = plan_on(&spec, &host(&spec, Accelerator::Kvm), &mut record);
    assert!(plan.qemu.readable().contains("mac=52:54:00:12:34:56"));
}

#[test]
fn only_a_newly_adopted_java_machine_has_the_parallel_port_and_no_mtu() {
    let spec = manifest("networks: [{tap: {}}, {tap: {mtu: 1400}}]");
    let mut host = host(&spec, Accelerator::Kvm);
    (host.networks.values_mut()).for_each(|nic| nic.bridge_mtu = Some(9000));
    let has = |json: &str| {
        let plan = plan_on(&spec, &host, &mut Record::parse(json.as_bytes()).unwrap());
        ["isa-parallel", "host_mtu=9000", "host_mtu=1400"]
            .map(|it| plan.qemu.readable().contains(it))
    };
    assert_eq!(has(&java::record(&spec, "").to_json()), [true, false, true]);
    let earlier = r#"{"format": 1, "revision": 0, "hadKeys": false, "slots": {}}"#;
    assert_eq!(has(earlier), [false, true, true]);
}

#[test]
fn a_newer_or_damaged_record_is_refused() {
    let parse = |from: &str, to: &str| {
        let mut record = Record::new(1);
        slots("", &mut record, &[]);
        Record::parse(record.to_json().replace(from, to).as_bytes()).unwrap_err()
    };
    assert_eq!(
        Record::parse(br#"{"format": 3, "slots": 0}"#),
        Err(RecordError::Newer("format", 3))
    );
    assert_eq!(
        parse("\"revision\": 1", "\"revision\": 9"),
        RecordError::Newer("hardware revision", 9)
    );
    assert!(matches!(
        parse("\"rng\": 4", "\"rng\": 1"),
        RecordError::Damaged(_)
    ));
    assert!(matches!(parse("}", ""), RecordError::Damaged(_)));
}

#[test]
fn the_nearest_machine_type_is_the_next_newer_one() {
    let help = "Supported machines are:\npc-i440fx-7.1  x\nq35  alias\npc-q35-10.0  x\npc-q35-9.2  x\npc-q35-8.0  x\n";
    assert_eq!(nearest_machine_type("pc-q35-7.0", help), Some("pc-q35-8.0"));
    assert_eq!(
        nearest_machine_type("pc-q35-11.1", help),
        Some("pc-q35-10.0")
    );
    assert_eq!(nearest_machine_type("pc-q35-9.2", help), None);
}
