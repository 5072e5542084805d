//! The devices of the emulated host in a guest: QEMU's `edu` on PCI, and a USB disk.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

#[path = "../../support/mod.rs"]
mod support;

use std::fs;

use support::*;

const EDU: &str = "1234:11e8";
const USB_DISK: &str = "46f4:0001";
const USB_PORT: &str = "/sys/bus/usb/devices/2-0:1.0/usb2-port1/disable";
const READ_USB_DISK: &str = "head -c 24 /dev/sd?";
const USB_TEXT: &str = "vmrunner's USB test disk";

/// These tests rebind and unplug devices, which they may do to no real host.
fn emulated_host() -> Result<(Host, String), skip::Lack> {
    let is_edu = |address: &String| {
        let id = |name| fs::read_to_string(format!("/sys/bus/pci/devices/{address}/{name}"));
        id("vendor").unwrap() + &id("device").unwrap() == "0x1234\n0x11e8\n"
    };
    let edu = addresses().into_iter().find(is_edu);
    let edu = edu.filter(|_| fs::exists("/run/command").unwrap());
    Ok((Host::new()?, edu.ok_or("needs scripts/kvm-host")?))
}

fn addresses() -> Vec<String> {
    let entries = fs::read_dir("/sys/bus/pci/devices").unwrap().flatten();
    Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()))
}

fn link_name(address: &str, link: &str) -> Option<String> {
    let target = fs::read_link(format!("/sys/bus/pci/devices/{address}/{link}")).ok()?;
    Some(target.file_name()?.to_str()?.to_owned())
}

#[test]
#[ignore = "needs the emulated host"]
fn a_guest_of_an_older_revision_and_another_user_has_a_pci_device_and_a_usb_disk_that_returns() {
    let (host, edu) = need!(emulated_host());
    host.guest_disk(BOOT_DISK, "agent=absent");
    let devices = json!([{"pci": edu}, {"usb": USB_DISK}]);
    let vm = json!({"hardwareRevision": 1, "devices": devices, "maximumRam": "320Mi", "currentRam": "200Mi"});
    host.write_spec(&manifest(vm));
    let group = format!("/dev/vfio/{}", link_name(&edu, "iommu_group").unwrap());
    run(&["chown", "4711", &host.path(BOOT_DISK), "/dev/kvm"]);
    let as_user = ["--run-as", "4711"];
    let words = [&group[..], "/dev/bus/usb/002/", "udev rule"];
    host.run_to_end(&as_user).assert_failure(3, &words);
    let give_nodes = || {
        run(&[
            "sh",
            "-c",
            &format!("chown 4711 {group} /dev/bus/usb/002/*"),
        ])
    };
    give_nodes();

    let mut vm = host.boot_with(&as_user);
    // Its first register says what it is, and the second gives back the inverse of a write.
    let registers = "d=$(dirname $(grep -l 0x11e8 /sys/bus/pci/devices/*/device)); \
        echo 1 >$d/enable; a=$(head -c 18 $d/resource); \
        devmem $a; devmem $((a + 4)) 32 0x0000ffff; devmem $((a + 4))";
    assert_eq!(vm.sh(registers), "0x010000ED\n0xFFFF0000");
    let status = vm.status();
    assert_eq!(status["ram"]["current"], 320 * MIB);
    assert!(mentions(
        &status["warnings"],
        "keeps the balloon from freeing"
    ));
    let refusal = vm.client(&["resize", "--ram", "256Mi"]);
    refusal.assert_failure(1, &["minimumRam"]);
    vm.client(&["save"])
        .assert_failure(1, &["a device of the host"]);
    let mut doctor = host.vmrunner();
    doctor.args(["doctor", "--ephemeral", "-c", &host.path(SPEC)]);
    assert_contains(&Finished::of(&mut doctor).stdout, "another VM has a device");

    vm.sh("modprobe -a xhci_pci usb_storage sd_mod");
    vm.wait_sh(READ_USB_DISK, USB_TEXT);
    fs::write(USB_PORT, "1").unwrap();
    vm.wait_status("/ailments/0/subject", USB_DISK);
    vm.wait_sh("ls /sys/block | grep -c sd || :", "0");
    fs::write(USB_PORT, "0").unwrap();
    vm.wait_status_that("the new node", |it| mentions(&it["warnings"], "udev rule"));
    give_nodes();
    vm.wait_sh(READ_USB_DISK, USB_TEXT);
    vm.wait_status("/ailments", json!([]));
    vm.shut_down();
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs the emulated host"]
fn a_device_that_cannot_be_passed_is_explained_and_one_that_can_is_behind_a_port() {
    let (host, edu) = need!(emulated_host());
    let has_driver = |it: &String| link_name(it, "driver").as_deref() == Some("xhci_hcd");
    let busy = addresses().into_iter().find(has_driver).unwrap();
    // The chipset's SATA and SMBus controllers are in one group.
    let sata = "0000:00:1f.2";
    run(&["modprobe", "i2c_i801"]);
    fs::write(
        format!("/sys/bus/pci/devices/{sata}/driver_override"),
        "vfio-pci",
    )
    .unwrap();
    fs::write("/sys/bus/pci/drivers_probe", sata).unwrap();
    let mdev = "6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b11";
    let devices =
        json!([{"pci": busy}, {"pci": "7f:1f.7"}, {"mdev": mdev}, {"pci": edu}, {"pci": sata}]);
    host.write_spec(&manifest(json!({"disks": [], "devices": devices})));
    let poor = [
        "setpriv",
        "--bounding-set=-ipc_lock,-sys_resource",
        &host.binary,
    ];
    let doctor = ["doctor", "--ephemeral", "-c", &host.path(SPEC)];
    let report = try_run(&[&poor[..], &doctor].concat());
    assert_eq!(report.code, 3);
    for words in [
        "has the driver `xhci_hcd`",
        "0000:7f:1f.7 (spec.vm.devices[1].pci) is not on this host",
        "mdevctl",
        "with what the host uses: 0000:00:1f.3 (`i801_smbus`)",
        &format!("{edu}, in IOMMU group"),
        "LimitMEMLOCK",
    ] {
        assert_contains(&report.stdout, words);
    }
    assert_eq!(link_name(&busy, "driver").unwrap(), "xhci_hcd");

    host.guest_disk(BOOT_DISK, "agent=absent");
    let vm = json!({"devices": [{"pci": edu}], "minimumRam": "320Mi", "currentRam": "320Mi"});
    host.write_spec(&manifest(vm));
    let mut vm = host.boot();
    assert_contains(&vm.sh("show pci"), &format!("02:00.0 {EDU}"));
    vm.sh("modprobe virtio_mem");
    vm.client(&["resize", "--ram", "448Mi"]).success();
    vm.wait_status("/ram/current", 448 * MIB);
    vm.shut_down();
}
