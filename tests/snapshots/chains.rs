//! Incremental snapshots.

use std::fs;

use crate::common::*;
use crate::support::*;
use crate::*;

fn spec(size: &str) -> Value {
    guest_vm(
        json!({"disks": [{"file": "a.qcow2", "size": size}, {"file": "b.raw", "size": "4100Ki"}]}),
    )
}

fn length(host: &Host, name: &str) -> u64 {
    fs::metadata(host.path(name)).unwrap().len()
}

#[track_caller]
fn assert_same(host: &Host, one: &str, other: &str) {
    for disk in 0..2 {
        assert!(
            content(host, one, disk) == content(host, other, disk),
            "disk {disk} of {one} and {other}"
        );
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_full_one_and_its_incrementals_equal_a_full_one_over_restarts_and_moves() {
    let host = need!(host());
    host.write_spec(&spec("32Mi"));
    let noise = |disk, kib, at| {
        format!("dd if=/dev/urandom of=/dev/{disk} bs=1k count={kib} seek={at} conv=fsync 2>&-")
    };
    let mut vm = host.boot();
    vm.sh("yes | dd of=/dev/vda bs=1M count=24 iflag=fullblock conv=fsync 2>&-");
    vm.sh(&noise("vdb", 100, 0));
    snapshot(&host, &["all/0"]).success();
    vm.sh(&[noise("vda", 3, 1001), noise("vdb", 5, 4095)].join(" && "));
    snapshot(&host, &["all/1", "--base", "all/0"]).success();
    assert!(length(&host, "all/1/disk0.qcow2") < length(&host, "all/0/disk0.qcow2") / 20);
    // What has become zeros must hide the base's content.
    vm.sh("blkdiscard -o 2097152 -l 1048576 /dev/vda && dd if=/dev/zero of=/dev/vdb bs=64k count=1 conv=fsync 2>&-");
    snapshot(&host, &["all/2", "--base", "all/1"]).success();
    snapshot(&host, &["whole"]).success();
    assert_same(&host, "all/2", "whole");
    let third = snapshot(&host, &["from-first", "--base", "all/0"]);
    assert_eq!(third.stderr, "");
    assert_same(&host, "from-first", "whole");

    // A hand-over, a save, a stop, and a write by one of QEMU's tools.
    vm.sh(&noise("vda", 1, 5000));
    let mut heir = host.start(host.run_command().arg("--take-over"));
    heir.expect_log("standing by");
    vm.client(&["handover"]).success();
    assert_eq!(vm.wait_exit(), 0);
    heir.sh(&noise("vda", 1, 6000));
    snapshot(&host, &["all/3", "--base", "all/2"])
        .assert_failure(0, &["b.raw is copied in full: it is raw"]);
    heir.sh(&noise("vda", 1, 7000));
    heir.client(&["save"]).success();
    assert_eq!(heir.wait_exit(), 0);
    snapshot(&host, &["while-saved", "--base", "all/3"]).assert_failure(0, &["the VM is saved"]);
    let mut vm = host.start(&mut host.run_command());
    vm.wait_status_that("the guest", |it| {
        it["state"] == "running" && it["started"] == "resumed"
    });
    vm.sh(&noise("vda", 1, 8000));
    vm.shut_down();
    scribble(&host, "a.qcow2", 7, "9000k 1k");
    snapshot(&host, &["all/4", "--base", "all/3"]).success();
    assert!(length(&host, "all/4/disk0.qcow2") < MIB);

    run(&[
        "cp",
        "-r",
        "--sparse=never",
        &host.path("all"),
        &host.path("elsewhere"),
    ]);
    fs::remove_dir_all(host.path("all")).unwrap();
    let disks = || (qcow2_content(&host, "a.qcow2"), host.read("b.raw"));
    let before = disks();
    assert!(
        before
            == (
                content(&host, "elsewhere/4", 0),
                content(&host, "elsewhere/4", 1)
            )
    );

    // As the guide says to prune.
    Finished::of(&mut command(
        &host,
        &["snapshot", "merged", "--merge", "elsewhere/2"],
    ))
    .success();
    (0..=2).for_each(|it| fs::remove_dir_all(host.path(&format!("elsewhere/{it}"))).unwrap());
    restore(&host, &["elsewhere/4", "--replace"])
        .assert_failure(3, &["its base", "elsewhere/3/../2"]);
    fs::rename(host.path("whole"), host.path("elsewhere/2")).unwrap();
    restore(&host, &["elsewhere/4", "--replace"]).assert_failure(3, &["another snapshot"]);
    fs::remove_dir_all(host.path("elsewhere/2")).unwrap();
    fs::rename(host.path("merged"), host.path("elsewhere/2")).unwrap();
    scribble(&host, "a.qcow2", 9, "0 32M");
    restore(&host, &["elsewhere/4", "--replace"]).success();
    assert!(disks() == before);
    snapshot(&host, &["after", "--base", "elsewhere/4"])
        .assert_failure(0, &["a.qcow2 is copied in full", "restored"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn after_a_crash_the_next_one_is_full_and_the_disk_still_grows() {
    let host = need!(Host::for_waiting());
    let spec = |size: &str| empty_vm(json!({"disks": [{"file": "a.qcow2", "size": size}]}));
    let crash = || {
        let mut vm = start_paused(&host, &[]);
        signal_named(&host, QEMU, Signal::SIGKILL);
        vm.wait_exit();
    };
    host.write_spec(&spec("4Mi"));
    end(start_paused(&host, &[]));
    snapshot(&host, &["0"]).success();
    crash();
    scribble(&host, "a.qcow2", 1, "0 1k");
    snapshot(&host, &["1", "--base", "0"]).assert_failure(0, &["copied in full", "crashed"]);
    assert_eq!(manifest_of(&host, "1")["base"], Value::Null);
    assert_eq!(content(&host, "1", 0)[0], 1);

    crash();
    host.write_spec(&spec("8Mi"));
    end(start_paused(&host, &[]));
    snapshot(&host, &["2"]).success();
    crash();
    let mut vm = start_paused(&host, &[]);
    vm.apply(&spec("16Mi"));
    vm.wait_status("/devices/0/size", 16 * MIB);
    snapshot(&host, &["3"]).success();
    vm.apply(&spec("32Mi"));
    vm.wait_status("/devices/0/size", 32 * MIB);
    snapshot(&host, &["4", "--base", "3"]).assert_failure(0, &["its size has changed"]);
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_change_that_no_bitmap_notes_makes_it_full() {
    let host = need!(Host::for_waiting());
    let [top, below, inner] = ["top.qcow2", "below.raw", "inner.qcow2"].map(|it| host.path(it));
    host.write("below.raw", vec![1; 1 << 20]);
    run(&[
        "qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", &below, &top,
    ]);
    run(&["qemu-img", "create", "-q", "-f", "qcow2", &inner, "1M"]);
    run(&["qemu-img", "snapshot", "-c", "empty", &inner]);
    scribble(&host, "inner.qcow2", 5, "0 1k");
    host.write_spec(&empty_vm(
        json!({"disks": [{"file": top}, {"file": inner}]}),
    ));
    end(start_paused(&host, &[]));
    snapshot(&host, &["0"]).success();
    scribble(&host, "below.raw", 2, "0 1k");
    run(&["qemu-img", "snapshot", "-a", "empty", &inner]);
    snapshot(&host, &["1", "--base", "0"])
        .assert_failure(0, &["backing file has changed", "internal snapshots"]);
    assert_eq!([0, 1].map(|disk| content(&host, "1", disk)[0]), [2, 0]);
}
