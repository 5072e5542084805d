//! The devices that the guest sees, and where.

use crate::support::*;

/// Every VM's, in the slots where VM-Operator's own runner has them.
const BUILT_IN: &str = "\
00.0 8086:29c0
01.0 1af4:1002
02.0 1af4:1003
03.0 1b36:000d
04.0 1af4:1005
05.0 1af4:1050
06.0 8086:293e";
const CHIPSET: &str = "\
1f.0 8086:2918
1f.2 8086:2922
1f.3 8086:2930";

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_sees_what_the_spec_says_and_no_default_device() {
    let uuid = "0b7e3f52-6c1d-4a8e-9f20-3d5a7c914be6";
    let host = need!(Host::new());
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({
        "machineUuid": uuid,
        "hardwareRevision": 1,
        "cpuModel": "qemu64,+popcnt",
        "maximumCpus": null,
        "cpuTopology": {"sockets": 2, "coresPerSocket": 2, "threadsPerSocket": 2},
        "currentCpus": 2,
        "maximumRam": "1G",
        "rtcBase": "2031-02-03T04:05:06",
        "bootMenu": true,
        "extraArgs": ["-smbios", "type=1,serial=from-the-spec"],
    })));

    let mut vm = host.boot_with(&["--", "-smbios", "type=3,asset=from-the-flags"]);
    assert_eq!(vm.sh("show firmware"), "bios");
    assert_eq!(vm.sh("show uuid"), uuid);
    assert_eq!(
        vm.sh("show pci"),
        format!("{BUILT_IN}\n07.0 1af4:1001\n{CHIPSET}")
    );
    assert_eq!(vm.sh("date +%F"), "2031-02-03");
    assert_eq!(
        vm.sh("cat /sys/class/dmi/id/product_serial"),
        "from-the-spec"
    );
    assert_eq!(
        vm.sh("cat /sys/class/dmi/id/chassis_asset_tag"),
        "from-the-flags"
    );
    assert!(vm.try_sh("test -e /dev/tpm0").is_err());
    let random = "modprobe virtio_rng; cat /sys/class/misc/hw_random/rng_current";
    assert_eq!(vm.sh(random), "virtio_rng.0");

    // Both CPUs were there when the kernel started.
    assert_contains(&vm.sh("dmesg | grep Allowing"), "8 CPUs, 6 hotplug CPUs");
    let cpu = "/sys/devices/system/cpu";
    assert_eq!(vm.sh(&format!("cat {cpu}/possible")), "0-7");
    assert_contains(
        &vm.sh("grep -m1 'model name' /proc/cpuinfo"),
        "QEMU Virtual CPU",
    );
    assert_contains(&vm.sh("grep -m1 ^flags /proc/cpuinfo"), " popcnt");
    assert_eq!(
        vm.sh(&format!("cat {cpu}/cpu[01]/topology/physical_package_id")),
        "0\n0"
    );

    let status = vm.wait_status("/ram/current", 954 * MIB);
    assert_eq!(status["name"], spec::VM_NAME);
    assert_eq!(status["state"], "running");
    assert_eq!(status["accelerator"], fixtures::accelerator());
    assert_eq!(status["cpus"]["current"], 2);
    assert_eq!(status["cpus"]["maximum"], 8);
    assert_eq!(status["pids"]["runner"], vm.pid().as_raw());
    assert_eq!(status["pids"]["swtpm"], Value::Null);
    let drives = vm.client(&["qmp", "query-block"]).json();
    assert_eq!(drives.as_array().unwrap().len(), 1, "{drives}");
    vm.shut_down();
    assert!(
        !host.exists("data/uuid.txt"),
        "a UUID from the spec is not stored"
    );
}

#[test]
#[ignore = "needs QEMU and root"]
fn no_device_moves_when_others_come_and_go() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    let boot = json!({"file": BOOT_DISK, "bootindex": 1});
    let disk = |name: &str| json!({"name": name, "file": name, "size": "1Mi"});
    let nic = |name: &str| json!({"name": name, "user": {"restrict": true}});
    let disks = "show disks | cut -d' ' -f1,5";

    host.write_spec(&manifest(json!({
        "networks": [nic("lan"), nic("wan")],
        "disks": [boot, disk("logs"), disk("mail")],
    })));
    let mut vm = host.boot();
    let nics = vm.sh("show nics");
    let nics: Vec<_> = nics.lines().collect();
    assert!(
        nics[0].starts_with("01:00.0") && nics[1].starts_with("02:00.0"),
        "{nics:?}"
    );
    assert_ne!(nics[0][8..], nics[1][8..], "each NIC has its own MAC");
    assert_eq!(
        vm.sh(disks),
        "03:00.0 serial=\n04:00.0 serial=logs\n05:00.0 serial=mail"
    );
    vm.shut_down();

    host.write_spec(&manifest(json!({
        "networks": [nic("wan")],
        "disks": [disk("mail"), disk("new"), boot],
    })));
    let mut vm = host.boot();
    assert_eq!(vm.sh("show nics"), nics[1]);
    // The first port is free too, but lies before the boot disk.
    assert_eq!(
        vm.sh(disks),
        "03:00.0 serial=\n04:00.0 serial=new\n05:00.0 serial=mail"
    );
    vm.shut_down();
}
