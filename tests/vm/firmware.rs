//! The UEFI modes, Secure Boot, and what a VM keeps between starts. All other tests use BIOS.

use crate::ovmf::{self, SIZE_2M, SIZE_4M, VARIABLES};
use crate::support::*;

fn prepare(host: &Host, firmware: &str) {
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"firmware": firmware})));
}

/// Puts GRUB in the place of the shim. It lacks Microsoft's signature.
fn use_untrusted_loader(host: &Host) {
    let (partition, grub) = (host.boot_partition(BOOT_DISK), host.path("grub.efi"));
    run(&["mcopy", "-i", &partition, "::EFI/BOOT/grubx64.efi", &grub]);
    host.put_on_guest_disk(BOOT_DISK, "EFI/BOOT/BOOTX64.EFI", host.read("grub.efi"));
}

fn assert_untrusted_loader_is_refused(host: &Host, options: &[&str]) {
    use_untrusted_loader(host);
    let mut vm = host.start(host.run_command().args(options));
    vm.expect("Access Denied");
    vm.client(&["stop", "--force"]);
    vm.wait_exit();
    assert!(!vm.output().contains("GUEST-READY"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_keeps_uuid_tpm_and_variables_over_a_restart_and_a_qemu_upgrade() {
    let host = need!(Host::new());
    let template = need!(ovmf::file("OVMF_VARS_4M.fd"));
    let qemu10 = need!(fixtures::qemu10());
    need!(skip::program("swtpm"));
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"firmware": "uefi", "useTpm": true})));

    let mut vm = host.boot();
    assert_eq!(vm.sh("show firmware"), "uefi");
    assert_eq!(vm.sh("cat /sys/class/tpm/tpm0/tpm_version_major"), "2");
    assert!(vm.try_sh("tpm-nv read").is_err());
    assert!(vm.try_sh("efi-variable read").is_err());
    vm.sh("tpm-nv write sealed && efi-variable write remembered");
    let (uuid, devices, first) = (vm.sh("show uuid"), vm.sh("show pci"), vm.status());
    assert_eq!(first["uuid"], uuid);
    assert!(first["pids"]["swtpm"].is_u64());
    assert!(
        first["machineType"]
            .as_str()
            .unwrap()
            .starts_with("pc-q35-")
    );
    vm.shut_down();
    host.assert_nothing_left();

    assert_eq!(host.read("data/uuid.txt"), format!("{uuid}\n").as_bytes());
    assert!(host.exists("data/tpm2-00.permall"));
    let template = std::fs::read(template).unwrap();
    assert_eq!(host.read(VARIABLES).len(), template.len());
    assert!(host.read(VARIABLES) != template);

    let mut vm = host.boot_with(&["--qemu", &qemu10]);
    assert_eq!(vm.sh("show uuid"), uuid);
    assert_eq!(vm.sh("tpm-nv read"), "sealed");
    assert_eq!(vm.sh("efi-variable read"), "remembered");
    assert_eq!(vm.sh("show pci"), devices);
    let machine_type = vm.sh("cat /sys/class/dmi/id/product_version");
    assert_eq!(first["machineType"], machine_type);
    vm.shut_down();
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_4m_boots_the_loader_that_secure_boot_refuses() {
    let host = need!(Host::new());
    need!(ovmf::file("OVMF_CODE_4M.fd"));
    prepare(&host, "uefi-4m");
    use_untrusted_loader(&host);

    let mut vm = host.boot();
    assert_eq!(vm.sh("show firmware"), "uefi");
    vm.shut_down();
    assert_eq!(host.read(VARIABLES).len(), SIZE_4M);

    // These variables have no keys, so `secure` on them would be a lie.
    let variables = host.read(VARIABLES);
    prepare(&host, "secure-4m");
    host.run_to_end(&[])
        .assert_failure(3, &["fw-vars.fd", "keys"]);
    assert!(host.read(VARIABLES) == variables);
}

#[test]
#[ignore = "needs QEMU and root"]
fn secure_is_enforced() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    prepare(&host, "secure");

    let mut vm = host.boot();
    assert_eq!(vm.sh("show firmware"), "secure");

    vm.apply(&manifest(json!({"firmware": "secure", "currentCpus": 2})));
    if fixtures::accelerator() == "tcg" {
        // An added CPU would freeze this guest.
        let status = vm.wait_status_that("a reason", |s| s["cpus"]["reason"].is_string());
        assert_contains(&status["cpus"]["reason"].to_string(), "Secure Boot");
        assert_eq!(status["cpus"]["current"], 1);
        assert_eq!(vm.sh("show cpus"), "1");
    } else {
        vm.wait_sh("show cpus", "2");
    }
    vm.shut_down();

    assert_untrusted_loader_is_refused(&host, &[]);
}

/// A VM that is paused before its first instruction, and has been asked for a second CPU.
fn ask_secure_firmware_for_a_cpu(host: &Host) -> Runner<'_> {
    prepare(host, "secure");
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");
    vm.apply(&manifest(json!({"firmware": "secure", "currentCpus": 2})));
    let why = if fixtures::under_kvm() {
        "only once the guest's operating system runs"
    } else {
        "under TCG"
    };
    vm.wait_status_that("the CPU to be held back", |status| {
        status["cpus"]["reason"].to_string().contains(why)
    });
    vm
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_cpu_is_held_back_from_secure_firmware() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    let vm = ask_secure_firmware_for_a_cpu(&host);
    let cpus = vm.client(&["qmp", "query-cpus-fast"]).json();
    assert_eq!(cpus.as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_cpu_that_was_held_back_comes_online_after_the_boot() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    let mut vm = ask_secure_firmware_for_a_cpu(&host);
    vm.client(&["resume"]).success();
    vm.wait_ready();
    // One that had been added under the firmware would not come online.
    vm.wait_sh("show cpus", if fixtures::under_kvm() { "2" } else { "1" });
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn secure_4m_is_enforced() {
    let host = need!(Host::new());
    need!(ovmf::file("OVMF_VARS_4M.ms.fd"));
    prepare(&host, "secure-4m");

    let mut vm = host.boot();
    assert_eq!(vm.sh("show firmware"), "secure");
    vm.shut_down();
    assert_eq!(host.read(VARIABLES).len(), SIZE_4M);

    assert_untrusted_loader_is_refused(&host, &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_new_uefi_vm_takes_4m_firmware_where_there_is_no_other() {
    let host = need!(Host::new());
    let folder = need!(ovmf::only_4m(&host));
    prepare(&host, "uefi");

    let mut vm = host.boot_with(&["--firmware-dir", &folder]);
    assert_eq!(vm.sh("show firmware"), "uefi");
    vm.shut_down();
    assert_eq!(host.read(VARIABLES).len(), SIZE_4M);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_new_secure_vm_takes_4m_firmware_where_there_is_no_other() {
    let host = need!(Host::new());
    let folder = need!(ovmf::only_4m(&host));
    prepare(&host, "secure");

    assert_untrusted_loader_is_refused(&host, &["--firmware-dir", &folder]);
    assert_eq!(host.read(VARIABLES).len(), SIZE_4M);
}

#[test]
#[ignore = "needs QEMU and root"]
fn variables_that_fit_no_firmware_are_left_alone() {
    let host = need!(Host::new());
    let folder = need!(ovmf::only_4m(&host));
    prepare(&host, "uefi");
    let variables = vec![0xff; SIZE_2M];
    host.write(VARIABLES, &variables);

    let refusal = host.run_to_end(&["--firmware-dir", &folder]);
    refusal.assert_failure(3, &["fw-vars.fd", "2M"]);
    assert!(host.read(VARIABLES) == variables);
}
