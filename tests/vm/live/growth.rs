//! Disks grow under the guest, and never shrink.

use std::fs::File;

use super::{SERIALS, device, disk, edit, with_disks};
use crate::support::*;

const SIZES: &str = "show disks | sed '1d; s/.*bytes=//; s/ .*//' | xargs";

fn disks_grow(revision: u32, options: &[&str]) {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    let resize = |name: &str, size| {
        let file = File::options().write(true).open(host.path(name));
        file.unwrap().set_len(size).unwrap();
    };
    host.write("device", vec![0; 1 << 20]);
    let on_loop = need!(mounts::LoopDevice::on(&host.path("device")));
    let spec = |size: &str, more: &[Value]| {
        let disks = [
            json!({"name": "raw", "file": "a.raw", "size": size}),
            json!({"name": "qcow2", "file": "b.qcow2", "size": size}),
            json!({"name": "device", "hostDevice": on_loop.path}),
        ];
        merged(
            with_disks(&[&disks, more].concat()),
            json!({"hardwareRevision": revision}),
        )
    };
    host.write_spec(&manifest(spec("1Mi", &[])));
    let mut vm = host.boot_with(options);
    let sees = |vm: &mut Runner, sizes: [u64; 3]| {
        vm.wait_sh(SIZES, &sizes.map(|it| it.to_string()).join(" "));
    };
    edit(&host, &spec("1Gi", &[])).success();
    sees(&mut vm, [1 << 30, 1 << 30, MIB]);
    vm.sh("echo last | dd of=/dev/vdb bs=512 seek=2097151 conv=fsync status=none");

    for (size, by_signal) in [(2 * MIB, true), (3 * MIB, false)] {
        resize("device", size);
        run(&["losetup", "--set-capacity", &on_loop.path]);
        match by_signal {
            true => vm.signal(Signal::SIGHUP),
            false => host.write_spec(&manifest(spec("2Mi", &[]))),
        }
        sees(&mut vm, [1 << 30, 1 << 30, size]);
    }

    // QEMU does not know that the file is longer than the new size, and would cut it.
    resize("a.raw", 3 << 30);
    edit(&host, &spec("2Gi", &[])).success();
    sees(&mut vm, [3 << 30, 2 << 30, 3 * MIB]);
    assert_eq!(device(&vm, "qcow2")["size"], 2_u64 << 30);
    assert_eq!(
        vm.sh("dd if=/dev/vdb bs=512 skip=2097151 count=1 iflag=direct status=none | head -n 1"),
        "last"
    );

    if revision < 2 {
        edit(&host, &spec("2Gi", &[disk("new")])).assert_failure(1, &["hardware revision 2"]);
        assert_eq!(vm.sh(SERIALS), "raw qcow2 device");
    }
    vm.shut_down();
    run(&["qemu-img", "check", &host.path("b.qcow2")]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_grow_on_revision_1() {
    disks_grow(1, &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_grow_on_qemu_10() {
    disks_grow(2, &["--qemu", &need!(fixtures::qemu10())]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_file_of_another_kind_is_not_padded_live_either() {
    let host = need!(Host::new());
    run(&["qemu-img", "create", "-f", "vdi", &host.path("a.img"), "1M"]);
    let before = host.read("a.img");
    host.write_spec(&manifest(json!({"disks": [{"file": "a.img"}]})));
    let _vm = host.start(host.run_command().arg("--paused"));
    Finished::of(&mut host.client(&["wait", "applied"])).success();
    let larger = json!({"disks": [{"file": "a.img", "size": "1Gi"}]});
    edit(&host, &larger).assert_failure(1, &["VDI", "does not grow"]);
    assert!(host.read("a.img") == before);
}
