//! Block devices and image files.

use std::os::unix::fs::MetadataExt;

use crate::support::mounts::LoopDevice;
use crate::support::*;

fn write_to(device: &str, text: &str) -> String {
    format!("echo {text} | dd of=/dev/{device} conv=sync,fsync")
}

#[test]
#[ignore = "needs QEMU and root"]
fn each_kind_of_disk_is_seen_and_written() {
    let host = need!(Host::new());
    host.write("backing", vec![0; 2 << 20]);
    let device = need!(LoopDevice::on(&host.path("backing")));
    let odd_name = "a file, with=odd 'signs'.img";
    let qcow2 = |name: &str| run(&["qemu-img", "create", "-f", "qcow2", &host.path(name), "3M"]);
    qcow2("by-name.qcow2");
    qcow2(odd_name);
    qcow2("disguised.img");
    let disguised_size = host.read("disguised.img").len().next_multiple_of(512);
    let manual = [b"read me\n".as_slice(), &[0; 4088]].concat();
    host.write("manual.raw", &manual);
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"disks": [
        {"hostDevice": BOOT_DISK},
        {"name": "block", "hostDevice": device.path},
        {"name": "by-name", "file": "by-name.qcow2"},
        {"name": "by-format", "file": odd_name, "format": "qcow2"},
        {"name": "disguised", "file": "disguised.img"},
        {"name": "manual", "file": "manual.raw", "readOnly": true},
    ]})));

    let mut vm = host.boot();
    let expected = [
        "vdb bytes=2097152 ro=0 serial=block",
        "vdc bytes=3145728 ro=0 serial=by-name",
        "vdd bytes=3145728 ro=0 serial=by-format",
        &format!("vde bytes={disguised_size} ro=0 serial=disguised"),
        "vdf bytes=4096 ro=1 serial=manual",
    ];
    assert_eq!(
        vm.sh("show disks | cut -d' ' -f2- | tail -n+2"),
        expected.join("\n")
    );

    // A format is never probed, as a guest can write any header.
    assert_eq!(vm.sh("head -c3 /dev/vde"), "QFI");
    assert!(mentions(&vm.status()["warnings"], "format"));

    assert_eq!(vm.sh("head -n1 /dev/vdf"), "read me");
    assert!(vm.try_sh(&write_to("vdf", "scribble")).is_err());
    vm.sh(&write_to("vdb", "on-the-device"));
    vm.sh(&write_to("vdd", "in-the-image"));
    vm.shut_down();

    assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
    assert!(host.read("backing").starts_with(b"on-the-device"));
    run(&[
        "qemu-img",
        "convert",
        "-f",
        "qcow2",
        &host.path(odd_name),
        &host.path("flat"),
    ]);
    assert!(host.read("flat").starts_with(b"in-the-image"));
    assert_eq!(host.read("manual.raw"), manual);
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_lowest_bootindex_boots() {
    let host = need!(Host::new());
    let loader = include_str!("../guest/syslinux.cfg");
    for disk in ["first.raw", "second.raw"] {
        host.bootable_disk(disk, "");
        let tagged = loader.replace("APPEND", &format!("APPEND from={disk}"));
        host.put_on_guest_disk(disk, "syslinux.cfg", tagged);
    }
    let (raw, qcow2) = (host.path("second.raw"), host.path("second.qcow2"));
    run(&[
        "qemu-img", "convert", "-f", "raw", "-O", "qcow2", &raw, &qcow2,
    ]);
    host.write_spec(&manifest(json!({"disks": [
        {"file": "first.raw", "bootindex": 2},
        {"file": "second.qcow2", "bootindex": 1},
    ]})));

    let mut vm = host.boot();
    assert_contains(&vm.sh("cat /proc/cmdline"), "from=second.raw");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_discard_frees_room_and_one_that_a_device_refuses_does_not_pause() {
    let host = need!(Host::new());
    for file in ["full.raw", "backing"] {
        host.write(file, vec![1; 4 << 20]);
    }
    let device = need!(LoopDevice::on(&host.path("backing")));
    run(&["losetup", "--sector-size", "4096", &device.path]);
    host.guest_disk(BOOT_DISK, "");
    let disks = json!([{"file": BOOT_DISK}, {"file": "full.raw"}, {"hostDevice": device.path}]);
    host.write_spec(&manifest(json!({"disks": disks})));
    let mut vm = host.boot();

    let _ = vm.try_sh("blkdiscard -o 512 -l 512 /dev/vdc");
    vm.sh("blkdiscard /dev/vdb && blkdiscard /dev/vdc");
    vm.shut_down();
    for file in ["full.raw", "backing"] {
        assert_eq!(
            std::fs::metadata(host.path(file)).unwrap().blocks(),
            0,
            "{file}"
        );
    }
}

/// 8 MiB with a GPT for sectors of this size, and a partition from the second MiB to the fourth.
fn partitioned(host: &Host, name: &str, sector: &str) -> Result<LoopDevice, skip::Lack> {
    skip::program("sfdisk")?;
    run(&["truncate", "-s", "8M", &host.path(name)]);
    let device = LoopDevice::on(&host.path(name))?;
    run(&["losetup", "--sector-size", sector, &device.path]);
    let script = "echo 1MiB,2MiB | sfdisk -q --no-tell-kernel --label gpt $0";
    run(&["sh", "-c", script, &device.path]);
    Ok(device)
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_gets_the_sector_size_and_a_gpt_for_the_other_is_warned_of() {
    let host = need!(Host::new());
    let right = need!(partitioned(&host, "right.raw", "4096"));
    let wrong = need!(partitioned(&host, "wrong.raw", "4096"));
    drop(need!(partitioned(&host, "small.raw", "512")));
    let [large, small] = ["right.raw", "small.raw"].map(|name| host.path(name));
    let [plain, packed, top] =
        ["plain", "packed", "top"].map(|it| host.path(&format!("{it}.qcow2")));
    run(&["qemu-img", "convert", "-O", "qcow2", &large, &plain]);
    run(&["qemu-img", "convert", "-c", "-O", "qcow2", &small, &packed]);
    run(&[
        "qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", &packed, &top,
    ]);
    host.bootable_disk(BOOT_DISK, "");
    let boot = need!(LoopDevice::on(&host.path(BOOT_DISK)));
    run(&["losetup", "--sector-size", "4096", &boot.path]);
    host.write_spec(&manifest(json!({"disks": [
        {"hostDevice": boot.path, "bootindex": 1},
        {"hostDevice": right.path, "sectorSize": 4096},
        {"hostDevice": wrong.path},
        {"file": plain},
        {"file": top, "sectorSize": 4096},
        {"file": "new.raw", "size": "1Mi", "sectorSize": 4096, "bootindex": 2},
    ]})));

    let mut vm = host.boot();
    for kind in ["logical", "physical"] {
        let sizes = vm.sh(&format!(
            "echo $(cat /sys/block/vd?/queue/{kind}_block_size)"
        ));
        assert_eq!(sizes, "512 4096 512 512 4096 4096");
    }
    assert_eq!(vm.sh("cd /sys/block; echo vd[b-f]/vd*"), "vdb/vdb1");
    assert_eq!(vm.sh("cat /sys/block/vdb/vdb1/size"), "4096");
    let status = vm.status();
    let warnings = status["warnings"].as_array().unwrap().iter();
    let warnings = warnings.filter_map(Value::as_str);
    let warnings: Vec<_> = warnings.filter(|it| it.contains("sectorSize")).collect();
    let wanted = [
        ("disks[2]", "set `sectorSize: 4096`"),
        ("disks[3]", "set `sectorSize: 4096`"),
        ("disks[4]", "set `sectorSize: 512`"),
        ("disks[5]", "BIOS cannot boot"),
    ];
    assert_eq!(warnings.len(), wanted.len(), "{warnings:#?}");
    for (warning, (disk, words)) in warnings.iter().zip(wanted) {
        assert_contains(warning, disk);
        assert_contains(warning, words);
    }
    vm.sh(&write_to("vdf", "large-sectors").replace("conv", "bs=4096 conv"));
    vm.shut_down();
    assert!(host.read("new.raw").starts_with(b"large-sectors"));
}
