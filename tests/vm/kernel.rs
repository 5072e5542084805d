//! A kernel that boots directly.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// With commas, which QEMU's other options would take apart.
const KERNEL: &str = "a,kernel";
const INITRD: &str = "an,initrd";

fn provide(host: &Host, kernel: &str, initrd: &str) {
    for (fixture, name) in [(kernel, KERNEL), (initrd, INITRD)] {
        let fixture = fixtures::fixture(&format!("guest/{fixture}"), "scripts/build-guest");
        fs::copy(fixture.unwrap(), host.path(name)).unwrap();
    }
}

fn spec(word: &str, vm: Value) -> Value {
    let cmdline = format!("{} {word}", fixtures::kernel_options());
    let kernel = json!({"path": KERNEL, "initrd": INITRD, "cmdline": cmdline});
    manifest(merged(json!({"disks": [], "kernel": kernel}), vm))
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kernel_boots_without_a_disk_and_stays_with_its_guest_but_not_with_a_snapshot() {
    let host = need!(Host::new());
    provide(&host, "vmlinux", "initrd.cpio");
    let spec = |word| spec(word, json!({"watchdog": "reset"}));
    host.write_spec(&spec("first"));
    let mut vm = host.boot_with(&["--run-as", "nobody"]);
    assert!(vm.sh("cat /proc/cmdline").ends_with(" first"));
    let waiting = json!(["spec.vm.kernel.cmdline"]);
    assert_eq!(vm.apply(&spec("second"))["restartRequired"], waiting);
    let shot = host.path("shot");
    assert_eq!(vm.client(&["snapshot", &shot, "--memory"]).code, 0);
    assert!(
        host.read("shot/hardware.json")
            .starts_with(br#"{"format":2,"#)
    );
    assert_eq!(vm.client(&["save"]).code, 0);
    vm.wait_exit();

    let mut vm = host.start(host.run_command().args(["--run-as", "nobody"]));
    assert_eq!(
        vm.wait_status("/restartRequired", waiting)["started"],
        "resumed"
    );
    vm.send_line("starve-watchdog");
    vm.wait_ready();
    assert!(vm.sh("cat /proc/cmdline").ends_with(" first"));
    vm.shut_down();

    let copy = Finished::of(
        host.vmrunner()
            .args(["run", "--ephemeral", "--from", &shot]),
    );
    assert_eq!(copy.code, 2);
    assert_contains(&copy.stderr, "without a `kernel`");
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_starts_a_kernel_before_any_disk() {
    let host = need!(Host::new());
    need!(crate::ovmf::smallest());
    provide(&host, "vmlinuz", "initrd");
    host.bootable_disk(BOOT_DISK, "");
    let vm = json!({"firmware": "uefi", "disks": [{"file": BOOT_DISK, "bootindex": 1}]});
    host.write_spec(&spec("direct", vm));
    let mut vm = host.boot();
    assert_eq!(vm.sh("show firmware"), "uefi");
    assert_contains(&vm.sh("cat /proc/cmdline"), " direct");
    vm.shut_down();
    assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
}

#[test]
#[ignore = "needs QEMU and root"]
fn run_and_doctor_refuse_a_kernel_that_would_not_boot() {
    let host = need!(Host::for_waiting());
    need!(skip::program("swtpm"));
    provide(&host, "vmlinux", "initrd");
    let refuses = |vm: Value, options: &[&str], code, text| {
        host.write_spec(&spec("", vm));
        let (spec, data) = (host.path(SPEC), host.path(DATA_DIR));
        let mut doctor = host.vmrunner();
        doctor.args(["doctor", "--accel=tcg", "-c", &spec, "--data-dir", &data]);
        for end in [Finished::of(doctor.args(options)), host.run_to_end(options)] {
            assert_contains(&(end.stdout + &end.stderr), text);
            assert_eq!(end.code, code);
        }
    };
    refuses(
        json!({"kernel": {"initrd": "gone"}}),
        &[],
        3,
        "gone (spec.vm.kernel.initrd)",
    );
    refuses(json!({"kernel": {"path": SPEC}}), &[], 2, "is no kernel");
    refuses(json!({"firmware": "uefi"}), &[], 2, "set `firmware: bios`");
    refuses(json!({"useTpm": true}), &[], 2, "over the ACPI tables");
    refuses(
        json!({"maximumRam": "16Mi", "kernel": {"initrd": KERNEL}}),
        &[],
        3,
        "kernel.initrd smaller",
    );
    fs::set_permissions(host.path(KERNEL), Permissions::from_mode(0o600)).unwrap();
    refuses(
        json!({}),
        &["--run-as", "nobody"],
        3,
        "user `nobody` can read",
    );
}
