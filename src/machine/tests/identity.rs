//! Which disk or NIC is which, and which disk boots, from one start to the next.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value as Json;

use super::{host, manifest};
use crate::machine::diff::diff;
use crate::machine::facts::Accelerator;
use crate::machine::recognition::recognise;
use crate::machine::record::Record;
use crate::machine::{Device, Machine, java};

struct Vm {
    record: Record,
    running: Option<(Machine, String)>,
    fresh_variables: bool,
    doubts: Vec<String>,
}

impl Default for Vm {
    fn default() -> Self {
        Self {
            record: Record::new(1),
            running: None,
            fresh_variables: false,
            doubts: Vec::new(),
        }
    }
}

impl Vm {
    /// Also checks that the edit had moved nothing while the VM ran, and that a start which looks
    /// twice sees the same.
    fn start(&mut self, vm: &str) -> Machine {
        let spec = manifest(vm);
        if let Some((running, before)) = self.running.take() {
            let edited = running.edited(&spec, &host(&manifest(&before), Accelerator::Kvm));
            for device in edited.devices.iter().filter(|it| it.label.is_some()) {
                let old = running.device(&device.id);
                assert!(old.is_none_or(|old| old.guest.slot == device.guest.slot));
            }
        }
        let mut host = host(&spec, Accelerator::Kvm);
        host.fresh_variables = self.fresh_variables;
        self.doubts = recognise(&spec, host.uuid, &self.record).doubts;
        let mut machine = Machine::new(&spec, &host, &mut self.record).unwrap();

        let record = self.record.clone();
        let again = Machine::new(&spec, &host, &mut self.record).unwrap();
        assert_eq!((&again, &self.record), (&machine, &record), "{vm}");
        let unedited = diff(&machine, &machine.edited(&spec, &host));
        assert_eq!(unedited.restart_required, [""; 0]);
        machine.has_booted();
        self.record = Record::parse(machine.record.to_json().as_bytes()).unwrap();
        self.running = Some((machine, vm.to_owned()));
        again
    }

    /// As a release leaves it that knows only the first keys.
    fn downgrade(&mut self) {
        let mut json: Json = serde_json::from_str(&self.record.to_json()).unwrap();
        let is_known = |key: &str| !["nics", "boot", "exactlyJava"].contains(&key);
        json.as_object_mut().unwrap().retain(|key, _| is_known(key));
        self.record = Record::parse(json.to_string().as_bytes()).unwrap();
    }
}

/// Of the NICs and then the disks.
fn slots(machine: &Machine) -> Vec<u8> {
    let devices = machine.devices.iter().filter(|it| it.label.is_some());
    devices.filter_map(|it| it.guest.slot).collect()
}

fn macs(machine: &Machine) -> Vec<String> {
    let parts = machine.devices.iter().flat_map(Device::parts);
    parts
        .filter_map(|it| Some(it.text("mac")?.into()))
        .collect()
}

/// The NICs at each start, and their slots at the last. `OLD` is a start by an older release.
const NICS: &str = "
    user: {net: 10.1.0.0/24}, user: {net: 10.2.0.0/24} | user: {net: 10.2.0.0/24} | 8
    user: {net: 10.1.0.0/24}, user: {net: 10.2.0.0/24} | user: {net: 10.2.0.0/24, restrict: true} | 8
    user: {forwards: [{hostPort: 1, guestPort: 1}]}, user: {forwards: [{hostPort: 2, guestPort: 2}]} | user: {forwards: [{hostPort: 3, guestPort: 2}]} | 8
    user: {net: 10.1.0.0/24, forwards: [{hostPort: 1, guestPort: 1}]}, user: {net: 10.2.0.0/24} | user: {net: 10.1.0.0/24}, user: {net: 10.2.0.0/24, forwards: [{hostPort: 1, guestPort: 1}]} | 7 8
    tap: {device: e1000e}, tap: {}  | tap: {} | 8
    tap: {}, tap: {mtu: 1400}       | tap: {mtu: 1400}, tap: {} | 8 7
    tap: {}, tap: {mtu: 1400}       | tap: {mtu: 1400} | tap: {} | 8
    tap: {}, tap: {mtu: 1400}       | tap: {mtu: 1400} | tap: {}, tap: {mtu: 1400} | 7 8
    tap: {mtu: 1400}                | tap: {}, tap: {mtu: 1400} | 8 7
    tap: {mtu: 1400}, tap: {}       | tap: {}, tap: {} | 7 8
    tap: {}, tap: {}                | tap: {mtu: 1400}, tap: {} | 7 8
    tap: {mtu: 1400}, tap: {}, tap: {} | tap: {}, tap: {} | 8 9
    tap: {}, tap: {}                | {name: a, tap: {}}, tap: {} | 7 8
    tap: {}, tap: {}                | {name: a, tap: {}}, {name: b, tap: {}} | {name: b, tap: {}} | 8
    tap: {}                         | {name: a, tap: {}}, tap: {} | 8 7
    user: {}, tap: {}               | {name: a, tap: {}} | tap: {} | 8
    user: {}, tap: {}               | tap: {mac: '52:54:00:00:00:01'} | 8
    user: {}, tap: {}               | tap: {bridge: br1} | 7
    user: {}, {name: a, tap: {}}    | {name: b, tap: {}} | 7
    user: {}, tap: {mac: '52:54:00:00:00:01'} | tap: {mac: '52:54:00:00:00:02'} | 7
    user: {}, tap: {mac: '52:54:00:00:00:01'} | {name: a, user: {mac: '52:54:00:00:00:01'}} | 8
    tap: {}, tap: {mtu: 1400}       | OLD | tap: {}, tap: {mtu: 1400} | tap: {mtu: 1400} | 8
    tap: {}, tap: {}                | OLD | {name: a, tap: {}}, tap: {} | 7 8
    tap: {}                         | OLD | {name: a, tap: {mtu: 1400}}, tap: {} | 8 7
    tap: {}, tap: {mtu: 1400}       | tap: {mtu: 1400} | OLD | tap: {mtu: 1400} | 8
";

/// Returns the last machine, and the last cell.
fn follow(line: &str, spec: impl Fn(&str) -> String) -> (Machine, &str) {
    let (starts, expected) = line.rsplit_once('|').unwrap();
    let mut vm = Vm::default();
    for start in starts.split('|') {
        match start.trim() {
            "OLD" => vm.downgrade(),
            start => drop(vm.start(&spec(start))),
        }
    }
    (vm.running.unwrap().0, expected.trim())
}

#[test]
fn a_nic_keeps_its_slot() {
    for line in NICS.trim().lines() {
        let (machine, expected) = follow(line, |nics| format!("networks: [{nics}]"));
        let slots: Vec<_> = slots(&machine).iter().map(u8::to_string).collect();
        assert_eq!(slots.join(" "), expected, "{line}");
    }
}

#[test]
fn a_nic_keeps_its_mac_when_that_is_written_down_or_another_leaves() {
    let both = "networks: [tap: {}, tap: {}]";
    for record in [Record::new(1), java::record(&manifest(both), "")] {
        let mut vm = Vm {
            record,
            ..Vm::default()
        };
        let own = macs(&vm.start(both));
        let written = |mac| format!("tap: {{mac: '{mac}'}}");
        let swapped = vm.start(&format!("networks: [{}, tap: {{}}]", written(&own[1])));
        assert_eq!(slots(&swapped), [8, 7]);
        assert_eq!(macs(&swapped), [own[1].as_str(), &own[0]]);
        vm.start(&format!("networks: [{}]", written(&own[1])));
        assert_eq!(macs(&vm.start("networks: [tap: {}]")), own[1..]);
    }
}

#[test]
fn a_guess_between_equal_nics_is_a_warning_once() {
    let mut vm = Vm::default();
    let mut doubts = |nics| {
        vm.start(&format!("networks: [{nics}]"));
        vm.doubts.len()
    };
    assert_eq!(doubts("tap: {mtu: 1400}, tap: {}, tap: {}"), 0);
    assert_eq!(doubts("tap: {}, tap: {}"), 0);
    assert_eq!(doubts("tap: {}"), 1);
    assert_eq!(doubts("tap: {}"), 0);
}

/// After a start with a NIC in slot 7 and `a` in 8: the disks at each start, without the NIC, and
/// at the last the boot disk's slot and the devices that BIOS is told of.
const DISKS: &str = "
    file: a                             | 8
    file: a, file: b                    | 8 a
    file: b, file: a                    | file: a, file: b | 8 a
    file: b, file: ./a                  | 8 ./a
    file: b, {name: n, file: a}         | 8 n
    file: a, file: b, cdrom: {}         | 8 a
    file: a, file: b, {cdrom: {}, bootindex: 1} | 8 a
    file: a, {file: b, bootindex: 1}    | 7
    file: a, {file: b, bootindex: 1}    | file: a, file: b | 8 a
    file: a, file: b                    | file: moved, file: b | 8 moved
    file: a, file: b                    | file: b | 7
    file: a, file: b                    | file: b | file: b, file: a | 8 a
    file: a, file: b                    | file: b | file: b, file: c | 7
    OLD | file: a, file: b              | 8 a
    OLD | {name: n, file: a}, file: b   | 8 n
    file: a, file: b | OLD              | file: a, file: b | 7
";

fn told(machine: &Machine) -> Vec<String> {
    let index = |device: &Device| {
        let mut properties = device.parts().flat_map(|part| &part.properties);
        properties.find_map(|property| match property {
            ("bootindex", crate::machine::Value::Number(index @ 100..)) => Some(*index),
            _ => None,
        })
    };
    let mut told = Vec::from_iter(machine.devices.iter().filter(|it| index(it).is_some()));
    told.sort_by_key(|device| index(device));
    let name = |device: &Device| device.id.rsplit(' ').next().unwrap().to_owned();
    told.into_iter().map(name).collect()
}

#[test]
fn the_boot_disk_stays_the_boot_disk() {
    for line in DISKS.trim().lines() {
        let line = format!("FIRST | {line}");
        let (machine, expected) = follow(&line, |disks| match disks {
            "FIRST" => "firmware: bios, networks: [user: {}], disks: [file: a]".into(),
            _ => format!("firmware: bios, networks: [], disks: [{disks}]"),
        });
        let slot = machine.devices.iter().find(|it| machine.boots_from(it));
        let slot = slot.unwrap().guest.slot.unwrap();
        let found = format!("{slot} {}", told(&machine).join(" "));
        assert_eq!(found.trim(), expected, "{line}");
    }
}

#[test]
fn uefi_is_told_the_order_only_when_its_own_is_lost() {
    let mut vm = Vm::default();
    vm.start("networks: [user: {}, tap: {}], disks: [file: a]");
    let later = "networks: [tap: {}], disks: [file: b, file: a, cdrom: {}]";
    assert_eq!(told(&vm.start(later)), ["cd0", "a", "b"]);
    assert_eq!(told(&vm.start(later)), [""; 0]);
    vm.fresh_variables = true;
    assert_eq!(told(&vm.start(later)), ["cd0", "a", "b"]);
    vm.fresh_variables = false;
    let replaced = "networks: [], disks: [file: b, file: c]";
    assert_eq!(told(&vm.start(replaced)), ["c", "b"]);
    assert_eq!(told(&vm.start(replaced)), [""; 0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    /// An older release finds the same slots, and so does this one after it.
    #[test]
    fn a_start_without_an_edit_moves_nothing(
        starts in prop::collection::vec(prop::collection::vec(0..9_usize, 0..6), 1..6),
    ) {
        let nic = |(index, kind): (usize, &usize)| {
            let link = ["tap: {}", "tap: {mtu: 1400}", "user: {}"][kind % 3];
            let name = if *kind < 6 { String::new() } else { format!("name: n{index}, ") };
            format!("{{{name}{link}}}")
        };
        let mut vm = Vm::default();
        for (number, kinds) in starts.iter().enumerate() {
            let nics = Vec::from_iter(kinds.iter().enumerate().map(nic)).join(", ");
            let spec = format!("networks: [{nics}]");
            let first = vm.start(&spec);
            if number % 3 == 2 {
                vm.downgrade();
            }
            prop_assert_eq!(vm.start(&spec).devices, first.devices);
        }
    }
}
