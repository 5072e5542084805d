//! A VM moves from the Java runner to our image, and back.

use crate::podman::{Container, image};
use crate::support::{BOOT_DISK, Host, Process, json, merged, need, runner_config};

const UUID: &str = "0b7c5a52-9d1e-4f6b-8a33-52c1de0a7e41";
const TEMPLATE: &str = "arguments:\n  - [ \"-machine\", \"pc-q35-7.0,usb=off\" ]\n";

/// Stands in for the Java runner: its files, and its devices in its order, with no addresses.
const AS_JAVA_WOULD: &str = r#"
set -e
cd /var/lib/vmrunner
cp --update=none /usr/share/OVMF/OVMF_VARS.fd fw-vars.fd
swtpm socket --tpm2 --tpmstate dir="$PWD" --ctrl type=unixio,path=/tmp/tpm --terminate --daemon
exec qemu-system-x86_64 -accel "$VMRUNNER_ACCEL" -cpu max -m 512 -uuid "$(head -n1 uuid.txt)" \
    -machine pc-q35-7.0,usb=off,vmport=off,hpet=off -display none -monitor none -serial stdio \
    -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE.fd \
    -drive if=pflash,format=raw,file=fw-vars.fd \
    -chardev socket,id=tpm,path=/tmp/tpm -tpmdev emulator,id=tpm,chardev=tpm \
    -device tpm-tis,tpmdev=tpm -device virtio-balloon-pci -device virtio-serial-pci \
    -device qemu-xhci -device virtio-rng-pci -device virtio-vga -device ich9-intel-hda \
    -netdev user,id=net -device virtio-net,netdev=net \
    -drive if=none,id=disk,format=raw,file=/etc/opt/vmrunner/boot.raw -device virtio-blk-pci,drive=disk
"#;

fn under_java(host: &Host, visit: impl FnOnce(&mut Process) -> String) -> String {
    let mut vm = Container::confined(host, &["--entrypoint=sh"], &["-c", AS_JAVA_WOULD]);
    vm.wait_ready();
    let seen = visit(&mut vm);
    vm.send_line("poweroff -f");
    assert_eq!(vm.wait_exit(), 0);
    seen
}

fn identity(vm: &mut Process) -> String {
    vm.sh("show uuid && show pci && show nics && show disks")
}

fn remember(vm: &mut Process, word: &str) {
    vm.sh(&format!("tpm-nv write {word} && efi-variable write {word}"));
}

fn recall(vm: &mut Process) -> String {
    vm.sh("echo $(tpm-nv read) $(efi-variable read)")
}

#[test]
#[ignore = "needs root and the image"]
fn a_vm_of_the_java_runner_is_the_same_machine_here_and_can_go_back() {
    let host = need!(Host::new());
    need!(image());
    host.bootable_disk(BOOT_DISK, "");
    host.write("data/uuid.txt", format!("{UUID}\n"));
    host.write("data/VM.ftl.yaml", TEMPLATE);
    let before = under_java(&host, |vm| {
        remember(vm, "java");
        identity(vm)
    });
    assert!(
        before.starts_with(UUID) && before.contains("07.0 52:54:00:12:34:56"),
        "{before}"
    );

    let vm = json!({"firmware": "uefi", "useTpm": true, "network": [{"type": "user"}]});
    let top = json!({"/Runner": {"dataDir": "/var/lib/vmrunner", "updateTemplate": true}});
    host.write_spec(&merged(runner_config(vm), top));
    let mut vm = Container::boot(&host, &[]);
    assert_eq!(identity(&mut vm), before);
    assert_eq!(recall(&mut vm), "java java");
    assert_eq!(vm.sh("cat /sys/class/dmi/id/product_version"), "pc-q35-7.0");
    remember(&mut vm, "rust");
    vm.stop();

    assert_eq!(host.read("data/uuid.txt"), format!("{UUID}\n").as_bytes());
    assert_eq!(host.read("data/VM.ftl.yaml"), TEMPLATE.as_bytes());
    assert_eq!(host.read("data/fw-vars.fd").len(), 131_072);
    assert_eq!(under_java(&host, recall), "rust rust");
}
