//! `status`, and the commands that change it: `resize`, `pause`, `resume` and `reset`.

use crate::support::{
    BOOT_DISK, Host, MIB, Process, Runner, SPEC, Value, assert_contains, fixtures, json, manifest,
    merged, need, wait_until,
};
use crate::{diskless, manual, row, start_paused};

fn table(vm: &Runner) -> String {
    vm.client(&["status"]).success()
}

fn guest_ram(vm: &mut Runner) -> u64 {
    vm.sh("show ram").parse().unwrap()
}

#[test]
#[ignore = "boots a guest"]
fn the_guest_confirms_status_resize_pause_and_reset() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({
        "networks": [{"user": {"forwards": [{"hostPort": 7022, "guestPort": 22}]}}],
        "display": {"spice": {"port": 5901}},
    })));
    let mut vm = host.boot();
    vm.client(&["wait", "booted"]).success();

    // The agent has only a moment to name them, so that `status` stays quick.
    let status = vm.wait_status_that("the guest's addresses", |status| {
        let addresses = status["guest"]["addresses"].as_array().into_iter();
        // The guest takes one more whenever the user network's router advertises its prefix.
        addresses
            .flatten()
            .filter(|it| !it.as_str().unwrap().starts_with("fec0::"))
            .eq(["192.168.76.2", "10.0.2.15"].iter())
    });
    assert_eq!(status["uuid"], vm.sh("show uuid"));
    assert_eq!(status["accelerator"], fixtures::accelerator());
    assert_eq!(status["pids"]["runner"], vm.pid().as_raw());
    assert_documented(&status);
    wait_until("the addresses", || {
        table(&vm).contains("192.168.76.2, 10.0.2.15")
    });
    let shown = table(&vm);
    for (label, text) in [
        ("Name", "test"),
        ("State", "running"),
        ("CPUs", "1 of 4"),
        ("RAM", "512Mi of 512Mi"),
        ("Display", "spice://127.0.0.1:5901"),
        ("Forward", "tcp 127.0.0.1:7022 to guest port 22"),
        ("Guest", "vmrunner test guest 1"),
    ] {
        assert_eq!(row(&shown, label), text);
    }
    assert!(row(&shown, "Uptime").ends_with('s') && !shown.contains("Needs restart"));

    let before = guest_ram(&mut vm);
    let resized = vm.client(&["resize", "--cpus", "2", "--ram", "384Mi", "--wait"]);
    assert_eq!(resized.success(), "CPUs: 2 of 4, RAM: 384Mi of 512Mi");
    assert_eq!(guest_ram(&mut vm), before - 128);
    vm.wait_sh("show cpus", "2");

    vm.client(&["pause"]).success();
    assert_eq!(vm.client(&["qmp", "query-status"]).json()["running"], false);
    assert_contains(row(&table(&vm), "State"), "paused (on request");
    vm.client(&["pause"]).success();
    vm.client(&["exec", "--", "true"])
        .assert_failure(125, &["paused"]);
    // A paused guest moves no balloon.
    let mut resize = Process::spawn(&mut host.client(&["resize", "--ram", "448Mi", "--wait"]));
    vm.wait_status("/ram/desired", 448 * MIB);
    assert_contains(row(&table(&vm), "RAM"), "384Mi of 512Mi; wanted 448Mi: ");
    resize.assert_alive("the guest had the RAM");
    vm.client(&["resume"]).success();
    assert_eq!(resize.wait_exit(), 0);
    assert_eq!(guest_ram(&mut vm), before - 64);

    vm.sh("touch /run/before-reset");
    vm.client(&["reset"]).success();
    vm.wait_ready();
    assert!(vm.try_sh("ls /run/before-reset").is_err());
    vm.wait_sh("show cpus", "2");

    let stop = vm.client(&["stop"]);
    assert_eq!((stop.code, &*stop.stdout, &*stop.stderr), (0, "", ""));
    assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
    assert_eq!(vm.wait_exit(), 0);
    host.assert_nothing_left();
}

fn assert_documented(status: &Value) {
    let manual = manual();
    for key in status.as_object().unwrap().keys() {
        assert!(
            manual.contains(&format!("`{key}`")),
            "the manual lacks `{key}`"
        );
    }
}

#[test]
#[ignore = "starts QEMU"]
fn a_resize_lasts_until_the_specs_own_value_changes() {
    let host = need!(Host::new());
    let mut spec = diskless(json!({"currentRam": "256Mi"}));
    host.write_spec(&spec);
    let mut vm = start_paused(&host, &[]);
    let mut edit = |vm: &mut Runner, change: Value| {
        spec = merged(spec.take(), json!({"spec": {"vm": change}}));
        vm.apply(&spec)
    };
    let wanted = |status: Value| json!([status["cpus"]["desired"], status["ram"]["desired"]]);

    vm.client(&["resize", "--cpus", "5"])
        .assert_failure(1, &["the maximum is 4"]);
    let too_much = vm.client(&["resize", "--cpus", "2", "--ram", "1Gi"]);
    too_much.assert_failure(1, &["the maximum is 512Mi"]);
    vm.client(&["resize", "--ram", "384m"])
        .assert_failure(2, &["384Mi"]);
    vm.client(&["resize", "--cpus", "0"])
        .assert_failure(2, &["--cpus"]);
    vm.client(&["resize"])
        .assert_failure(2, &["--cpus", "--ram"]);
    assert_eq!(wanted(vm.status()), json!([1, 256 * MIB]));

    vm.client(&["resize", "--cpus", "2", "--ram", "384Mi"])
        .success();
    let unrelated = edit(&mut vm, json!({"powerdownTimeout": 7}));
    assert_eq!(wanted(unrelated), json!([2, 384 * MIB]));
    assert_eq!(
        wanted(edit(&mut vm, json!({"currentCpus": 3}))),
        json!([3, 384 * MIB])
    );
    let status = edit(&mut vm, json!({"currentRam": "320Mi"}));
    // No guest has given any back.
    assert_eq!(status["ram"]["current"], 512 * MIB);
    assert_eq!(wanted(status), json!([3, 320 * MIB]));

    let late = vm.client(&["resize", "--ram", "200Mi", "--wait", "--timeout", "0.2"]);
    late.assert_failure(1, &["timed out", "wanted 200Mi", "balloon driver"]);
    let mut overtaken = Process::spawn(&mut host.client(&["resize", "--ram", "300Mi", "--wait"]));
    vm.wait_status("/ram/desired", 300 * MIB);
    vm.client(&["resize", "--ram", "512Mi", "--wait"]).success();
    assert_eq!(overtaken.wait_exit(), 1);
    assert_contains(&overtaken.log(), "changed meanwhile");

    if fixtures::accelerator() == "tcg" && fixtures::system_qemu_major() < 10 {
        vm.wait_status("/cpus/current", 3);
        let why = ["cannot reach the target", "restart the VM"];
        vm.client(&["resize", "--cpus", "1"])
            .assert_failure(0, &why);
        vm.client(&["resize", "--cpus", "1", "--wait"])
            .assert_failure(1, &why);
    }

    let status = edit(&mut vm, json!({"firmware": "uefi"}));
    assert_eq!(status["restartRequired"], json!(["spec.vm.firmware"]));
    host.write(
        SPEC,
        diskless(json!({"useTPM": true, "bootMenu": 7})).to_string(),
    );
    let status = vm.wait_status("/specsRefused", 1);
    assert_contains(status["specError"].as_str().unwrap(), "useTpm");
    let shown = table(&vm);
    assert_eq!(row(&shown, "Needs restart"), "spec.vm.firmware");
    assert_contains(row(&shown, "Spec error"), SPEC);
    assert_contains(&shown, "did you mean `useTpm`");
    assert_eq!(row(&shown, "Guest"), "no agent answers");
}
