//! Which edits are live, and which wait for a restart.

use serde_json::json;

use super::{host, manifest as vm};
use crate::machine::diff::{Diff, diff};
use crate::machine::facts::Accelerator;
use crate::machine::record::Record;
use crate::machine::{Machine, Setting};
use crate::spec::{self, Bytes, VmSpec};

fn edit(before: &VmSpec, after: &VmSpec) -> Diff {
    let (host, mut record) = (host(before, Accelerator::Kvm), Record::default());
    let running = Machine::new(before, &host, &mut record).unwrap();
    diff(&running, &running.edited(after, &host, &record))
}

fn restart_required(before: &VmSpec, after: &VmSpec) -> Vec<String> {
    edit(before, after).restart_required
}

fn spec_of(text: &str) -> VmSpec {
    spec::from_text(text).unwrap().spec
}

fn with_spec(fields: &str) -> String {
    let head = "apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, metadata: {name: a}";
    format!("{{{head}, spec: {{{fields}}}}}")
}

#[test]
fn only_what_has_changed_is_a_step() {
    let steps = |before, after| {
        let steps = edit(&vm(before), &vm(after)).steps.into_iter();
        steps.map(|(_, setting)| setting).collect::<Vec<_>>()
    };
    assert_eq!(
        steps("currentCpus: 3", "currentCpus: 3, firmware: bios"),
        []
    );
    assert_eq!(steps("maximumRam: 2Gi", "maximumRam: 1Gi"), []);
    assert_eq!(
        steps("display: {spice: {}}", "display: {spice: {ticket: a}}"),
        []
    );
    assert_eq!(
        steps("", "currentCpus: 3, currentRam: 512Mi"),
        [
            Setting::Cpus(3),
            Setting::Ram {
                target: Some(Bytes(512 << 20)),
                is_default: false
            }
        ]
    );
    assert_eq!(
        steps("disks: [{cdrom: {image: a}}]", "disks: [{cdrom: {}}]"),
        [Setting::Disc {
            drive: 0,
            image: None
        }]
    );
}

/// The spec before, the spec after, and what then waits for a restart.
const UNDER_VM: &str = "
        currentCpus: 1, currentRam: 512Mi, powerdownTimeout: 5 | |
        disks: [{cdrom: {image: a}}]       | disks: [{cdrom: {}}]             |
        disks: [{cdrom: {}}, {file: a}]    | disks: [{file: a}, {cdrom: {}}]  |
        display: {spice: {ticket: a}}      | display: {spice: {ticket: b}, loggedInUser: ada} |
        display: {spice: {}}               | displays: [{spice: {}}]          |
        maximumRam: 1Gi                    | maximumRam: 1024 MiB             |
                                           | firmware: bios, useTpm: true     | firmware useTpm
                                           | currentCpus: 5                   | maximumCpus
                                           | currentRam: 2Gi                  | maximumRam
                                           | cpuTopology: {sockets: 8}        | cpuTopology
                                           | networks: [{user: {}}]           | networks
        disks: [{cdrom: {}}]               |                                  | disks
        disks: [{file: a}]                 | disks: [{file: a, sectorSize: 4096}] | disks
        disks: [{file: a}]                 | disks: [{file: a, sectorSize: 512}] |
        disks: [{file: a, size: 1Gi}]      | disks: [{file: a, size: 2Gi}]    | disks
                                           | display: {spice: {}, outputs: 2} | display.outputs display.spice
        displays: [{spice: {}}]            | displays: [{spice: {port: 1}}]   | displays[0].spice.port
        display: {spice: {}}               | display: {spice: {ticket: a}}    | display.spice.ticket
        display: {spice: {ticket: a}}      | display: {spice: {}}             | display.spice.ticket
        display: {spice: {}}               | display: {spice: {address: '::'}} | display.spice.address
        display: {spice: {}}               | display: {spice: {usbRedirects: 1}} | display.spice.usbRedirects
        display: {spice: {}}               | display: {spice: {streamingVideo: all}} | display.spice.streamingVideo
        disks: [{file: a}]                 | disks: [{file: a}], maximumCpus: 8 | maximumCpus
        disks: [{file: a}, {file: b}]      | disks: [{file: b}, {file: a}]    | disks
        networks: [{name: a, tap: {}}]     | networks: [{name: a, tap: {bridge: b}}] | networks
        networks: [{user: {}}]             | networks: [{user: {forwards: [{hostPort: 0, guestPort: 1}]}}] | networks
                                           | accelerator: tcg, bootMenu: true, cpuModel: max | accelerator bootMenu cpuModel
                                           | extraArgs: [-s], host: b, hyperv: true | extraArgs host hyperv
                                           | machineType: q35, rtcBase: localtime, rtcClock: vm | machineType rtcBase rtcClock
                                           | machineUuid: 0b7e3f52-6c1d-4a8e-9f20-3d5a7c914be6 | machineUuid
        disks: [{file: a, source: 'http://a.test/?1'}] | disks: [{file: a, source: 'http://a.test/?2'}] | disks
";

/// A field that no device and no board takes in would be edited in silence.
#[test]
fn every_field_of_the_spec_is_edited_here() {
    let mut unedited = json!(vm("")).as_object().unwrap().clone();
    for line in UNDER_VM.trim().lines() {
        let specs: Vec<_> = line.split('|').take(2).map(|it| json!(vm(it))).collect();
        unedited.retain(|key, _| specs[0][key] == specs[1][key]);
    }
    let beside_vm = "cloudInit cluster directories guestShutdownStops keepsSavedTemplate logLevel \
                     name pod resetCounter";
    assert_eq!(
        Vec::from_iter(unedited.keys().cloned()).join(" "),
        beside_vm
    );
}

#[test]
fn a_runner_config_without_current_ram_leaves_the_balloon() {
    let config = |ram| {
        spec_of(&format!(
            "/Runner: {{vm: {{name: a, maximumRam: 1Gi, {ram}}}}}"
        ))
    };
    let steps = edit(&config("currentRam: 512Mi"), &config("")).steps;
    assert!(matches!(
        steps[..],
        [(_, Setting::Ram { target: None, .. })]
    ));
}

#[test]
fn edits_under_vm() {
    for line in UNDER_VM.trim().lines() {
        let cells: Vec<_> = line.split('|').collect();
        let paths = cells[2].split_whitespace();
        let expected: Vec<_> = paths.map(|path| format!("spec.vm.{path}")).collect();
        assert_eq!(
            restart_required(&vm(cells[0]), &vm(cells[1])),
            expected,
            "{line}"
        );
    }
}

#[test]
fn edits_beside_vm() {
    let changes = |fields: &str| {
        restart_required(
            &vm(""),
            &spec_of(&with_spec(&format!("vm: {{}}, {fields}"))),
        )
    };
    assert_eq!(
        changes("resetCounter: 1, guestShutdownStops: true"),
        [""; 0]
    );
    assert_eq!(changes("cloudInit: {}"), ["spec.cloudInit"]);
    assert_eq!(changes("image: {source: a}"), ["spec.image"]);
}

#[test]
fn the_managers_instance_id_changes_with_every_edit() {
    let config = |id: &str| {
        spec_of(&format!(
            "/Runner: {{vm: {{name: a}}, cloudInit: {{metaData: {{instance-id: {id}}}}}}}"
        ))
    };
    assert_eq!(restart_required(&config("v1"), &config("v2")), [""; 0]);
    assert_eq!(
        restart_required(&config("v1"), &config("mine")),
        ["spec.cloudInit"]
    );
}
