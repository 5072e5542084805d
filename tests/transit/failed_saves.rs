//! A save that fails leaves no state, and costs the guest nothing.

use crate::common::*;
use crate::support::*;
use crate::{BOOT_ID, names};

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_goes_on_after_a_failed_request_and_powers_down_after_a_failed_sigterm() {
    let host = need!(Host::new());
    host.write_spec(&guest_vm(
        json!({"disks": [{"file": "a.raw", "size": "1Mi"}]}),
    ));
    host.write("volume/empty", "");
    let volume = host.path("volume");
    mounts::with_private_mounts(|| {
        run(&["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", &volume]);
        let mut vm = host.boot_with(&["--save-dir", &volume, "--on-termination", "save"]);
        let boot = vm.sh(BOOT_ID);
        vm.client(&["save"])
            .assert_failure(1, &["no room", "--save-dir"]);

        // As a quota does, this shows only in the middle of the stream.
        run(&["mount", "-o", "remount,size=1g", &volume]);
        let pid = vm.pid().to_string();
        run(&["prlimit", "--pid", &pid, "--fsize=20000000:"]);
        for state in ["paused", "running"] {
            let command = if state == "paused" { "pause" } else { "resume" };
            vm.client(&[command]).success();
            for _ in 0..2 {
                vm.client(&["save"])
                    .assert_failure(1, &["cannot write", "too large"]);
                vm.wait_status("/state", state);
            }
        }
        assert_eq!(
            vm.sh(&format!(
                "echo x | dd of=/dev/vda conv=fsync 2>&-; {BOOT_ID}"
            )),
            boot
        );
        assert_eq!(vm.status()["failedMoves"], 5);
        vm.shut_down();
        assert_contains(&vm.log(), "powering the guest down instead");
        assert_eq!(names(&host, "volume"), [""; 0]);
    });
    assert_eq!(start_paused(&host, &[]).status()["started"], "cold");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_device_that_cannot_move_is_named_before_anything_is_tried() {
    let host = need!(Host::for_waiting());
    let raw = [
        "-blockdev",
        "null-co,node-name=n",
        "-device",
        "nvme,drive=n,serial=1",
    ];
    host.write_spec(&empty_vm(
        json!({"extraArgs": raw, "onTermination": "save"}),
    ));
    let command =
        |words: &[&str]| Finished::of(host.vmrunner().args(words).args(["-c", &host.path(SPEC)]));
    let doctor = command(&["doctor", "--data-dir", &host.path(DATA_DIR)]);
    assert_eq!(doctor.code, 2);
    assert_contains(&doctor.stdout, "the device `nvme`");
    let vm = start_paused(&host, &[]);
    assert!(mentions(&vm.status()["warnings"], "the device `nvme`"));
    for way in ["save", "handover"] {
        vm.client(&[way]).assert_failure(1, &["nvme"]);
    }
    end(vm);
    let vm = start_paused(&host, &["--ephemeral"]);
    vm.client(&["save"]).assert_failure(1, &["--ephemeral"]);
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_that_may_run_elsewhere_is_neither_saved_nor_resumed() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({"onTermination": "handover"})));
    host.write("data/transit-mine/disk", "kept");
    let start = || {
        let mut vm = host.start(host.run_command().arg("--no-sandbox"));
        vm.wait_status("/state", "running");
        vm
    };
    let mut vm = start();
    vm.client(&["qmp", "migrate", r#"{"uri": "exec:cat >/dev/null"}"#])
        .success();
    wait_until("the migration", || {
        vm.client(&["qmp", "query-status"]).json()["status"] == "postmigrate"
    });
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 4);

    // As if it had been declared dead.
    let mut vm = start();
    let other = json!({"format": 1, "id": "other", "node": {"name": "b"}}).to_string();
    host.write("data/holder.json", &other);
    vm.client(&["save"]).assert_failure(1, &["host b"]);
    assert_eq!(vm.wait_exit(), 1);
    assert_eq!(host.read("data/holder.json"), other.as_bytes());
    assert!(!host.exists("data/saved") && host.exists("data/transit-mine/disk"));
}
