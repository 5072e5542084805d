//! Guests that do not cooperate.

use crate::common::*;
use crate::support::*;

#[test]
#[ignore = "needs QEMU and root"]
fn a_cpu_that_the_guest_keeps_is_reported_and_asked_for_again() {
    const SWITCH: &str = "/sys/firmware/acpi/hotplug/processor/enabled";
    let host = need!(host());
    let qemu10 = need!(fixtures::qemu10());
    host.boot_directly();
    host.write_spec(&empty_vm(json!({"currentCpus": 2})));
    let mut vm = host.boot_with(&["--qemu", &qemu10, "--trace-qmp"]);
    vm.sh(&format!("echo 0 >{SWITCH}"));

    vm.apply(&empty_vm(json!({"currentCpus": 1})));
    wait_until("a second try", || {
        vm.log().matches("\"device_del\"").count() >= 2
    });
    vm.apply(&empty_vm(json!({"currentCpus": 1, "currentRam": "224Mi"})));
    let status = vm.wait_status("/ram/current", 224 * MIB);
    assert_eq!(status["cpus"]["current"], 2);
    assert_contains(&status["cpus"]["reason"].to_string(), "has not done so");

    vm.sh(&format!("echo 1 >{SWITCH}"));
    vm.wait_status("/cpus/current", 1);
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn floods_and_half_messages_on_the_agents_ports_do_no_harm() {
    let host = need!(host());
    host.boot_directly();
    host.write_spec(&empty_vm(json!({})));
    let mut vm = host.boot();
    vm.wait_status("/guest/booted", true);
    vm.sh("agent absent; vmop absent");
    vm.wait_status("/guest/booted", false);
    let before = kibibytes(vm.pid(), "VmHWM");

    // Half a message that goes on for 16 MiB, then many lines.
    vm.sh(r#"printf '{"return": {"ha' >/run/flood; head -c 16777216 /dev/zero >>/run/flood"#);
    vm.sh("yes 999 noise | head -n 5000 >>/run/flood");
    let flood = |port: u8| format!("dd if=/run/flood of=$(echo /dev/vport*p{port}) bs=32k");
    // The guest agent's port is read only while a command waits, so that flood is held up.
    vm.sh(&format!("{} & echo $! >/run/flooder", flood(1)));
    vm.sh(&flood(2));
    vm.sh(
        "read -r pid </run/flooder; kill $pid; while [ -e /proc/$pid/fd/1 ]; do usleep 20000; done",
    );
    let growth = kibibytes(vm.pid(), "VmHWM") - before;
    assert!(growth < 8 << 10, "the runner grew by {growth} KiB");
    assert!(vm.log().lines().count() < 200, "the log was flooded");

    vm.sh("agent real; vmop real");
    vm.wait_status("/guest/osinfo/id", "vmrunner-test");
    vm.wait_status("/guest/vmopAgentConnected", true);
    vm.shut_down();
}
