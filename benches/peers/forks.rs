//! Copies of a snapshot with memory, on QEMU 10.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::by_hand::Plan;
use crate::by_qmp::Driven;
use crate::devices::ask;
use crate::figures::{Samples, Table, interleaved};
use crate::machine::{self, Vm};
use crate::moves::timed;
use crate::snapshots::finish;
use crate::support::{BOOT_DISK, Host, RUNTIME_DIR, SPEC, fixtures, json};

const COPIES: usize = 8;

/// `source` is a spec or a snapshot, with its option.
fn run_command(host: &Host, name: &str, source: [&str; 2]) -> Command {
    let mut command = host.vmrunner();
    command
        .args(["run", "--ephemeral", "--accel", &fixtures::accelerator()])
        .args(source);
    command.args(["--qemu", &fixtures::qemu10().unwrap()]);
    command.args([
        "--runtime-dir",
        &host.path(&format!("{name}/{RUNTIME_DIR}")),
    ]);
    command
}

/// As the guide has it. Returns once `true` has run in the guest.
fn start(host: &Host, name: &str, source: [&str; 2]) -> Child {
    let runner = run_command(host, name, source)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (directory, pid) = (
        host.path(&format!("{name}/{RUNTIME_DIR}")),
        runner.id().to_string(),
    );
    finish(
        host.vmrunner()
            .args(["wait", "booted", "--pid", &pid, "--runtime-dir", &directory]),
    );
    finish(
        host.vmrunner()
            .args(["exec", "--runtime-dir", &directory, "--", "true"]),
    );
    runner
}

fn end(host: &Host, name: &str, mut runner: Child) {
    ask(host, name, &["stop", "--force"]).success();
    runner.wait().unwrap();
}

/// Returns the folder of its snapshot.
fn prepare(host: &Host, ram: &str) -> String {
    let vm = json!({"firmware": "bios", "display": null, "maximumRam": ram, "maximumCpus": 4});
    host.write(&format!("{ram}/{SPEC}"), machine::spec(vm).to_string());
    host.bootable_disk(&format!("{ram}/{BOOT_DISK}"), "");
    let vm = Vm::start(host, ram, &["--qemu", &fixtures::qemu10().unwrap()]);
    let folder = host.path(&format!("{ram}/ready"));
    ask(host, ram, &["wait", "booted"]).success();
    // The guest is still reporting its free pages.
    sleep(Duration::from_secs(10));
    ask(host, ram, &["snapshot", &folder, "--memory"]).success();
    ask(host, ram, &["stop"]).success();
    vm.exited();
    folder
}

fn by_hand(host: &Host, plan: &Plan, folder: &str) -> Driven {
    let (image, overlay) = (
        format!("{folder}/disk0.qcow2"),
        host.path("hand/overlay.qcow2"),
    );
    finish(Command::new("qemu-img").args([
        "create", "-f", "qcow2", "-F", "qcow2", "-b", &image, &overlay,
    ]));
    let plan = plan
        .clone()
        .with(|value| value.starts_with("<an overlay"), &overlay);
    let mut vm = Driven::resume(
        &plan,
        &host.path("hand"),
        &format!("{folder}/devices.state"),
    );
    vm.run_true();
    vm
}

fn private_mebibytes(pid: &str) -> f64 {
    let sizes = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let size = sizes
        .split_once("Anonymous:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    size.unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn start_and_memory(host: &Host, table: &mut Table) {
    let [small, large] = ["1Gi", "10Gi"].map(|ram| prepare(host, ram));
    let plan = Plan::printed_by(run_command(host, "plan", ["--from", &small]).arg("--dry-run"));
    host.write("hand/.keep", "");
    let spec = host.path(&format!("1Gi/{SPEC}"));
    let sources = [["--from", &small], ["--from", &large], ["-c", &spec]];
    let mut times = <[Samples; 4]>::default();
    for turn in interleaved(4, 9) {
        let (mut ours, mut hand) = (None, None);
        timed(&mut times[turn], || match sources.get(turn) {
            Some(source) => ours = Some(start(host, "copy", *source)),
            None => hand = Some(by_hand(host, &plan, &small)),
        });
        ours.into_iter()
            .for_each(|runner| end(host, "copy", runner));
        hand.into_iter().for_each(Driven::quit);
    }
    let contenders = [
        "a copy of 1Gi",
        "a copy of 10Gi",
        "a cold boot of 1Gi",
        "a copy of 1Gi by hand",
    ];
    for (contender, times) in contenders.iter().zip(&times) {
        table.row(&format!("until `true` has run: {contender}"), times, "ms");
    }
    let [copy, large, cold, hand] = times.map(|it| it.median());
    table.at_most("of a cold boot", copy / cold, 0.1);
    table.at_most("times by hand", copy / hand, 1.25);
    table.at_most("10Gi, times 1Gi", large / copy, 1.25);

    let names = Vec::from_iter((0..COPIES).map(|index| format!("copy{index}")));
    let runners = Vec::from_iter(names.iter().map(|name| start(host, name, sources[0])));
    sleep(Duration::from_secs(30));
    let private = |name: &String| {
        let pids = ask(host, name, &["status", "--json"]).json()["pids"].take();
        ["runner", "qemu", "swtpm"]
            .iter()
            .map(|it| private_mebibytes(&pids[it].to_string()))
            .sum()
    };
    let sizes = Vec::from_iter(names.iter().map(private));
    table.row(
        "private memory of 8 idle copies of 1Gi",
        &sizes.iter().copied().collect(),
        "MiB",
    );
    table.at_most(
        "the largest, in MiB",
        sizes.into_iter().fold(0.0, f64::max),
        128.0,
    );
    (names.iter().zip(runners)).for_each(|(name, runner)| end(host, name, runner));
}
