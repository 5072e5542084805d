//! Snapshots, restores, and copies of a snapshot. `scripts/test snapshots` runs these.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

#[path = "../faults/common.rs"]
mod common;
#[path = "../operate/pty.rs"]
#[allow(dead_code)]
mod pty;
#[path = "../support/mod.rs"]
mod support;

mod chains;
mod copies;
mod failures;
mod foreign;
mod kills;
mod records;
mod restores;
mod running;

use std::process::Command;

use support::*;

/// As the kernel shortens it.
const DAEMON: &str = "qemu-storage-da";
/// It is lost in a boot, and nowhere on a disk.
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

/// In the test's folder, so that `words` can name files by themselves.
fn command(host: &Host, words: &[&str]) -> Command {
    let mut command = host.vmrunner();
    command.args(words).current_dir(host.path(""));
    command
}

/// Of the test's VM, whether or not it runs.
fn snapshot_command(host: &Host, words: &[&str]) -> Command {
    let place = [
        "-c",
        SPEC,
        "--data-dir",
        DATA_DIR,
        "--runtime-dir",
        RUNTIME_DIR,
    ];
    command(host, &[&["snapshot"], words, &place].concat())
}

#[track_caller]
fn snapshot(host: &Host, words: &[&str]) -> Finished {
    Finished::of(&mut snapshot_command(host, words))
}

#[track_caller]
fn restore(host: &Host, words: &[&str]) -> Finished {
    let place = ["-c", SPEC, "--data-dir", DATA_DIR];
    Finished::of(&mut command(host, &[&["restore"], words, &place].concat()))
}

#[track_caller]
fn manifest_of(host: &Host, folder: &str) -> Value {
    serde_json::from_slice(&host.read(&format!("{folder}/snapshot.json"))).unwrap()
}

/// What an image of a snapshot holds, by QEMU's own tools.
#[track_caller]
fn content(host: &Host, folder: &str, disk: usize) -> Vec<u8> {
    let image = format!("{folder}/disk{disk}.qcow2");
    run(&["qemu-img", "check", "-q", &host.path(&image)]);
    common::qcow2_content(host, &image)
}

/// To a disk of a stopped VM. `range` is an offset and a length.
#[track_caller]
fn scribble(host: &Host, disk: &str, byte: u8, range: &str) {
    let format = disk.rsplit('.').next().unwrap();
    let write = format!("write -q -P {byte} {range}");
    run(&["qemu-io", "-f", format, "-c", &write, &host.path(disk)]);
}

/// A checksum of each file in some folders or files of the test, with its name.
fn fingerprint(host: &Host, names: &[&str]) -> String {
    let script = "cd \"$0\" && find \"$@\" -type f ! -name runner.lock -exec cksum {} + | sort -k3";
    run(&[&["sh", "-c", script, &host.path("")], names].concat())
}

/// QEMU has nothing left of any snapshot.
#[track_caller]
fn assert_cleared(vm: &mut Runner) {
    vm.wait_status("/job", Value::Null);
    let nodes = vm.client(&["qmp", "query-named-block-nodes"]).success();
    assert!(!nodes.contains("vmr-"), "{nodes}");
}
