//! RAM above `minimumRam` is plugged and unplugged.

use super::edit;
use crate::support::*;

const DRIVER: &str =
    "echo online_movable >/sys/devices/system/memory/auto_online_blocks; modprobe virtio_mem";

fn resident_mib(vm: &Runner) -> u64 {
    let pages = std::fs::read_to_string(format!("/proc/{}/statm", vm.status()["pids"]["qemu"]));
    pages
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        / 256
}

fn memory_is_plugged(host: &Host, firmware: &str, options: &[&str]) {
    let spec = |ram: &str| json!({"firmware": firmware, "minimumRam": "384Mi", "maximumRam": "1G", "currentRam": ram});
    host.write_spec(&manifest(spec("512Mi")));
    let mut vm = host.boot_with(options);
    let small: u64 = vm.sh("show ram").parse().unwrap();
    assert!(small < 384);
    let ram = vm.status()["ram"].clone();
    assert_eq!(
        (&ram["current"], &ram["desired"]),
        (&json!(384 * MIB), &json!(512 * MIB))
    );
    assert_contains(ram["reason"].as_str().unwrap(), "virtio-mem driver");

    vm.sh(DRIVER);
    let has = |vm: &mut Runner, mib: u64| {
        vm.wait_sh("show ram", &(small + mib - 384).to_string());
        vm.wait_status("/ram/current", mib * MIB);
    };
    has(&mut vm, 512);
    vm.client(&["resize", "--ram", "954Mi", "--wait"]).success();
    has(&mut vm, 954);

    // More than the boot RAM can take, so some of the plugged memory has to stay.
    vm.sh("mount -t tmpfs -o size=1g tmpfs /mnt && fallocate -l 400M /mnt/a");
    vm.apply(&manifest(spec("384Mi")));
    let status = vm.wait_status_that("a part to go", |it| {
        it["ram"]["current"].as_u64() < Some(954 * MIB)
    });
    assert_contains(status["ram"]["reason"].as_str().unwrap(), "not given up");
    vm.sh("rm /mnt/a");
    // The driver tries again by itself only after a long while, but at once for a new size.
    edit(host, &spec("386Mi")).success();
    has(&mut vm, 386);

    edit(host, &spec("954Mi")).success();
    vm.sh("rmmod virtio_balloon; dd if=/dev/zero of=/mnt/a bs=1M count=300 status=none; rm /mnt/a");
    let full = resident_mib(&vm);
    edit(host, &spec("384Mi")).success();
    assert!(
        resident_mib(&vm) + 250 < full,
        "{} of {full}",
        resident_mib(&vm)
    );

    vm.sh("modprobe virtio_balloon");
    edit(host, &spec("320Mi")).success();
    has(&mut vm, 320);
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn memory_is_plugged_and_the_host_gets_it_back() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    memory_is_plugged(&host, "bios", &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn memory_is_plugged_under_uefi_on_qemu_10() {
    let host = need!(Host::new());
    let qemu = need!(fixtures::qemu10());
    host.bootable_disk(BOOT_DISK, "");
    memory_is_plugged(&host, "uefi", &["--qemu", &qemu]);
}
