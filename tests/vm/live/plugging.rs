//! Disks and NICs come and go.

use super::{SERIALS, device, disk, edit, node, with_disks};
use crate::support::network::{GUEST_ON_BRIDGE, GUEST_PORT, ask_guest};
use crate::support::*;

/// The names of the devices follow the order of their arrival, so they are left out.
const HARDWARE: &str = "show nics; show disks | cut -d' ' -f1,3-";

fn come_and_go(host: &Host, firmware: &str, options: &[&str]) {
    host.network.add_bridge("br0", 1450);
    let spec = |disks: &[Value], networks: &[&Value]| {
        merged(
            with_disks(disks),
            json!({"firmware": firmware, "networks": networks}),
        )
    };
    let (busy, first) = (disk("busy"), disk("first"));
    host.write_spec(&manifest(spec(&[busy.clone(), first.clone()], &[])));
    let mut vm = host.boot_with(options);
    let write = format!(
        "n=0 disk={}; until [ -e /run/enough ]; do echo $n | dd of=$disk bs=512 seek=$((n % 8192)) \
         oflag=direct conv=sync status=none || exit; n=$((n + 1)); usleep 50000; done; echo $n >/run/written",
        node("busy")
    );
    vm.sh(&format!("(({write}) &>/run/complaints &)"));

    let forward = json!({"hostPort": 2222, "guestPort": GUEST_PORT});
    let nat = json!({"name": "nat", "user": {"forwards": [forward]}});
    let lan = json!({"tap": {"bridge": "br0"}});
    let second = json!({"name": "a \"b\\c, d", "file": "second.qcow2", "size": "8Mi"});
    edit(
        host,
        &spec(&[busy.clone(), first, second.clone()], &[&lan, &nat]),
    )
    .success();
    vm.wait_sh("show disks | wc -l; show nics | wc -l", "4\n2");
    let configure = |vm: &mut Runner, name: &str, address: &str| {
        let mac = device(vm, name)["mac"].as_str().unwrap().to_owned();
        let nic = format!("$(grep -l {mac} /sys/class/net/*/address | cut -d/ -f5)");
        vm.sh(&format!(
            "ip address add {address}/24 dev {nic} && ip link set {nic} up"
        ));
    };
    configure(&mut vm, "0", "192.168.76.2");
    configure(&mut vm, "nat", "10.0.2.15");
    assert_eq!(ask_guest(GUEST_ON_BRIDGE), ask_guest("127.0.0.1:2222"));
    assert_eq!(vm.uses_vhost(), fixtures::has_vhost());
    vm.sh(&format!(
        "echo kept | dd of={} conv=fsync status=none",
        node("first")
    ));

    // One that was there at the start goes, and so does one that was not.
    let last = spec(&[second, busy], &[&nat]);
    edit(host, &last).success();
    vm.wait_sh("show disks | wc -l; show nics | wc -l", "3\n1");
    assert!(host.read("first.raw").starts_with(b"kept"));
    run(&[
        "qemu-io",
        "-f",
        "raw",
        "-c",
        "write 512 512",
        &host.path("first.raw"),
    ]);
    wait_until("the tap to go", || host.network.taps().is_empty());
    let status = vm.status();
    assert_eq!(
        (&status["warnings"], &status["restartRequired"]),
        (&json!([]), &json!([]))
    );

    vm.sh(
        "touch /run/enough; until [ -e /run/written -o -s /run/complaints ]; do usleep 20000; done",
    );
    assert_eq!(vm.sh("cat /run/complaints"), "");
    let written: usize = vm.sh("cat /run/written").parse().unwrap();
    let hardware = vm.sh(HARDWARE);
    for it in status["devices"].as_array().unwrap() {
        assert_contains(&hardware, it["address"].as_str().unwrap());
    }
    assert_contains(&hardware, "serial=a \"b\\c, d");
    vm.shut_down();
    assert!(!vm.log().contains("ERROR"));
    let records = host.read("busy.raw");
    assert!((1..8192).contains(&written));
    for (number, record) in records.chunks(512).take(written).enumerate() {
        assert!(
            record.starts_with(format!("{number}\n").as_bytes()),
            "{number}"
        );
    }

    let mut vm = host.boot_with(options);
    assert_eq!(vm.sh(HARDWARE), hardware);
    vm.shut_down();
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_and_nics_come_and_go_under_bios() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    come_and_go(&host, "bios", &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_and_nics_come_and_go_under_uefi() {
    let host = need!(Host::new());
    host.bootable_disk(BOOT_DISK, "");
    come_and_go(&host, "uefi", &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_and_nics_come_and_go_under_bios_on_qemu_10() {
    let host = need!(Host::new());
    let qemu = need!(fixtures::qemu10());
    host.guest_disk(BOOT_DISK, "");
    come_and_go(&host, "bios", &["--qemu", &qemu]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_and_nics_come_and_go_under_uefi_on_qemu_10() {
    let host = need!(Host::new());
    let qemu = need!(fixtures::qemu10());
    host.bootable_disk(BOOT_DISK, "");
    come_and_go(&host, "uefi", &["--qemu", &qemu]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_slip_pulls_neither_the_boot_disk_nor_a_mounted_one() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    let data = json!({"file": "data.raw", "size": "4Mi"});
    host.write_spec(&manifest(with_disks(&[data, disk("idle")])));
    let mut vm = host.boot();
    vm.client(&["wait", "booted"]).success();
    vm.sh("mkdosfs /dev/vdb && mount -t vfat /dev/vdb /mnt");

    let slip =
        json!({"disks": [{"name": "root", "file": BOOT_DISK, "readOnly": true}, disk("new")]});
    let without_boot = json!({"disks": [disk("heir"), disk("new")]});
    host.write("next.yaml", manifest(without_boot.clone()).to_string());
    let plan = vm
        .client(&["plan", "--live", "--json", "-c", &host.path("next.yaml")])
        .json();
    let steps = json!([
        {"action": "remove", "subject": "disk idle", "detail": "at 03:00.0"},
        {"action": "add", "subject": "disk new", "detail": "at 05:00.0"},
    ]);
    assert_eq!(
        (&plan["live"], &plan["restartRequired"]),
        (&steps, &json!(["spec.vm.disks"]))
    );
    for reason in [
        "is the boot disk",
        "replaces the boot disk",
        "mounted on /mnt",
    ] {
        assert!(mentions(&plan["warnings"], reason), "{plan}");
    }
    assert!(!host.exists("new.raw"));

    edit(&host, &without_boot).assert_failure(1, &["is the boot disk", "mounted on /mnt"]);
    edit(&host, &slip).assert_failure(1, &["settings have changed", "mounted on /mnt"]);
    edit(&host, &with_disks(&[disk("new")])).assert_failure(1, &["mounted on /mnt"]);
    assert_eq!(vm.status()["restartRequired"], json!(["spec.vm.disks"]));
    vm.wait_sh(SERIALS, "new");
    vm.sh("echo still here >/mnt/note && umount /mnt");
    vm.client(&["wait", "applied"]).success();
    vm.wait_sh("show disks | wc -l", "2");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_disk_stays_locked_until_the_guest_lets_go_and_an_ejected_one_comes_back() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "agent=absent");
    host.write("device", vec![0; 1 << 20]);
    let on_loop = need!(mounts::LoopDevice::on(&host.path("device")));
    let data = json!({"name": "data", "hostDevice": on_loop.path});
    host.write_spec(&manifest(with_disks(&[])));
    let mut vm = host.boot();
    edit(&host, &with_disks(std::slice::from_ref(&data))).success();
    vm.wait_sh(SERIALS, "data");
    assert!(is_exclusive(&on_loop.path));

    vm.sh("echo 0 >$(dirname $(grep -l 0000:02:00 /sys/bus/pci/slots/*/address))/power");
    vm.expect_log("disk data was ejected");
    vm.wait_sh(SERIALS, "data");

    // The guest no longer hears of PCI devices.
    vm.sh("echo disable >/sys/firmware/acpi/interrupts/gpe01");
    vm.apply(&manifest(merged(
        with_disks(&[]),
        json!({"currentCpus": 2}),
    )));
    vm.wait_sh("show cpus", "2");
    vm.expect_log("the guest has not let go of it");
    let shown = device(&vm, "data");
    assert_eq!(
        [&shown["state"], &shown["wanted"], &shown["present"]],
        [&json!("removing"), &json!(false), &json!(true)]
    );
    (vm.client(&["wait", "applied", "--timeout", "0"]))
        .assert_failure(1, &["timed out", "disk data"]);
    assert!(is_exclusive(&on_loop.path));

    vm.sh("echo enable >/sys/firmware/acpi/interrupts/gpe01");
    vm.client(&["wait", "applied"]).success();
    wait_until("the device to be free", || !is_exclusive(&on_loop.path));
    vm.shut_down();
}

fn is_exclusive(device: &str) -> bool {
    use std::os::unix::fs::OpenOptionsExt;
    let mut options = std::fs::File::options();
    options
        .read(true)
        .custom_flags(nix::libc::O_EXCL)
        .open(device)
        .is_err()
}

#[test]
#[ignore = "needs QEMU and root"]
fn seabios_boots_with_64_devices_and_eight_more_come_live() {
    let host = need!(Host::new());
    host.bootable_disk(BOOT_DISK, "");
    let spec = |disks: usize, nics: usize| {
        let disks = Vec::from_iter((1..disks).map(|number| disk(&format!("d{number}"))));
        let nic = |number| json!({"name": format!("n{number}"), "user": {"device": "e1000"}});
        merged(
            with_disks(&disks),
            json!({"maximumCpus": 1, "networks": Value::from_iter((0..nics).map(nic))}),
        )
    };
    host.write_spec(&manifest(spec(62, 2)));
    let mut vm = host.boot();
    let count = "modprobe e1000; ls -d /sys/block/vd* | wc -l; ls -d /sys/class/net/eth* | wc -l";
    assert_eq!(vm.sh(count), "62\n2");
    edit(&host, &spec(69, 3)).success();
    vm.wait_sh(count, "69\n3");
    vm.shut_down();
}
