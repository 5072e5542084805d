//! `scripts/kvm-host`, the emulated host that has a KVM. `scripts/test kvm` runs these, and then
//! some tests of `vm` in that host.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::io::Write;
use std::process::Command;

use support::*;

fn kvm_host() -> Result<Command, skip::Lack> {
    fixtures::fixture("kvm-host/initrd", "scripts/build-kvm-host")?;
    Ok(Command::new(format!(
        "{}/scripts/kvm-host",
        fixtures::PROJECT
    )))
}

/// As `scripts/test` does, this gives a host that has failed by itself one more try.
fn run_in_host(command: &mut Command, as_planned: impl Fn(&Finished) -> bool) -> Finished {
    let ended = Finished::of(command);
    if ended.code != 125 || as_planned(&ended) {
        return ended;
    }
    // Not `eprint!`, which the test runner swallows when a test passes.
    let notice = format!("RETRY: {}", ended.stderr);
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    Finished::of(command)
}

#[test]
#[ignore = "needs QEMU"]
fn a_command_sees_our_files_and_the_hosts_devices_and_its_result_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("note"), "from outside\n").unwrap();
    let script = "
        cat note; echo changed >note
        ls /dev/kvm /dev/net/tun /dev/vhost-net
        cat /sys/bus/pci/drivers/vfio-pci/0*/device
        ls /dev/vfio | wc -l
        cat /sys/bus/usb/devices/2-1/idVendor
        ls /sys/class/net
        echo complaint >&2; exit 7";

    let mut command = need!(kvm_host());
    command.args(["sh", "-c", script]).current_dir(&folder);
    let ended = run_in_host(&mut command, |_| false);
    ended.assert_failure(7, &["complaint"]);
    assert_eq!(
        ended.stdout,
        "from outside\n/dev/kvm\n/dev/net/tun\n/dev/vhost-net\n0x11e8\n2\n46f4\nlo\n"
    );
    assert_eq!(
        fs::read(folder.path().join("note")).unwrap(),
        b"from outside\n"
    );
}

#[test]
#[ignore = "needs QEMU"]
fn a_host_that_crashes_is_exit_125() {
    let crash = ["sh", "-c", "echo c >/proc/sysrq-trigger"];
    let cause = "sysrq triggered crash";
    let ended = run_in_host(need!(kvm_host()).args(crash), |it| {
        it.stderr.contains(cause)
    });
    ended.assert_failure(125, &["ended before the command did", cause]);
}

#[test]
#[ignore = "needs QEMU"]
fn a_host_that_gives_no_sign_of_life_is_exit_125() {
    let mut command = need!(kvm_host());
    command
        .arg("true")
        .env("VMRUNNER_TEST_HOST_PATIENCE", "0.1");
    Finished::of(&mut command).assert_failure(125, &["hung"]);
}
