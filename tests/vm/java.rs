//! A data directory in the form that VM-Operator's Java runner leaves.

use std::fs;
use std::process::Command;

use crate::ovmf::{self, VARIABLES};
use crate::support::*;

const UUID: &str = "5d2c8e14-7a3b-4f69-b0d1-92e6c4a7f358";
/// The runner reads nothing of the saved template but the machine type.
const TEMPLATE: &str = "arguments:\n  - [\"-machine\", \"pc-q35-7.0,usb=off\"]\n";
const IDENTITY: &str = "show uuid; show pci; show nics; show disks; \
                        cat /sys/class/dmi/id/product_version; sort /sys/bus/pnp/devices/*/id";
const PARALLEL_PORT: &str = "PNP0400";

/// Starts QEMU as that runner does: with its default devices, and slots by the order of arguments.
fn boot_the_java_way(host: &Host, more_arguments: &str) -> Process {
    host.bootable_disk(BOOT_DISK, "");
    host.write("data/uuid.txt", format!("{UUID}\n"));
    host.write("data/VM.ftl.yaml", TEMPLATE);
    let arguments = format!(
        "-machine pc-q35-7.0,usb=off,vmport=off,hpet=off -accel {} -cpu max -m 512 -uuid {UUID}
         -display none -serial stdio -device intel-iommu,device-iotlb=on
         -device virtio-balloon-pci -device virtio-serial-pci -device qemu-xhci,p2=15,p3=15
         -device virtio-rng-pci -device virtio-vga -device ich9-intel-hda {more_arguments}
         -drive if=none,id=disk,format=raw,file={BOOT_DISK} -device virtio-blk-pci,drive=disk",
        fixtures::accelerator()
    );
    let mut qemu = Command::new("qemu-system-x86_64");
    let mut qemu = Process::spawn(
        qemu.current_dir(host.path(""))
            .args(arguments.split_whitespace()),
    );
    qemu.wait_ready();
    qemu
}

fn power_off(mut qemu: Process) {
    qemu.send_line("shutdown");
    assert_eq!(qemu.wait_exit(), 0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_vm_keeps_its_identity_tpm_and_variables() {
    let host = need!(Host::new());
    let (code, template) = need!(ovmf::smallest());
    need!(skip::program("swtpm"));
    host.write(VARIABLES, fs::read(template).unwrap());
    let mut swtpm =
        Process::spawn(Command::new("swtpm").current_dir(host.path("")).args(
            "socket --tpm2 --tpmstate dir=data --ctrl type=unixio,path=swtpm-sock".split(' '),
        ));
    wait_until("swtpm's socket", || host.exists("swtpm-sock"));
    let mut qemu = boot_the_java_way(
        &host,
        &format!(
            "-drive if=pflash,format=raw,readonly=on,file={code} -drive if=pflash,format=raw,file={VARIABLES}
             -chardev socket,id=tpm,path=swtpm-sock -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm
             -netdev user,id=a -device virtio-net,netdev=a -netdev user,id=b -device virtio-net,netdev=b"
        ),
    );
    qemu.sh("tpm-nv write sealed && efi-variable write remembered");
    let identity = qemu.sh(IDENTITY);
    assert_contains(&identity, "08.0 52:54:00:12:34:57");
    power_off(qemu);
    swtpm.wait_exit();

    let nics = json!([{"type": "user"}, {"type": "user"}]);
    host.write_spec(&runner_config(
        json!({"firmware": "uefi", "useTpm": true, "network": nics}),
    ));
    let mut vm = host.boot();
    assert_eq!(vm.sh(IDENTITY), identity);
    assert_eq!(vm.sh("tpm-nv read"), "sealed");
    assert_eq!(vm.sh("efi-variable read"), "remembered");
    vm.shut_down();

    // The way back stays open.
    assert_eq!(host.read("data/VM.ftl.yaml"), TEMPLATE.as_bytes());
    assert_eq!(host.read("data/uuid.txt"), format!("{UUID}\n").as_bytes());
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_vm_without_a_nic_keeps_qemus_default_one_and_the_shifted_slots() {
    let host = need!(Host::new());
    let mut qemu = boot_the_java_way(&host, "");
    let identity = qemu.sh(IDENTITY);
    assert_contains(&identity, "01.0 8086:10d3");
    assert_contains(&identity, PARALLEL_PORT);
    power_off(qemu);

    host.write_spec(&runner_config(json!({})));
    let mut vm = host.boot();
    assert_eq!(vm.sh(IDENTITY), identity);
    assert!(mentions(&vm.status()["warnings"], "NIC"));
    vm.shut_down();
}
