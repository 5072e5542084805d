//! What revision 2 has, and how a VM gets there.

use super::{SERIALS, disk, edit, with_disks};
use crate::ovmf::VARIABLES;
use crate::support::*;

#[test]
#[ignore = "needs QEMU and root"]
fn a_vm_moves_up_with_its_identity_and_then_takes_a_disk_live() {
    const IDENTITY: &str = "show uuid; show nics | cut -d' ' -f2-; show disks | cut -d' ' -f2-";
    let host = need!(Host::new());
    need!(skip::program("swtpm"));
    host.bootable_disk(BOOT_DISK, "");
    let spec = |revision: Option<u32>, disks: &[Value]| {
        let nics = json!([{"user": {}}, {"name": "b", "user": {}}]);
        let vm = json!({"firmware": "uefi", "useTpm": true, "networks": nics, "hardwareRevision": revision});
        merged(with_disks(disks), vm)
    };
    host.write_spec(&manifest(spec(Some(1), &[disk("data")])));
    let mut vm = host.boot();
    vm.sh("tpm-nv write sealed && efi-variable write remembered");
    vm.sh("test -e /sys/firmware/acpi/tables/DMAR");
    let identity = vm.sh(IDENTITY);
    edit(&host, &spec(None, &[disk("data")])).success();
    edit(&host, &spec(Some(2), &[disk("data")])).assert_failure(1, &["spec.vm.hardwareRevision"]);
    vm.shut_down();

    // A start in which the firmware has not run does not use up what it is to be told.
    let mut vm = host.start(host.run_command().arg("--paused"));
    assert!(mentions(
        &vm.wait_status("/state", "paused")["warnings"],
        "BitLocker"
    ));
    vm.client(&["stop"]).success();
    vm.wait_exit();
    host.write_spec(&manifest(spec(None, &[disk("data")])));
    let mut vm = host.boot();
    assert_eq!(vm.status()["hardwareRevision"], 2);
    assert_eq!(vm.sh(IDENTITY), identity);
    assert_eq!(vm.sh("tpm-nv read"), "sealed");
    assert_eq!(vm.sh("efi-variable read"), "remembered");
    vm.sh(
        "test ! -e /sys/firmware/acpi/tables/DMAR && grep -qs QEMUVGID /sys/bus/acpi/devices/*/hid",
    );
    edit(&host, &spec(None, &[disk("data"), disk("new")])).success();
    vm.wait_sh(SERIALS, "data new");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_new_vm_gets_4m_variables_unless_it_may_go_back_to_the_java_runner() {
    let host = need!(Host::new());
    need!(std::fs::metadata("/usr/share/OVMF/OVMF_VARS.fd").map_err(|_| "needs 2M firmware"));
    let vm = json!({"firmware": "secure", "disks": null, "drives": null});
    let specs = [(manifest(vm.clone()), 2, 528), (runner_config(vm), 1, 128)];
    for (spec, revision, kibibytes) in specs {
        host.write_spec(&spec);
        let mut vm = host.start(host.run_command().arg("--paused"));
        assert_eq!(
            vm.wait_status("/state", "paused")["hardwareRevision"],
            revision
        );
        assert_eq!(host.read(VARIABLES).len(), kibibytes << 10);
        vm.client(&["stop"]).success();
        vm.wait_exit();
        std::fs::remove_dir_all(host.path(DATA_DIR)).unwrap();
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_sees_an_iommu_on_request_and_under_kvm_room_for_288_cpus() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    let (spec, possible) = match fixtures::under_kvm() {
        true => (json!({"maximumCpus": 288, "hyperv": true}), "0-287"),
        false => (json!({"iommu": true}), "0-3"),
    };
    host.write_spec(&manifest(spec));
    let mut vm = host.boot();
    vm.sh("test -e /sys/firmware/acpi/tables/DMAR");
    assert_eq!(vm.sh("cat /sys/devices/system/cpu/possible"), possible);
    let remaps = vm.try_sh("grep -q IR- /proc/interrupts").is_ok();
    assert_eq!(remaps, fixtures::under_kvm());
    vm.shut_down();
}
