//! KVM: when it is taken, what the guest gets from it, and what is said where it cannot be used.

use std::os::unix::fs::chown;

use crate::support::mounts::{KVM_MINOR, open_kvm_to_all, with_private_mounts};
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;

const NOBODY: u32 = 65534;
/// From the range that Linux keeps for local use, so no driver has it.
const UNUSED_MINOR: &str = "250";
const CPU_MODEL: &str = "sed -n '/^model name/{p;q}' /proc/cpuinfo";

/// Replaces /dev, in private mounts, with one that has no `kvm`.
fn hide_kvm() {
    run(&["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev"]);
    run(&["mknod", "-m", "666", "/dev/null", "c", "1", "3"]);
}

fn show_cpu_flags(host: &Host, flags: &str) {
    host.write(flags, format!("processor\t: 0\nflags\t\t: fpu {flags}\n"));
    run(&["mount", "--bind", &host.path(flags), "/proc/cpuinfo"]);
}

/// `kvm` is refused, `auto` falls back, and both say why.
#[track_caller]
fn assert_diagnosis(host: &Host, options: &[&str], words: &[&str]) {
    host.write_spec(&manifest(json!({"disks": []})));
    let with = |more: &[&'static str]| host.run_to_end(&[more, options].concat());
    with(&["--accel", "kvm"]).assert_failure(3, words);
    assert!(!host.exists(DATA_DIR), "the data directory was made");

    let plan = with(&["--accel", "auto", "--dry-run"]);
    plan.assert_failure(0, words);
    assert_contains(&plan.stdout, "-accel tcg");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_missing_kvm_device_is_named_with_the_module_for_this_cpu() {
    let host = need!(Host::new());
    with_private_mounts(|| {
        hide_kvm();
        for (flag, remedy) in [("vmx", "modprobe kvm_intel"), ("svm", "modprobe kvm_amd")] {
            show_cpu_flags(&host, flag);
            let words = ["/dev/kvm does not exist", remedy, "container"];
            assert_diagnosis(&host, &[], &words);
        }
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kvm_device_that_the_user_may_not_open_is_named() {
    let host = need!(Host::new());
    with_private_mounts(|| {
        hide_kvm();
        show_cpu_flags(&host, "svm");
        run(&["mknod", "-m", "660", "/dev/kvm", "c", "10", KVM_MINOR]);
        let words = ["user `nobody` may not open /dev/kvm", "group"];
        assert_diagnosis(&host, &["--run-as", "nobody"], &words);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kvm_device_without_its_module_is_named() {
    let host = need!(Host::new());
    with_private_mounts(|| {
        hide_kvm();
        show_cpu_flags(&host, "svm");
        run(&["mknod", "/dev/kvm", "c", "10", UNUSED_MINOR]);
        assert_diagnosis(&host, &[], &["no driver", "modprobe kvm_amd"]);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_cpu_that_cannot_virtualize_is_named() {
    let host = need!(Host::new());
    with_private_mounts(|| {
        show_cpu_flags(&host, "sse2");
        assert_diagnosis(&host, &[], &["neither vmx nor svm", "firmware"]);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn auto_boots_and_a_panic_is_reported() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({})));

    let mut vm = host.start(host.run_command().env_remove("VMRUNNER_ACCEL"));
    vm.wait_ready();
    let status = vm.status();
    let took_kvm = status["accelerator"] == "kvm";
    assert!(took_kvm || !fixtures::under_kvm(), "{status}");
    assert_eq!(mentions(&status["warnings"], "KVM"), !took_kvm, "{status}");
    assert_eq!(vm.sh("show hypervisor") == "KVM", took_kvm);
    assert_eq!(vm.sh(CPU_MODEL) == run(&["sh", "-c", CPU_MODEL]), took_kvm);

    // The guest does what it is set to do, which here is to reboot.
    vm.send_line("crash 1");
    vm.wait_status("/guest/panics", 1);
    vm.expect_log("panic");
    vm.wait_ready();
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn hyperv_reaches_the_guest_only_under_kvm() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"hyperv": true})));

    let mut vm = host.boot();
    // Linux finds KVM's own interface too, and prefers it. It lies after Hyper-V's.
    let signature = vm.sh("show cpuid 0x40000000");
    if fixtures::under_kvm() {
        assert_eq!(signature, "Microsoft Hv");
    } else {
        assert_eq!(signature, "TCGTCGTCGTCG");
        vm.expect_log("`hyperv` needs KVM");
    }
    vm.apply(&manifest(json!({"hyperv": true, "currentCpus": 2})));
    vm.wait_sh("show cpus", "2");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_user_with_access_to_kvm_needs_none_to_vhost_net() {
    let host = need!(Host::new());
    host.network.add_bridge("br0", 1500);
    host.guest_disk(BOOT_DISK, "");
    chown(host.path(BOOT_DISK), Some(NOBODY), None).unwrap();
    host.write_spec(&manifest(json!({"networks": [{"tap": {}}]})));

    with_private_mounts(|| {
        open_kvm_to_all();
        let mut vm = host.boot_with(&["--run-as", "nobody"]);
        assert_eq!(vm.sh("show hypervisor") == "KVM", fixtures::under_kvm());
        assert_eq!(ask_guest(GUEST_ON_BRIDGE), vm.sh("show summary"));
        assert_eq!(vm.uses_vhost(), fixtures::has_vhost());
        vm.shut_down();
    });
}
