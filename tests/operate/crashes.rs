//! Guests that panic, hang or ignore the power button.

use crate::support::{BOOT_DISK, Host, Signal, assert_contains, fixtures, json, manifest, need};
use crate::{diskless, unattended};

#[test]
#[ignore = "boots guests"]
fn an_ephemeral_run_ends_at_a_panic_before_any_driver_has_loaded() {
    let host = need!(Host::new());
    let kernel = need!(fixtures::fixture("guest/vmlinux", "scripts/build-guest"));
    // With no initrd it finds no root. It then halts, or reboots at once.
    for seconds in [0, -1] {
        let options = format!("{} panic={seconds}", fixtures::kernel_options());
        host.write_spec(&diskless(
            json!({"extraArgs": ["-kernel", kernel, "-append", options]}),
        ));
        let ended = host.run_to_end(&["--ephemeral"]);
        ended.assert_failure(1, &["kernel panicked: VFS: Unable to mount root fs"]);
    }
    host.assert_nothing_left();
}

#[test]
#[ignore = "starts QEMU"]
fn an_ephemeral_guest_that_ignores_sigterm_is_waited_for_only_on_request() {
    let host = need!(Host::for_waiting());
    let keeping = [
        "-blockdev",
        &format!("file,node-name=a,filename={}", host.path("a")),
    ];
    host.write("a", [0; 512]);
    for (vm, seconds, code) in [
        (json!({}), 5, Some(0)),
        (json!({"powerdownTimeout": 1}), 1, Some(4)),
        (json!({"extraArgs": keeping}), 900, None),
    ] {
        host.write_spec(&diskless(vm));
        let mut vm = host.start(unattended(&host).arg("--ephemeral"));
        vm.wait_status("/state", "running");
        vm.signal(Signal::SIGTERM);
        vm.expect_log(&format!("the guest has {seconds} s"));
        if code.is_none() {
            vm.client(&["stop", "--force"]).success();
        }
        assert_eq!(vm.wait_exit(), code.unwrap_or(4));
    }
}

#[test]
#[ignore = "boots guests"]
fn a_watchdog_that_is_not_fed_does_what_the_spec_says() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    for (action, words) in [
        ("none", "nothing is done"),
        ("reset", "it is reset"),
        ("poweroff", "it is powered off"),
    ] {
        host.write_spec(&manifest(json!({"watchdog": action})));
        let mut vm = host.boot();
        vm.send_line("starve-watchdog");
        vm.expect_log(&format!("watchdog has expired; {words}"));
        if action == "poweroff" {
            assert_eq!(vm.wait_exit(), 1);
            assert_contains(&vm.log(), "error: the guest's watchdog expired");
            break;
        }
        if action == "reset" {
            vm.wait_ready();
        }
        assert_eq!(vm.sh("echo alive"), "alive");
        let guest = &vm.status()["guest"];
        assert_eq!(guest["watchdogExpiries"], 1);
        assert_eq!(guest["resets"] != 0, action == "reset");
        vm.shut_down();
    }
    host.assert_nothing_left();
}
