//! The host runs out of room.

use std::fs::{self, File};
use std::io;

use crate::common::*;
use crate::support::mounts::with_private_mounts;
use crate::support::*;
use crate::{mount, wrapped};

fn resize(host: &Host, folder: &str, size: &str) {
    run(&[
        "mount",
        "-o",
        &format!("remount,size={size}"),
        &host.path(folder),
    ]);
}

fn fill(host: &Host, file: &str) {
    let mut filler = File::create(host.path(file)).unwrap();
    let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_first_start_without_room_is_refused_and_leaves_nothing_half_written() {
    let host = need!(host());
    let refused_for = |vm: Value, size: &str, file: &str| {
        host.write_spec(&empty_vm(vm));
        resize(&host, DATA_DIR, size);
        host.run_to_end(&[]).assert_failure(3, &[file, "make room"]);
        host.assert_nothing_left();
        assert!(!host.exists(file) && !host.exists(&format!("{file}.new")));
        identity(&host)
    };
    with_private_mounts(|| {
        // The lock file takes the first page, and the UUID the second.
        mount(&host, DATA_DIR, "tmpfs", "size=4k");
        refused_for(json!({}), "4k", UUID);
        let first = refused_for(json!({}), "8k", RECORD);
        // swtpm itself would carry on, with a TPM that is another one at the next start.
        refused_for(json!({"useTpm": true}), "12k", TPM_STATE);
        refused_for(
            json!({"useTpm": true, "firmware": "uefi-4m"}),
            "256k",
            VARIABLES,
        );

        resize(&host, DATA_DIR, "1m");
        assert_starts_as_the_same_machine(&host);
        assert_eq!(host.read(UUID), first[UUID]);
        assert!(host.exists(TPM_STATE));
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_waits_for_room_and_loses_no_write() {
    let host = need!(host());
    host.boot_directly();
    host.write_spec(&empty_vm(json!({"useTpm": true, "disks": [
        {"name": "raw-disk", "file": "data/disk.raw", "size": "2Mi"},
        {"name": "qcow2-disk", "file": "data/disk.qcow2", "size": "2Mi"},
    ]})));
    with_private_mounts(|| {
        mount(&host, DATA_DIR, "tmpfs", "size=8m");
        let mut vm = host.boot();
        vm.sh("tpm-nv write sealed && seq 100000 >/run/numbers");

        for (name, device) in [("raw-disk", "vda"), ("qcow2-disk", "vdb")] {
            fill(&host, "data/filler");
            vm.send_line(&format!(
                "dd if=/run/numbers of=/dev/{device} bs=64k conv=fsync; echo dd=$?"
            ));
            vm.wait_status_that("a pause that names the disk", |status| {
                let reason = status["stateReason"].to_string();
                status["state"] == "paused" && reason.contains("no space") && reason.contains(name)
            });
            fs::remove_file(host.path("data/filler")).unwrap();
            vm.expect("dd=");
            assert_eq!(vm.expect("\n"), "0");
            vm.wait_status("/state", "running");
        }

        // A TPM cannot wait. The guest is told, and the last state stays.
        fill(&host, "data/filler");
        let state = host.read(TPM_STATE);
        assert!(vm.try_sh("tpm-nv write lost").is_err());
        vm.expect_log("the TPM refuses all commands until the guest is reset");
        vm.shut_down();
        let lost_in_hex = "6c6f7374";
        let log = vm
            .log()
            .to_lowercase()
            .replace("swtpm:", "")
            .replace(' ', "");
        assert!(!log.contains(lost_in_hex), "{log}");
        assert!(host.read(TPM_STATE) == state);

        let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
        assert!(host.read("data/disk.raw").starts_with(numbers.as_bytes()));
        assert!(qcow2_content(&host, "data/disk.qcow2").starts_with(numbers.as_bytes()));
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn any_other_failed_write_waits_too_and_a_reset_ends_the_wait() {
    let host = need!(host());
    let disks = json!([{"name": "system", "file": "disk.raw", "size": "2Mi"}]);
    host.boot_directly();
    host.write_spec(&empty_vm(json!({"disks": disks})));
    let mut vm = host.start(&mut wrapped(
        &["env", "--ignore-signal=XFSZ"],
        &host.run_command(),
    ));
    vm.wait_ready();
    // Like a quota, a limit on a file's size gives another error than ENOSPC.
    let qemu = process_named(&host, QEMU).to_string();
    let limit = |bytes| run(&["prlimit", "--pid", &qemu, &format!("--fsize={bytes}:")]);
    let write_past_the_limit = |vm: &mut Runner| {
        limit("4096");
        vm.send_line("echo kept | dd of=/dev/vda bs=1M seek=1 conv=fsync; echo dd=$?");
        vm.wait_status_that("a pause that names the disk", |status| {
            let reason = status["stateReason"].to_string();
            reason.contains("quota") && reason.contains("disk system")
        });
    };

    write_past_the_limit(&mut vm);
    limit("unlimited");
    vm.expect("dd=");
    assert_eq!(vm.expect("\n"), "0");
    assert!(host.read("disk.raw")[1 << 20..].starts_with(b"kept"));

    write_past_the_limit(&mut vm);
    vm.client(&["reset"]).success();
    vm.wait_ready();
    vm.shut_down();
}
