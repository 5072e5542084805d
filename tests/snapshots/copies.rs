//! `run --ephemeral --from`

use std::time::UNIX_EPOCH;

use crate::common::*;
use crate::support::network::ask_guest;
use crate::support::*;
use crate::*;

pub fn copy_command(host: &Host, folder: &str, runtime_dir: &str, options: &[&str]) -> Command {
    let words = [
        "run",
        "--console",
        "--ephemeral",
        "--from",
        folder,
        "--runtime-dir",
        runtime_dir,
    ];
    let mut command = command(host, &[&words, options].concat());
    command
        .env("VMRUNNER_ACCEL", fixtures::accelerator())
        .env("TMPDIR", host.path("tmp"));
    command
}

fn ask(host: &Host, runtime_dir: &str, words: &[&str]) -> Finished {
    Finished::of(command(host, &[words[0], "--runtime-dir", runtime_dir]).args(&words[1..]))
}

/// Returns once its agent answers.
pub fn start(host: &Host, folder: &str, runtime_dir: &str, options: &[&str]) -> Process {
    let mut copy = Process::spawn(&mut copy_command(host, folder, runtime_dir, options));
    wait_until("the copy's agent", || {
        copy.assert_alive("its agent answered");
        ask(host, runtime_dir, &["wait", "booted", "--timeout", "1"]).code == 0
    });
    copy
}

/// Returns the bytes that the QEMU of a copy has of its own of the guest's RAM, if it maps a file.
fn copies_go_on_side_by_side(host: &Host, options: &[&str]) -> Option<u64> {
    host.bootable_disk(BOOT_DISK, "");
    let forwards = json!([{"hostPort": 7022, "guestPort": 7000}]);
    host.write_spec(&manifest(json!({
        "useTpm": true, "minimumRam": "256Mi", "currentRam": "384Mi", "networks": [{"user": {"forwards": forwards}}],
    })));
    let mut vm = host.boot_with(options);
    vm.sh(
        "modprobe virtio_mem && tpm-nv write sealed && head -c 9000000 /dev/urandom >/run/ballast",
    );
    vm.wait_status("/ram/current", 384 * MIB);
    vm.wait_status("/guest/booted", true);
    const STATE: &str =
        "cat /proc/sys/kernel/random/boot_id; md5sum /run/ballast; tpm-nv read; show ram";
    let state = vm.sh(STATE);
    vm.sh("date -s '2020-01-01 00:00'");
    snapshot(host, &["ready", "--memory"]).success();
    let generation = vm.client(&["qmp", "query-vm-generation-id"]).success();
    vm.shut_down();
    let before = fingerprint(host, &["ready", BOOT_DISK, DATA_DIR]);

    let mut copies = ["one", "two"].map(|name| (name, start(host, "ready", name, options)));
    let mut differences = std::collections::BTreeSet::from([generation, "7022".into()]);
    let mut private = None;
    for (name, copy) in &mut copies {
        let status = ask(host, name, &["status", "--json"]).json();
        assert_eq!(
            (&status["started"], &status["warnings"]),
            (&json!("forked"), &json!([]))
        );
        assert_eq!(
            (&status["restartRequired"], &status["pending"]),
            (&json!([]), &json!([]))
        );
        let port = status["forwards"][0]["hostPort"].to_string();
        assert_contains(&ask_guest(&format!("127.0.0.1:{port}")), "cpus=1");
        assert_eq!(copy.sh(STATE), state);
        copy.wait_sh(
            "dmesg | grep -c 'reseeded due to virtual machine fork'",
            "1",
        );
        let random = ask(
            host,
            name,
            &["exec", "--", "cat", "/proc/sys/kernel/random/uuid"],
        )
        .success();
        differences.extend([
            port,
            random,
            ask(host, name, &["qmp", "query-vm-generation-id"]).success(),
        ]);
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        copy.wait_sh(
            &format!("test $(date +%s) -ge {} && echo set", now - 60),
            "set",
        );
        let maps =
            std::fs::read_to_string(format!("/proc/{}/smaps", status["pids"]["qemu"])).unwrap();
        let own = maps
            .split_once("memory.raw")
            .map(|(_, rest)| rest.split_once("Anonymous:").unwrap().1);
        private = own.map(|it| {
            it.split_whitespace()
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
                << 10
        });
        copy.sh(&format!("echo {name} | dd of=/dev/vda seek=9 conv=fsync 2>&- && tpm-nv write {name} && rm /run/ballast"));
    }
    assert_eq!(differences.len(), 8, "{differences:?}");
    for (name, copy) in &mut copies {
        let own =
            copy.sh("dd if=/dev/vda skip=9 count=1 iflag=direct 2>&- | head -n1; tpm-nv read");
        assert_eq!(own, format!("{name}\n{name}"));
        assert_eq!(
            ask(host, name, &["exec", "--", "sh", "-c", "exit 7"]).code,
            7
        );
        ask(host, name, &["stop"]).success();
        assert_eq!(copy.wait_exit(), 0);
        assert!(!copy.log().contains("WARN QEMU"));
    }
    assert_eq!(
        fingerprint(host, &["ready", BOOT_DISK, DATA_DIR, "tmp"]),
        before
    );
    host.assert_nothing_left();
    private
}

#[test]
#[ignore = "needs QEMU and root"]
fn copies_go_on_side_by_side_with_the_systems_qemu() {
    copies_go_on_side_by_side(&need!(host()), &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn copies_share_their_pages_with_qemu_10() {
    let private =
        copies_go_on_side_by_side(&need!(host()), &["--qemu", &need!(fixtures::qemu10())]);
    assert!(private.unwrap() < 32 * MIB, "{private:?}");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_copy_without_memory_boots_and_can_have_a_snapshot_of_its_own() {
    let host = need!(host());
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"hardwareRevision": 1})));
    end(start_paused(&host, &[]));
    snapshot(&host, &["cold"]).success();
    let words = ["run", "--from", "cold"];
    Finished::of(&mut command(&host, &words)).assert_failure(2, &["--ephemeral"]);
    let mut copy = start(&host, "cold", RUNTIME_DIR, &[]);
    assert_eq!(
        ask(&host, RUNTIME_DIR, &["status", "--json"]).json()["started"],
        "cold"
    );
    assert_eq!(
        copy.sh("show uuid").as_bytes(),
        host.read(UUID).trim_ascii()
    );
    let boot = copy.sh(BOOT_ID);
    ask(&host, RUNTIME_DIR, &["snapshot", "warm", "--memory"]).success();
    ask(&host, RUNTIME_DIR, &["stop"]).success();
    std::fs::remove_dir_all(host.path("cold")).unwrap();

    // A spec of its own is followed, and its disk is not used.
    let spec = |cpus| manifest(json!({"currentCpus": cpus, "disks": [{"file": BOOT_DISK}]}));
    host.write_spec(&spec(1));
    let qemu = need!(fixtures::qemu10());
    let mut copy = start(&host, "warm", RUNTIME_DIR, &["-c", SPEC, "--qemu", &qemu]);
    assert_eq!(copy.sh(BOOT_ID), boot);
    assert_contains(&copy.log(), "the same random numbers");
    host.write_spec(&spec(2));
    copy.wait_sh("show cpus", "2");
    assert_eq!(
        ask(&host, RUNTIME_DIR, &["status", "--json"]).json()["restartRequired"],
        json!([])
    );
    ask(&host, RUNTIME_DIR, &["stop"]).success();
    assert_eq!(host.disk_mark(BOOT_DISK), "");
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guides_scripts_prepare_once_and_give_each_job_a_clean_vm() {
    let host = need!(host());
    let guide = include_str!("../../docs/snapshots.md");
    let mut scripts = guide
        .split("```sh\n#!/bin/sh")
        .skip(1)
        .map(|it| it.split_once("```").unwrap().0);
    let (prepare, job) = (scripts.next().unwrap(), scripts.next().unwrap());
    host.guest_disk(BOOT_DISK, "");
    host.write("ci.yaml", manifest(json!({})).to_string());
    host.write("setup.sh", "echo prepared >/run/state");
    let sh = |script: &str, arguments: &[&str]| {
        let folder = std::path::Path::new(&host.binary)
            .parent()
            .unwrap()
            .display();
        let mut command = Command::new("sh");
        command
            .args(["-c", script, "sh"])
            .args(arguments)
            .current_dir(host.path(""));
        command
            .env("PATH", format!("{folder}:/usr/bin:/bin"))
            .env("TMPDIR", host.path(""));
        // For the direct boot.
        command.envs(
            host.run_command()
                .get_envs()
                .filter(|it| it.0 != "PATH")
                .map(|it| (it.0, it.1.unwrap())),
        );
        Finished::of(&mut command)
    };
    sh(prepare, &[]).success();
    for _ in 0..2 {
        let ended = sh(
            job,
            &["sh", "-c", "cat /run/state; echo used >/run/state; exit 3"],
        );
        assert_eq!(
            (ended.code, ended.stdout.as_str()),
            (3, "prepared\n"),
            "{}",
            ended.stderr
        );
    }
    host.assert_nothing_left();
}
