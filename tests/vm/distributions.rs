//! Firmware and programs as other distributions lay them out, made from Debian's.

use std::fs;
use std::os::unix::fs::symlink;

use crate::ovmf::{self, VARIABLES};
use crate::support::*;

const CODE: &str = "OVMF_CODE_4M.secboot.fd";
const WITH_KEYS: &str = "OVMF_VARS_4M.ms.fd";

fn doctor(host: &Host, options: &[&str]) -> Finished {
    let (spec, data) = (host.path(SPEC), host.path(DATA_DIR));
    Finished::of(
        host.client(&["doctor", "-c", &spec, "--data-dir", &data])
            .args(options),
    )
}

#[test]
#[ignore = "needs QEMU and root"]
fn firmware_in_qcow2_boots_and_the_vms_variables_are_raw() {
    let host = need!(Host::new());
    let (code, template) = (need!(ovmf::file(CODE)), need!(ovmf::file(WITH_KEYS)));
    let file = |raw: &str, name: &str| {
        let (path, clusters) = (host.path(name), "-ocluster_size=4096");
        run(&[
            "qemu-img", "convert", "-fraw", "-Oqcow2", clusters, raw, &path,
        ]);
        json!({"filename": path, "format": "qcow2"})
    };
    let descriptor = json!({
        "interface-types": ["uefi"],
        "mapping": {"executable": file(&code, "c.qcow2"), "nvram-template": file(&template, "v.qcow2")},
        "targets": [{"architecture": "x86_64", "machines": ["pc-q35-*"]}],
        "features": ["enrolled-keys", "requires-smm", "secure-boot"],
    });
    host.write("firmware/30-qcow2.json", descriptor.to_string());
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"firmware": "secure-4m"})));

    let options = ["--paused", "--firmware-dir", &host.path("firmware")];
    let mut vm = host.start(host.run_command().args(options));
    vm.wait_status("/state", "paused");
    assert!(host.read(VARIABLES) == fs::read(template).unwrap());
    vm.client(&["resume"]).success();
    vm.wait_ready();
    assert_eq!(vm.sh("show firmware"), "secure");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_host_without_keys_gets_the_true_remedy_and_old_certificates_a_warning() {
    let host = need!(Host::new());
    for (debian, arch) in [
        (CODE, "OVMF_CODE.secboot.4m.fd"),
        ("OVMF_VARS_4M.fd", "OVMF_VARS.4m.fd"),
    ] {
        let content = fs::read(need!(ovmf::file(debian))).unwrap();
        host.write(&format!("firmware/{arch}"), content);
    }
    host.write_spec(&manifest(json!({"firmware": "secure", "disks": []})));
    let options = ["--firmware-dir", &host.path("firmware")];
    let template = host.path("firmware/OVMF_VARS.4m.fd");
    let remedy = format!("virt-fw-vars --input {template} --output fw-vars.fd");
    host.run_to_end(&options).assert_failure(3, &[&remedy]);
    assert_contains(&doctor(&host, &options).stdout, &remedy);

    // Only the certificates' names count, so these are changed in place.
    let mut variables = fs::read(need!(ovmf::file(WITH_KEYS))).unwrap();
    let mut lacks_after = |old: &str, new: &str| {
        for at in 0..variables.len() {
            if variables[at..].starts_with(old.as_bytes()) {
                variables[at..at + new.len()].copy_from_slice(new.as_bytes());
            }
        }
        host.write(VARIABLES, &variables);
        let report = doctor(&host, &options).success();
        ["Windows", "Microsoft"].map(|who| report.contains(&format!("`{who} UEFI CA 2023`")))
    };
    assert_eq!(lacks_after("CA 2023", "CA 2011"), [true, true]);
    let windows = lacks_after("Windows Production PCA", "Windows UEFI CA 2023");
    assert_eq!(windows, [false, true]);
    let both = lacks_after("Corporation UEFI CA 2011", "Microsoft UEFI CA 2023");
    assert_eq!(both, [false, false]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_names_of_other_distributions_are_found() {
    let host = need!(Host::new());
    host.write_spec(&manifest(json!({"firmware": "secure", "disks": []})));
    let qemu = run(&["sh", "-c", "command -v qemu-system-x86_64"]);
    let files = [
        (qemu, "qemu-kvm"),
        (need!(ovmf::file(CODE)), "ovmf-x86_64-smm-ms-code.bin"),
        (need!(ovmf::file(WITH_KEYS)), "ovmf-x86_64-smm-ms-vars.bin"),
    ];
    for (original, name) in files {
        symlink(original, host.path(name)).unwrap();
    }
    let mut command = host.run_command();
    command.args(["--paused", "--firmware-dir", &host.path("")]);
    let mut vm = host.start(command.env("PATH", host.path("")));
    vm.wait_status("/state", "paused");
    assert!(
        host.command_lines()
            .concat()
            .contains(&host.path("qemu-kvm"))
    );
}
