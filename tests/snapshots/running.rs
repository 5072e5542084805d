//! A snapshot of a guest that goes on.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::common::*;
use crate::records::{assert_of_one_instant, goes_on, start_writing};
use crate::support::*;
use crate::*;

fn two_disks_are_of_one_instant(host: &Host, options: &[&str]) {
    host.write("device", vec![0; 8 << 20]);
    let device = need!(mounts::LoopDevice::on(&host.path("device")));
    let disks = json!([{"file": "a.qcow2", "size": "1Gi"}, {"hostDevice": device.path}]);
    host.write_spec(&guest_vm(json!({"disks": disks})));
    let mut vm = host.boot_with(options);
    start_writing(&mut vm, 0);
    let kinds: [&[&str]; 4] = [
        &["0"],
        &["1", "--base", "0"],
        &["2", "--memory"],
        &["3", "--base", "2"],
    ];
    let mut last = 0;
    for words in kinds {
        let before = goes_on(&mut vm);
        let taken = snapshot(host, words);
        assert_eq!((taken.code, taken.stderr.as_str()), (0, ""));
        assert_eq!(
            taken.stdout.contains("incremental"),
            words.contains(&"--base")
        );
        let start = |index| {
            let (image, flat) = (
                host.path(&format!("{}/disk{index}.qcow2", words[0])),
                host.path("flat"),
            );
            run(&["qemu-img", "check", "-q", &image]);
            assert!(fs::metadata(&image).unwrap().len() < 9 * MIB);
            run(&[
                "qemu-img",
                "dd",
                "bs=1M",
                "count=4",
                &format!("if={image}"),
                &format!("of={flat}"),
            ]);
            host.read("flat")
        };
        last = assert_of_one_instant(&start(0), &start(1));
        assert!(last >= before);
    }
    goes_on(&mut vm);
    assert_cleared(&mut vm);
    assert!(!vm.log().contains("WARN QEMU"));
    restore(host, &["3", "--replace"]).assert_failure(3, &["running"]);
    vm.shut_down();

    restore(host, &["3", "--replace"]).success();
    run(&[
        "qemu-img",
        "resize",
        "-q",
        "--shrink",
        &host.path("a.qcow2"),
        "4M",
    ]);
    let pair = (
        qcow2_content(host, "a.qcow2"),
        fs::read(&device.path).unwrap(),
    );
    assert_eq!(assert_of_one_instant(&pair.0, &pair.1), last);
}

#[test]
#[ignore = "needs QEMU and root"]
fn two_disks_are_of_one_instant_with_the_systems_qemu() {
    two_disks_are_of_one_instant(&need!(host()), &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn two_disks_are_of_one_instant_with_qemu_10() {
    two_disks_are_of_one_instant(&need!(host()), &["--qemu", &need!(fixtures::qemu10())]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_frozen_file_system_and_the_identity_come_back_under_run_as() {
    let host = need!(host());
    let disks = json!([{"file": "a.raw", "size": "32Mi"}]);
    let mut spec = guest_vm(
        json!({"firmware": "uefi", "useTpm": true, "disks": disks, "networks": [{"user": {}}]}),
    );
    // QEMU's user may not get to the fixtures.
    for (index, name) in [(1, "kernel"), (3, "initrd")] {
        let argument = &mut spec["spec"]["vm"]["extraArgs"][index];
        fs::copy(argument.as_str().unwrap(), host.path(name)).unwrap();
        *argument = json!(host.path(name));
    }
    host.write_spec(&spec);
    const MOUNT: &str = "modprobe -a crc32c_generic ext4 && mount -t ext4 /dev/vda /mnt";
    const IDENTITY: &str = "tpm-nv read; efi-variable read; show uuid; show nics";
    mounts::with_private_mounts(|| {
        mounts::open_kvm_to_all();
        let mut vm = host.boot_with(&["--run-as", "nobody"]);
        vm.sh(&format!(
            "mke2fs /dev/vda && {MOUNT} && tpm-nv write sealed && efi-variable write then"
        ));
        let identity = vm.sh(IDENTITY);
        vm.wait_status("/guest/booted", true);
        // Only the freeze brings it to the disk in time.
        vm.sh("echo cached >/mnt/file");
        assert_contains(&snapshot(&host, &["backups/one"]).success(), "frozen");
        assert_eq!(manifest_of(&host, "backups/one")["frozen"], true);
        assert_eq!(host.read("backups/one/spec.yaml"), host.read(SPEC));
        let others = run(&[
            "find",
            &host.path("backups/one"),
            "-perm",
            "/077",
            "-o",
            "!",
            "-user",
            "root",
        ]);
        assert_eq!(others, "");
        vm.sh("echo later >/mnt/file && sync && tpm-nv write later && efi-variable write later");

        vm.sh("agent absent");
        vm.wait_status("/guest/booted", false);
        snapshot(&host, &["two"]).assert_failure(0, &["not frozen", "no guest agent"]);
        assert_eq!(manifest_of(&host, "two")["frozen"], false);
        vm.shut_down();

        let owner = || fs::metadata(host.path("a.raw")).unwrap().uid();
        let nobody = owner();
        restore(&host, &["backups/one", "--replace"]).success();
        assert_eq!(owner(), nobody);
        let mut vm = host.boot_with(&["--run-as", "nobody"]);
        assert_eq!(vm.sh(&format!("{MOUNT} && cat /mnt/file")), "cached");
        assert_eq!(vm.sh(IDENTITY), identity);
        assert_eq!(vm.status()["warnings"], json!([]));
        vm.shut_down();
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_paused_guest_stays_paused_and_a_vm_needs_no_disk() {
    let host = need!(Host::for_waiting());
    let raw = format!("file={},format=raw,if=virtio", host.path("raw.img"));
    host.write("raw.img", [0; 512]);
    host.write_spec(&empty_vm(json!({"extraArgs": ["-drive", raw]})));
    let vm = start_paused(&host, &[]);
    snapshot(&host, &["early", "--memory"]).assert_failure(1, &["raw.img", "--memory"]);
    snapshot(&host, &["running"]).assert_failure(0, &["raw.img is left out"]);
    end(vm);
    snapshot(&host, &["stopped"]).assert_failure(0, &["extraArgs"]);
    host.write_spec(&empty_vm(json!({})));
    let mut vm = start_paused(&host, &[]);
    snapshot(&host, &["early", "--memory"]).assert_failure(1, &["has not run"]);
    snapshot(&host, &["early"]).success();
    snapshot(&host, &["early"]).assert_failure(1, &["not empty"]);
    assert_eq!(
        vm.client(&["qmp", "query-status"]).json()["status"],
        "prelaunch"
    );
    vm.client(&["resume"]).success();
    vm.client(&["pause"]).success();
    for words in [&["plain"][..], &["whole", "--memory"]] {
        snapshot(&host, words).success();
        assert_eq!(
            vm.client(&["qmp", "query-status"]).json()["status"],
            "paused"
        );
    }
    vm.client(&["resume"]).success();
    vm.wait_status("/state", "running");
    vm.client(&["stop", "--force"]).success();
}

/// The job under KVM runs this one.
#[test]
#[ignore = "needs QEMU and root"]
fn one_of_each() {
    let host = need!(host());
    let qemu = ["--qemu", &need!(fixtures::qemu10())];
    host.write_spec(&guest_vm(
        json!({"useTpm": true, "disks": [{"file": "a.qcow2", "size": "4Mi"}]}),
    ));
    const READ: &str = "dd if=/dev/vda count=1 iflag=direct 2>&- | head -n1; tpm-nv read";
    let write =
        |word| format!("echo {word} | dd of=/dev/vda conv=fsync 2>&- && tpm-nv write {word}");
    let mut vm = host.boot_with(&qemu);
    vm.wait_status("/guest/booted", true);
    assert_contains(&snapshot(&host, &["full"]).success(), "frozen");
    vm.sh(&write("then"));
    let boot = vm.sh(BOOT_ID);
    assert_contains(
        &snapshot(&host, &["later", "--memory", "--base", "full"]).success(),
        "incremental",
    );
    vm.sh(&write("now"));
    vm.shut_down();

    restore(&host, &["later", "--replace"]).success();
    let mut vm = host.start(host.run_command().args(qemu));
    vm.wait_status_that("the guest", |it| {
        it["state"] == "running" && it["started"] == "resumed"
    });
    assert_eq!(
        (vm.sh(BOOT_ID), vm.sh(READ)),
        (boot.clone(), "then\nthen".into())
    );
    vm.shut_down();

    let mut copy = copies::start(
        &host,
        "later",
        RUNTIME_DIR,
        &[&qemu[..], &["-c", SPEC]].concat(),
    );
    assert_eq!(
        (copy.sh(BOOT_ID), copy.sh(READ)),
        (boot, "then\nthen".into())
    );
    copy.signal(Signal::SIGTERM);
    assert_eq!(copy.wait_exit(), 0);
    host.assert_nothing_left();
}
