//! What a snapshot costs the guest, and how long it takes.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::by_hand::Plan;
use crate::by_qmp::Driven;
use crate::devices::ask;
use crate::figures::{Samples, Table, interleaved};
use crate::machine::{self, Vm};
use crate::moves::{boot_arguments, timed};
use crate::probe::{Probe, settle};
use crate::support::{BOOT_DISK, Host, RUNTIME_DIR, SPEC, json, run, wait_until};

const DATA_MIB: u64 = 2048;

/// The tests' helpers wait in steps.
pub fn finish(command: &mut Command) {
    assert!(
        command.stdout(Stdio::null()).status().unwrap().success(),
        "{command:?}"
    );
}

fn snapshot(host: &Host, vm: &str, folder: &str, more: &[&str]) {
    let directory = host.path(&format!("{vm}/{RUNTIME_DIR}"));
    finish(
        host.vmrunner()
            .args(["snapshot", &host.path(folder), "--runtime-dir", &directory])
            .args(more),
    );
}

fn prepare(host: &Host, folder: &str, probe: &Probe, disks: &[&str]) {
    let disks = Vec::from_iter(disks.iter().map(|it| json!({"file": it})));
    let vm = json!({"firmware": "bios", "display": null, "disks": disks, "extraArgs": boot_arguments(probe)});
    host.write(&format!("{folder}/{SPEC}"), machine::spec(vm).to_string());
    host.bootable_disk(&format!("{folder}/{BOOT_DISK}"), "");
}

/// The same steps that spare the guest a failing target, with that target as a file of QEMU's own.
fn fix_by_hand(vm: &mut Driven, target: &str) {
    let drive =
        |node| json!({"path": "/machine/peripheral/vmr-disk0", "property": "drive", "value": node});
    run(&["qemu-img", "create", "-q", "-f", "qcow2", target, "48M"]);
    vm.tell("blockdev-add", json!({"driver": "qcow2", "node-name": "t", "file": {"driver": "file", "filename": target}}));
    settle();
    vm.tell("stop", json!({}));
    vm.tell(
        "blockdev-add",
        json!({
            "driver": "copy-before-write", "node-name": "c", "file": "disk0", "target": "t",
            "on-cbw-error": "break-snapshot", "cbw-timeout": 4,
        }),
    );
    vm.tell("qom-set", drive("c"));
    vm.tell(
        "blockdev-add",
        json!({"driver": "snapshot-access", "node-name": "a", "file": "c"}),
    );
    vm.tell("cont", json!({}));
    vm.tell("blockdev-del", json!({"node-name": "a"}));
    vm.tell("qom-set", drive("disk0"));
    ["c", "t"]
        .iter()
        .for_each(|it| vm.tell("blockdev-del", json!({"node-name": it})));
}

fn pause(host: &Host, table: &mut Table) {
    let names = ["ours", "hand"];
    let mut probes = names.map(|it| Probe::new(host, it, &["runstate_set"]));
    (names.iter().zip(&probes))
        .for_each(|(folder, probe)| prepare(host, folder, probe, &[BOOT_DISK]));
    Vm::paused(host, "hand").0.stop();
    let (ours, mut hand) = (
        Vm::start(host, "ours", &[]),
        Driven::start(&Plan::of(host, "hand")),
    );
    ask(host, "ours", &["wait", "booted"]).success();
    wait_until("the other guest", || {
        host.disk_mark(&format!("hand/{BOOT_DISK}")) == "RUNNING"
    });
    hand.run_true();

    let mut times = <[Samples; 2]>::default();
    for turn in interleaved(2, 25) {
        settle();
        probes[turn].skip_all();
        if turn == 0 {
            snapshot(host, "ours", "small", &[]);
            fs::remove_dir_all(host.path("small")).unwrap();
        } else {
            fix_by_hand(&mut hand, &host.path("target.qcow2"));
        }
        let stopped = probes[turn].next(|line| line.trim_end().ends_with("(paused)"));
        times[turn].add(probes[turn].running() - stopped);
    }
    table.row("the guest's pause: vmrunner", &times[0], "ms");
    table.row("the guest's pause: by hand", &times[1], "ms");
    table.at_most("times by hand", times[0].median() / times[1].median(), 1.25);
    hand.quit();
    ask(host, "ours", &["stop"]).success();
    ours.exited();
}

fn copies(host: &Host, table: &mut Table) {
    let probe = Probe::new(host, "large", &[]);
    prepare(host, "large", &probe, &["data.qcow2"]);
    let (noise, disk, copy) = (
        host.path("noise"),
        host.path("large/data.qcow2"),
        host.path("copy.qcow2"),
    );
    run(&[
        "dd",
        "if=/dev/urandom",
        &format!("of={noise}"),
        "bs=1M",
        &format!("count={DATA_MIB}"),
        "iflag=fullblock",
    ]);
    run(&[
        "qemu-img", "convert", "-f", "raw", "-O", "qcow2", &noise, &disk,
    ]);
    run(&["qemu-img", "resize", &disk, "8G"]);
    fs::remove_file(noise).unwrap();
    let vm = Vm::start(host, "large", &[]);
    ask(host, "large", &["wait", "booted"]).success();

    let mut times = <[Samples; 3]>::default();
    for turn in interleaved(3, 5) {
        let _ = (
            fs::remove_dir_all(host.path("full")),
            fs::remove_file(&copy),
        );
        run(&["sync"]);
        posix_fadvise(
            File::open(&disk).unwrap(),
            0,
            0,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        )
        .unwrap();
        timed(&mut times[turn], || {
            if turn == 0 {
                return snapshot(host, "large", "full", &[]);
            }
            finish(
                Command::new("qemu-img")
                    .args(["convert", "-U", "-f", "qcow2", "-O", "qcow2", &disk, &copy]),
            );
            if turn == 1 {
                File::open(&copy).unwrap().sync_all().unwrap();
            }
        });
    }
    let contenders = [
        "vmrunner",
        "qemu-img convert, and a sync",
        "qemu-img convert alone",
    ];
    for (contender, times) in contenders.iter().zip(&times) {
        table.row(
            &format!("a full snapshot of {DATA_MIB} MiB: {contender}"),
            times,
            "ms",
        );
    }
    table.at_most(
        "times qemu-img with a sync",
        times[0].median() / times[1].median(),
        1.25,
    );

    let _ = fs::remove_dir_all(host.path("full"));
    snapshot(host, "large", "full", &[]);
    // Pieces of 64 KiB, each of which lies across two clusters.
    let pieces = DATA_MIB * 16 / 100;
    let write = format!(
        "for n in $(seq 0 {}); do dd if=/dev/urandom of=/dev/vda bs=32k count=2 seek=$((n * 200 + 1)) oflag=direct; done",
        pieces - 1
    );
    let directory = host.path(&format!("large/{RUNTIME_DIR}"));
    let mut exec = host.vmrunner();
    finish(
        exec.args([
            "exec",
            "--runtime-dir",
            &directory,
            "--",
            "sh",
            "-c",
            &write,
        ])
        .stderr(Stdio::null()),
    );
    let mut time = Samples::default();
    timed(&mut time, || {
        snapshot(host, "large", "later", &["--base", &host.path("full")])
    });
    let [full, later] = ["full", "later"].map(|it| {
        let size = run(&["du", "-sk", &host.path(it)]);
        size.split_whitespace()
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    });
    table.single(
        "an incremental one after 1% has changed",
        time.median(),
        "ms",
    );
    table.single("its size", later, "MiB");
    table.at_most("of the full one's bytes", later / full, 0.1);
    ask(host, "large", &["stop"]).success();
    vm.exited();
}

pub fn pause_and_copies(host: &Host, table: &mut Table) {
    pause(host, table);
    copies(host, table);
}
