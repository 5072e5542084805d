//! The stop sequence and its exit codes.

use std::os::unix::net::UnixDatagram;

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::*;

const DEAF: &str = "agent=absent; touch /run/ignore-power";

fn prepare(host: &Host, rc: &str, vm: Value) {
    host.guest_disk(BOOT_DISK, rc);
    host.write_spec(&manifest(vm));
}

fn assert_clean_end(host: &Host, vm: &mut Runner, by: &str) {
    assert_eq!(vm.wait_exit(), 0);
    assert_contains(&vm.output(), &format!("GUEST-SHUTDOWN by={by}"));
    assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
    host.assert_nothing_left();
}

fn assert_forced_end(host: &Host, vm: &mut Runner) {
    assert_eq!(vm.wait_exit(), 4);
    assert_contains(&vm.log(), "force");
    assert_eq!(host.disk_mark(BOOT_DISK), "RUNNING");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn ready_is_sent_and_a_stop_during_boot_is_clean() {
    let host = need!(Host::new());
    need!(skip::program("swtpm"));
    host.network.add_bridge("br0", 1500);
    host.bootable_disk(BOOT_DISK, "agent=absent");
    host.write_spec(&manifest(
        json!({"useTpm": true, "networks": [{"tap": {}}]}),
    ));
    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();

    let mut vm = host.start(host.run_command().env("NOTIFY_SOCKET", host.path("notify")));
    wait_until("READY=1", || {
        vm.assert_alive("READY=1");
        let mut message = [0; 4096];
        let length = systemd.recv(&mut message).unwrap_or(0);
        message[..length]
            .split(|byte| *byte == b'\n')
            .any(|line| line == b"READY=1")
    });
    assert_eq!(vm.status()["state"], "running");

    vm.signal(Signal::SIGTERM);
    vm.wait_status("/state", "stopping");
    assert!(
        !vm.output().contains("GUEST-READY"),
        "the first press came too late to be lost"
    );
    assert_clean_end(&host, &mut vm, "button");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_that_powers_itself_off_ends_the_run() {
    let host = need!(Host::new());
    prepare(&host, "", json!({}));
    let mut vm = host.boot();
    vm.send_line("shutdown button");
    assert_clean_end(&host, &mut vm, "button");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_mute_agent_gives_way_to_the_button_and_a_paused_guest_is_resumed() {
    let host = need!(Host::new());
    prepare(&host, "agent=mute", json!({}));
    let mut vm = host.boot();
    wait_until("the agent's port to be open", || {
        let devices = vm.client(&["qmp", "query-chardev"]).json();
        let mut devices = devices.as_array().unwrap().iter();
        devices.any(|device| device["label"] == "guest-agent" && device["frontend-open"] == true)
    });
    assert_eq!(vm.status()["guest"]["booted"], false);
    vm.client(&["pause"]).success();
    vm.wait_status("/state", "paused");

    vm.signal(Signal::SIGINT);
    assert_clean_end(&host, &mut vm, "button");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_deaf_guest_is_forced_off_at_a_deadline_that_the_spec_can_move() {
    let host = need!(Host::new());
    need!(skip::program("swtpm"));
    let with_timeout = |seconds: u64| json!({"useTpm": true, "powerdownTimeout": seconds});
    prepare(&host, DEAF, with_timeout(900));
    let mut vm = host.boot();
    assert_eq!(vm.sh("tpm-nv write sealed && tpm-nv read"), "sealed");

    vm.signal(Signal::SIGTERM);
    vm.expect("GUEST-POWERBUTTON");
    let deadline = vm.status()["stopDeadline"].as_u64().unwrap();

    // A second SIGTERM changes nothing: the button is pressed again.
    vm.signal(Signal::SIGTERM);
    vm.expect("GUEST-POWERBUTTON");
    let moved = vm.apply(&manifest(with_timeout(600)))["stopDeadline"]
        .as_u64()
        .unwrap();
    assert!(
        (deadline - moved).abs_diff(300) <= 1,
        "{deadline}, then {moved}"
    );

    host.write_spec(&manifest(with_timeout(7)));
    assert_forced_end(&host, &mut vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_second_sigint_skips_to_the_deadline() {
    let host = need!(Host::new());
    prepare(&host, DEAF, json!({}));
    let mut vm = host.boot();

    vm.signal(Signal::SIGINT);
    vm.expect("GUEST-POWERBUTTON");
    vm.signal(Signal::SIGINT);
    assert_forced_end(&host, &mut vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_stop_before_the_first_instruction_needs_no_guest() {
    let host = need!(Host::new());
    prepare(&host, "", json!({}));
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");

    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
    assert_eq!(host.disk_mark(BOOT_DISK), "");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_that_was_migrated_is_never_resumed() {
    let host = need!(Host::new());
    host.write_spec(&manifest(json!({"disks": []})));
    let mut vm = host.start(host.run_command().args(["--no-sandbox", "--trace-qmp"]));
    vm.wait_status("/state", "running");
    vm.client(&["pause"]).success();
    vm.client(&["qmp", "migrate", r#"{"uri": "exec:cat >/dev/null"}"#])
        .success();
    wait_until("the migration to end", || {
        vm.client(&["qmp", "query-status"]).json()["status"] == "postmigrate"
    });

    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 4);
    assert_contains(&vm.log(), "migrated");
    assert_eq!(vm.log().matches(r#""execute":"cont""#).count(), 1);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_child_that_someone_else_ends_is_a_failure() {
    let host = need!(Host::new());
    need!(skip::program("swtpm"));
    prepare(&host, "", json!({"useTpm": true}));

    // After SIGTERM, QEMU exits with 0, as it does after a power-off.
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut vm = host.start(host.run_command().arg("--paused"));
        let qemu = vm.wait_status("/state", "paused")["pids"]["qemu"]
            .as_i64()
            .unwrap();
        kill(Pid::from_raw(qemu.try_into().unwrap()), signal).unwrap();
        assert_eq!(vm.wait_exit(), 1, "{signal}");
        host.assert_nothing_left();
    }
}
