//! What the firmware boots.

use std::fs;

use crate::bootable::{self, boot_sector, console};
use crate::ovmf;
use crate::support::*;

#[test]
#[ignore = "needs QEMU and root"]
fn bios_keeps_to_its_boot_disk_and_then_tries_the_cd() {
    let host = need!(Host::new());
    host.write("a", boot_sector(b'A'));
    host.write("b", boot_sector(b'B'));
    bootable::cd(&host, "cd.iso", b'C');
    let boots = |spec: &Value, mark| assert_contains(&console(&host, spec, ">"), mark);
    let with = |disks| manifest(json!({"disks": disks}));
    let (a, b) = (json!({"file": "a"}), json!({"file": "b"}));
    let cd = json!({"cdrom": {"image": "cd.iso"}});

    let nics = json!([{"user": {}}, {"user": {"restrict": true}}]);
    boots(&manifest(json!({"networks": nics, "disks": [a]})), "<A>");
    let seed = json!({"spec": {"cloudInit": {}}});
    boots(&merged(with(json!([a])), seed), "<A>");
    boots(&with(json!([cd, a, b])), "<A>");
    let renamed = with(json!([b, {"name": "root", "file": "./a"}, cd]));
    boots(&renamed, "<A>");
    host.write("a", [0; 4096]);
    boots(&renamed, "<C>");
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_keeps_to_its_boot_disk() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    // OVMF names each place that it tries, and these are all empty.
    let tries_first = |networks, disks: &[&str], slot| {
        let disks = disks
            .iter()
            .map(|file| json!({"file": file, "size": "1Mi"}));
        let vm =
            json!({"firmware": "uefi", "networks": networks, "disks": Value::from_iter(disks)});
        // From revision 2 on, no disk comes to a slot before the boot disk's.
        let vm = merged(vm, json!({"hardwareRevision": 1}));
        let said = console(&host, &manifest(vm), "Not Found");
        let first = said.split_once("Not Found").unwrap().0;
        assert_contains(first, &format!("Pci({slot:#x},0x0):"));
    };
    let nics = json!([{"name": "x", "user": {}}, {"name": "y", "user": {}}]);
    tries_first(nics, &["a"], 9);
    tries_first(json!([]), &["b", "./a"], 9);
    tries_first(json!([]), &["b", "replacement"], 8);
    fs::remove_file(host.path(ovmf::VARIABLES)).unwrap();
    tries_first(json!([]), &["b", "replacement"], 8);
}

/// One VM, whose boot disk changes its bus from start to start. Both others could boot too.
fn boots_from_each_bus(host: &Host, firmware: &str, revision: u32) {
    bootable::disk(host, "a", firmware, b'A');
    bootable::disk(host, "b", firmware, b'B');
    bootable::cd(host, "cd.iso", b'C');
    let boots = |disks: Value| {
        let vm = json!({"firmware": firmware, "hardwareRevision": revision, "disks": disks});
        console(host, &manifest(vm), ">\n")
    };
    let cd = json!({"cdrom": {"image": "cd.iso"}});
    for (bus, other) in [("scsi", "virtio"), ("nvme", "sata"), ("sata", "nvme")] {
        let disks = json!([cd, {"file": "a", "bus": bus}, {"file": "b", "bus": other}]);
        assert_contains(&boots(disks), "<A>");
    }
    if firmware == "bios" {
        for bus in ["scsi", "sata", "nvme"] {
            let disks = json!([{"file": "a"}, {"file": "b", "bus": bus, "bootindex": 1}]);
            assert_contains(&boots(disks), "<B>");
        }
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn bios_boots_from_each_bus() {
    let host = need!(Host::new());
    // The second moves it up.
    boots_from_each_bus(&host, "bios", 1);
    boots_from_each_bus(&host, "bios", 2);
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_boots_from_each_bus() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    boots_from_each_bus(&host, "uefi", 2);
}

fn one_spec_installs_and_then_boots_the_disk(firmware: &str) {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    bootable::cd_that_waits(&host, "cd.iso", b'C');
    bootable::disk(&host, "installed", firmware, b'A');
    let disks = json!([{"cdrom": {"image": "cd.iso"}}, {"file": "disk", "size": "4Mi"}]);
    let spec = manifest(json!({"firmware": firmware, "disks": disks}));
    host.write_spec(&spec);
    let mut vm = host.start(&mut host.run_command());
    if firmware == "bios" {
        vm.expect(bootable::KEY_PROMPT);
        assert_eq!(vm.status()["state"], "running");
        assert!(!vm.output().contains("<C>"), "the CD has not waited");
        vm.client(&["send-keys", "spc"]).success();
    }
    vm.expect("<C>");
    // As an installer that leaves UEFI's variables alone.
    let (from, to) = (host.path("installed"), host.path("disk"));
    run(&[
        "dd",
        &format!("if={from}"),
        &format!("of={to}"),
        "conv=notrunc,fsync",
    ]);
    vm.client(&["reset"]);
    assert!(vm.expect(">\n").ends_with("<A"), "{}", vm.output());
    vm.client(&["qmp", "quit"]);
    vm.wait_exit();

    // The runner notes this after minutes, or when an agent answers. UEFI then has the last word.
    let mut record: Value = serde_json::from_slice(&host.read("data/machine.json")).unwrap();
    record["boot"]["hasMoved"] = json!(false);
    host.write("data/machine.json", record.to_string());
    assert_contains(&console(&host, &spec, ">\n"), "<A>");
}

#[test]
#[ignore = "needs QEMU and root"]
fn under_bios_one_spec_installs_and_then_boots_the_disk() {
    one_spec_installs_and_then_boots_the_disk("bios");
}

#[test]
#[ignore = "needs QEMU and root"]
fn under_uefi_one_spec_installs_and_then_boots_the_disk() {
    one_spec_installs_and_then_boots_the_disk("uefi");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_nic_boots_before_the_disk() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    host.write("tftp/bios", &boot_sector(b'N')[..512]);
    host.write("tftp/uefi", bootable::efi_program(b'N'));
    for firmware in ["bios", "uefi"] {
        bootable::disk(&host, "a", firmware, b'A');
        let spec = manifest(json!({
            "firmware": firmware,
            "disks": [{"file": "a"}],
            "networks": [{"user": {}, "bootindex": 1}],
            "extraArgs": [
                "-set", format!("netdev.net0.tftp={}", host.path("tftp")),
                "-set", format!("netdev.net0.bootfile={firmware}"),
            ],
        }));
        assert_contains(&console(&host, &spec, ">\n"), "<N>");
    }
}
