//! Which edits are live, and which wait for a restart.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{host, manifest as vm};
use crate::machine::diff::{Diff, diff};
use crate::machine::facts::Accelerator;
use crate::machine::record::Record;
use crate::machine::{Machine, Setting};
use crate::spec::{self, Bytes, VmSpec};

fn edit(before: &VmSpec, after: &VmSpec) -> Diff {
    let (host, mut record) = (host(before, Accelerator::Kvm), Record::new(1));
    let running = Machine::new(before, &host, &mut record).unwrap();
    diff(&running, &running.edited(after, &host))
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
        currentCpus: 1, currentRam: 512Mi, powerdownTimeout: 5, onTermination: save | |
        disks: [{cdrom: {image: a}}]       | disks: [{cdrom: {}}]             |
        disks: [{cdrom: {}}, {file: a}]    | disks: [{file: a}, {cdrom: {}}]  |
        display: {spice: {ticket: a}}      | display: {spice: {ticket: b}, loggedInUser: ada} |
        display: {spice: {}}               | displays: [{spice: {}}]          |
        maximumRam: 1Gi                    | maximumRam: 1024 MiB             |
                                           | firmware: bios, useTpm: true     | firmware useTpm
                                           | currentCpus: 5                   | maximumCpus
                                           | currentRam: 2Gi                  | maximumRam
                                           | cpuTopology: {sockets: 8}        | cpuTopology
        cpuTopology: {sockets: 2}          | cpuTopology: {sockets: 2}, maximumCpus: 8 | maximumCpus
        cpuTopology: {sockets: 1}, currentCpus: 4 | cpuTopology: {sockets: 1}, currentCpus: 1 | maximumCpus
                                           | cpuTopology: {sockets: 2}, maximumCpus: 8 | cpuTopology maximumCpus
                                           | networks: [{user: {}}]           | networks
                                           | networks: [{pod: {}}]            | networks
                                           | shares: [{name: a, path: /a}]    | shares
        shares: [{name: a, path: /a}]      | shares: [{name: a, path: /a, readOnly: true}] | shares
                                           | devices: [pci: '03:00.0']        | devices
        devices: [usb: '046d:c52b']        | devices: [usb: '046d:c52c']      | devices
        devices: [claim: {name: a}]        | devices: [claim: {name: b}]      | devices
                                           | watchdog: none                   | watchdog
                                           | kernel: {path: a}                | kernel
        kernel: {path: a, initrd: b}       | kernel: {path: a, cmdline: c}    | kernel.cmdline kernel.initrd
        disks: [{file: a}]                 | disks: [{file: a, bus: sata}]    | disks
        disks: [{file: a}]                 | disks: [{file: a, bus: virtio}]  |
        networks: [{user: {}}]             | networks: [{user: {}, bootindex: 1}] | networks
        watchdog: reset                    | watchdog: poweroff               | watchdog
        disks: [{cdrom: {}}]               |                                  | disks
        disks: [{file: a}]                 | disks: [{file: a, sectorSize: 4096}] | disks
        disks: [{file: a}]                 | disks: [{file: a, sectorSize: 512}] |
        disks: [{file: a, size: 1Gi}]      | disks: [{file: a, size: 2Gi}]    |
                                           | display: {spice: {}, outputs: 2} | display.outputs display.spice
        displays: [{spice: {}}]            | displays: [{spice: {port: 1}}]   | displays[0].spice.port
        display: {spice: {}}               | display: {spice: {ticket: a}}    | display.spice.ticket
        display: {spice: {ticket: a}}      | display: {spice: {}}             | display.spice.ticket
        display: {spice: {}}               | display: {spice: {address: '::'}} | display.spice.address
                                           | display: {vnc: {}}               | display.vnc
        display: {vnc: {}}                 | display: {vnc: {port: 5901}}     | display.vnc.port
        display: {spice: {}}               | display: {spice: {usbRedirects: 1}} | display.spice.usbRedirects
        display: {spice: {}}               | display: {spice: {streamingVideo: all}} | display.spice.streamingVideo
        disks: [{file: a}]                 | disks: [{file: a}], maximumCpus: 8 | maximumCpus
        disks: [{file: a}, {file: b}]      | disks: [{file: b}, {file: a}]    | disks
        networks: [{name: a, tap: {}}]     | networks: [{name: a, tap: {bridge: b}}] | networks
        networks: [{user: {}}]             | networks: [{user: {guestAddress: 10.0.2.50}}] | networks
        networks: [{user: {}}]             | networks: [{user: {forwards: [{hostPort: 0, guestPort: 1}]}}] |
                                           | accelerator: tcg, bootMenu: true, cpuModel: max | accelerator bootMenu cpuModel
                                           | extraArgs: [-s], host: b, hyperv: true | extraArgs host hyperv
                                           | hardwareRevision: 2, iommu: false, minimumRam: 512Mi | hardwareRevision iommu minimumRam
                                           | hardwareRevision: 1, iommu: true |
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

/// The live steps of each spec after the first, on the machine that the first has started.
fn steps_through(specs: impl IntoIterator<Item = VmSpec>) -> Vec<Vec<Setting>> {
    let mut specs = specs.into_iter();
    let first = specs.next().unwrap();
    let (host, mut record) = (host(&first, Accelerator::Kvm), Record::new(1));
    let mut running = Machine::new(&first, &host, &mut record).unwrap();
    let take = |spec| diff(&running, &running.edited(&spec, &host)).take(&mut running);
    specs.map(take).collect()
}

/// Each list of drives in turn, and the discs that it changes. `a1` has the bootindex 1.
#[test]
fn a_drive_keeps_its_disc_when_others_come_go_or_move() {
    let with_drives = |list: &str| {
        let drive = |word: &str| {
            let (image, bootindex) = word.split_at(1);
            format!("{{cdrom: {{image: {image}}}, bootindex: {bootindex} }}")
        };
        let drives: Vec<_> = list.split_whitespace().map(drive).collect();
        vm(&format!("disks: [{}]", drives.join(", ")))
    };
    let describe = |step: &Setting| match step {
        Setting::Disc {
            drive,
            image: Some(image),
        } => {
            format!("{drive}{}", image.to_string().pop().unwrap())
        }
        other => panic!("{other:?}"),
    };
    for (lists, changes) in [
        ("a b | b a", "0b 1a"),
        ("a b | b | c | a c", " | 1c | "),
        ("a | c a | c b | d b | b", " | 0b |  | "),
        ("a b | | b | c", " |  | 1c"),
        ("a | b c", "0b"),
        ("a1 b2 | b2 a1 | c2 a1", " | 1c"),
        ("a1 b2 | c2", "1c"),
        ("a1 | b2", "0b"),
    ] {
        let steps = steps_through(lists.split('|').map(with_drives));
        let line = |steps: &Vec<_>| Vec::from_iter(steps.iter().map(describe)).join(" ");
        assert_eq!(
            Vec::from_iter(steps.iter().map(line)).join(" | "),
            changes,
            "{lists}"
        );
    }
}

/// The live fields, as they are written.
#[derive(Clone, Debug)]
struct Live {
    cpus: Option<u32>,
    mebibytes: Option<u64>,
}

/// Fields that wait for a restart.
#[derive(Clone, Debug)]
struct Waiting {
    fields: Vec<&'static str>,
    /// Each has a disc of its own.
    drives: Vec<u8>,
}

fn live() -> impl Strategy<Value = Live> {
    let (cpus, mebibytes) = (vec![1, 2, 4, 8], vec![128, 512, 4096]);
    (
        prop::option::of(select(cpus)),
        prop::option::of(select(mebibytes)),
    )
        .prop_map(|(cpus, mebibytes)| Live { cpus, mebibytes })
}

fn waiting() -> impl Strategy<Value = Waiting> {
    let fields = vec![
        select(
            &[
                "maximumCpus: null",
                "maximumCpus: 1",
                "maximumCpus: 6",
                "cpuTopology: {sockets: 1}",
                "cpuTopology: {coresPerDie: 2}, maximumCpus: 16",
            ][..],
        ),
        select(
            &[
                "maximumRam: null",
                "maximumRam: 64Mi",
                "maximumRam: 500M",
                "maximumRam: 8Gi",
            ][..],
        ),
        select(&["useTpm: false", "useTpm: true"][..]),
        select(&["firmware: bios", "firmware: secure"][..]),
        select(&["networks: []", "networks: [{user: {}}]"][..]),
        select(
            &[
                "display: {loggedInUser: ada}",
                "display: {loggedInUser: ada, spice: {}}",
                "display: {loggedInUser: ada, spice: {ticket: a}}",
                "displays: [{loggedInUser: ada, outputs: 2, spice: {ticket: a, port: 1}}]",
            ][..],
        ),
    ];
    // One drive in the place of another would be a change of its disc.
    let drives = (0..=3_u8)
        .prop_map(|count| Vec::from_iter(1..=count))
        .prop_shuffle();
    (fields, drives).prop_map(|(fields, drives)| Waiting { fields, drives })
}

fn spec_with(live: &Live, waiting: &Waiting) -> VmSpec {
    let drive = |it| format!("{{cdrom: {{image: disc{it}}}, bootindex: {it}}}");
    vm(&format!(
        "{}, disks: [{}], currentCpus: {}, currentRam: {}",
        waiting.fields.join(", "),
        Vec::from_iter(waiting.drives.iter().map(drive)).join(", "),
        json!(live.cpus),
        json!(live.mebibytes.map(|size| format!("{size}Mi"))),
    ))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// With no step, a resize stays too.
    #[test]
    fn what_waits_for_a_restart_is_no_step_and_neither_is_undoing_it(
        live in live(),
        edits in prop::collection::vec(waiting(), 2..5),
    ) {
        let there_and_back = edits.iter().chain(&edits[..1]);
        let steps = steps_through(there_and_back.map(|it| spec_with(&live, it)));
        prop_assert_eq!(steps.concat(), []);
    }

    #[test]
    fn a_live_change_is_the_same_step_whatever_else_the_edit_changes(
        (old, new) in (live(), live()),
        (running, other) in (waiting(), waiting()),
    ) {
        let steps = |waiting| edit(&spec_with(&old, &running), &spec_with(&new, waiting)).steps;
        prop_assert_eq!(steps(&other), steps(&running));
        let cpus = new.cpus.unwrap_or(2);
        let has_cpus = steps(&other).iter().any(|(_, step)| *step == Setting::Cpus(cpus));
        prop_assert_eq!(has_cpus, cpus != old.cpus.unwrap_or(2));
    }
}
