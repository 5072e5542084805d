//! A VM stays the same machine when vmrunner or QEMU is upgraded.

use std::fs;
use std::os::unix::net::UnixDatagram;

use crate::common::*;
use crate::support::*;

/// Each fixture is a data directory as a release left it, with its variables compressed. Never
/// change one: the later formats are in `kept.rs`.
fn unpack_data_directory(host: &Host, fixture: &str) {
    let fixture = format!("{}/tests/faults/{fixture}", fixtures::PROJECT);
    run(&["cp", "-r", &fixture, &host.path(DATA_DIR)]);
    run(&["gunzip", &host.path("data/fw-vars.fd.gz")]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_data_directory_of_format_1_is_the_same_machine() {
    let host = need!(host());
    unpack_data_directory(&host, "format-1");
    let spec = json!({
        "firmware": "uefi-4m",
        "useTpm": true,
        "maximumRam": "512Mi",
        // The NIC came later than the disk, so only the record puts it behind.
        "networks": [{"name": "lan", "user": {"restrict": true}}],
        "disks": [{"name": "system", "file": "system.raw", "size": "1Mi"}],
    });
    let boot = |revision: Option<u32>| {
        let revision = json!({"hardwareRevision": revision});
        host.write_spec(&guest_vm(merged(spec.clone(), revision)));
        let mut vm = host.boot();
        assert_eq!(vm.sh("show uuid"), "4a91408f-4558-42a8-824f-92753755d301");
        assert_eq!(vm.sh("tpm-nv read"), "sealed in format 1");
        assert_eq!(vm.sh("efi-variable read"), "set in format 1");
        assert_eq!(vm.sh("cat /sys/class/dmi/id/product_version"), "pc-q35-7.2");
        vm
    };

    let mut vm = boot(None);
    assert_eq!(vm.sh("show nics"), "08.0 52:b6:d0:58:4e:50 mtu=1500");
    assert_eq!(
        vm.sh("show disks"),
        "07.0 vda bytes=1048576 ro=0 serial=system"
    );
    assert_eq!(
        vm.sh("show pci | cut -d' ' -f2 | head -n9 | xargs"),
        "8086:29c0 1af4:1002 1af4:1003 1b36:000d 1af4:1005 1af4:1050 8086:293e 1af4:1001 1af4:1000"
    );
    vm.shut_down();

    let mut vm = boot(Some(2));
    assert_contains(&vm.sh("show nics"), ":00.0 52:b6:d0:58:4e:50 mtu=1500");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_data_directory_of_format_1_and_revision_0_is_the_same_machine() {
    let host = need!(host());
    unpack_data_directory(&host, "format-1-revision-0");
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&runner_config(
        json!({"firmware": "uefi", "useTpm": true, "network": [{"type": "user"}]}),
    ));
    let mut vm = host.boot();
    assert_eq!(vm.sh("show uuid"), "0c6f3b52-91d7-4e08-a5c4-7b2e8d1f6a93");
    assert_eq!(vm.sh("tpm-nv read"), "sealed in revision 0");
    assert_eq!(vm.sh("efi-variable read"), "set in revision 0");
    assert_eq!(vm.sh("cat /sys/class/dmi/id/product_version"), "pc-q35-7.0");
    assert_eq!(vm.sh("show nics"), "07.0 52:54:00:12:34:56 mtu=1500");
    assert_contains(&vm.sh("show disks"), "08.0 vda");
    // That release gave revision 0 no parallel port, which would be PNP0400.
    assert_eq!(
        vm.sh("cat /sys/bus/pnp/devices/*/id | xargs"),
        "PNP0501 PNP0303 PNP0f13 PNP0b00 PNP0c01"
    );
    vm.shut_down();
}

fn set_machine_type(host: &Host, name: &str) {
    let record = serde_json::from_slice(&host.read(RECORD)).unwrap();
    host.write(
        RECORD,
        merged(record, json!({"machineType": name})).to_string(),
    );
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_dropped_machine_type_gives_way_to_the_nearest() {
    // No QEMU has had this one.
    const DROPPED: &str = "pc-q35-6.9";
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    end(start_paused(&host, &[]));
    set_machine_type(&host, DROPPED);

    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = host.run_command();
    let mut vm = host.start(
        command
            .arg("--paused")
            .env("NOTIFY_SOCKET", host.path("notify")),
    );
    // systemd would take the end of the first attempt for the end of the unit.
    let mut notice = [0; 256];
    while !notice.starts_with(b"READY=1") {
        systemd.recv(&mut notice).unwrap();
        assert!(!notice.starts_with(b"STOPPING=1"));
    }
    let status = vm.wait_status("/state", "paused");
    assert_eq!(status["machineType"], "pc-q35-7.0");
    assert!(mentions(&status["warnings"], DROPPED), "{status}");
    end(vm);
    assert_contains(&String::from_utf8(host.read(RECORD)).unwrap(), "pc-q35-7.0");

    // A stop between the two attempts is not lost.
    set_machine_type(&host, DROPPED);
    let vm = host.start(host.run_command().arg("--paused"));
    vm.expect_log("unsupported machine type");
    wait_until("the first attempt to fail", || {
        let status = vm.status();
        status["pids"]["qemu"].is_null() || status["state"] == "paused"
    });
    end(vm);

    // One that the spec names is not replaced.
    let before = identity(&host);
    host.write_spec(&empty_vm(json!({"machineType": DROPPED})));
    host.run_to_end(&[]).assert_failure(3, &["machineType"]);
    assert_eq!(identity(&host), before);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_damaged_identity_is_never_replaced_silently() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"firmware": "uefi", "useTpm": true})));
    end(start_paused(&host, &[]));

    for (name, whole) in identity(&host) {
        for damaged in [&whole[..20], &[]] {
            host.write(name, damaged);
            host.run_to_end(&[])
                .assert_failure(3, &[name.trim_start_matches("data/")]);
            assert_eq!(host.read(name), damaged);
        }
        host.write(name, whole);
    }

    // As to a volume that is not mounted yet.
    for name in [UUID, RECORD, VARIABLES, TPM_STATE] {
        fs::rename(host.path(name), host.path("aside")).unwrap();
        std::os::unix::fs::symlink("nowhere", host.path(name)).unwrap();
        host.run_to_end(&[]).assert_failure(3, &[name]);
        fs::rename(host.path("aside"), host.path(name)).unwrap();
    }

    for (name, words) in [
        (UUID, "a new UUID"),
        (TPM_STATE, "a new TPM"),
        (VARIABLES, "fresh UEFI variables"),
        (RECORD, "no machine.json"),
    ] {
        fs::remove_file(host.path(name)).unwrap();
        let vm = start_paused(&host, &[]);
        assert!(mentions(&vm.status()["warnings"], words), "{name}");
        end(vm);
    }
}
