//! A state that must not be resumed is exit 3, and is left as it is.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::common::*;
use crate::support::*;
use crate::{names, offered, resume, save, switch_off};

/// With the time of its last change, but for the lock, whose content is a courtesy.
fn files(host: &Host) -> BTreeMap<String, String> {
    let script = "find data disks -type f ! -name runner.lock -exec stat -c '%n %s %y' {} +";
    let listing = run(&["sh", "-c", &format!("cd {}; {script}", host.path(""))]);
    let entries = listing.lines().filter_map(|line| line.split_once(' '));
    entries
        .map(|(name, rest)| (name.into(), rest.into()))
        .collect()
}

#[track_caller]
fn assert_refused(host: &Host, options: &[&str], words: &[&str]) -> String {
    let before = files(host);
    let refusal = host.run_to_end(options);
    refusal.assert_failure(3, words);
    assert_eq!(files(host), before);
    host.assert_nothing_left();
    offered(&refusal, "--discard-saved")
}

/// Doing it again undoes it.
fn flip(path: &str, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (mut byte, time) = ([0], file.metadata().unwrap().modified().unwrap());
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    file.set_modified(time).unwrap();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_state_that_is_damaged_or_outdated_is_refused_untouched() {
    let host = need!(host());
    for name in ["disks/a.raw", "disks/base.raw", "disks/extra", "device"] {
        host.write(name, vec![0; 1 << 20]);
    }
    let (raw, base) = (host.path("disks/a.raw"), host.path("disks/base.raw"));
    run(&[
        "qemu-img",
        "create",
        "-fqcow2",
        "-Fraw",
        "-b",
        &base,
        &host.path("disks/b.qcow2"),
    ]);
    let device = need!(mounts::LoopDevice::on(&host.path("device")));
    let extra = host.path("disks/extra");
    let drive = format!("file={extra},format=raw,if=virtio");
    let spec = |folder: &str| {
        let file =
            |name: &str, file: &str| json!({"name": name, "file": format!("{folder}/{file}")});
        let disks = json!([file("a", "a.raw"), file("b", "b.qcow2"), {"hostDevice": device.path}]);
        empty_vm(
            json!({"firmware": "uefi", "useTpm": true, "disks": disks, "extraArgs": ["-drive", drive]}),
        )
    };
    host.write_spec(&spec("disks"));
    save(start_paused(&host, &[]));
    let [description, stream] =
        [0, 1].map(|it| host.path(&format!("data/saved/{}", names(&host, "data/saved")[it])));
    let length = fs::metadata(&stream).unwrap().len();
    let doctor = || {
        let places = ["-c", &host.path(SPEC), "--data-dir", &host.path(DATA_DIR)];
        Finished::of(host.vmrunner().arg("doctor").args(places))
    };
    assert_contains(&doctor().success(), "is whole");

    // QEMU chokes on the first, and would load the second.
    let variables = host.path(VARIABLES);
    for (file, offset, cause) in [
        (&stream, 0, "checksum"),
        (&stream, length / 2, "checksum"),
        (&description, 30, "damaged"),
        (&raw, 9, "a.raw (spec.vm.disks[0].file) has changed"),
        (&base, 9, "its backing file has other content"),
        (&extra, 9, "extra (QEMU's extra arguments) has changed"),
        (&variables, 9000, "fw-vars.fd has changed"),
    ] {
        flip(file, offset);
        assert_refused(&host, &[], &[cause]);
        assert_contains(&doctor().stdout, cause);
        flip(file, offset);
    }
    assert_refused(
        &host,
        &["--", "-cpu", "max,-popcnt"],
        &["CPU features", "popcnt"],
    );
    fs::rename(host.path("data/saved"), host.path("moved")).unwrap();
    assert_refused(&host, &[], &["is missing", "--save-dir"]);
    let moved = ["--save-dir", &host.path("moved")];
    end(start_paused(&host, &["--ephemeral", moved[0], moved[1]]));

    // Disks may be moved too, with their times.
    run(&["cp", "-a", &host.path("disks"), &host.path("copies")]);
    host.write_spec(&spec("copies"));
    let vm = resume(&host, &[moved[0], moved[1], "--discard-saved", "another"]);
    assert_eq!(vm.status()["restartRequired"], json!([]));
    assert_contains(
        &vm.client(&["qmp", "query-block"]).success(),
        "copies/a.raw",
    );
    save(vm);

    // The same bytes again, which only the host's count of writes shows.
    run(&[
        "dd",
        "if=/dev/zero",
        &format!("of={}", device.path),
        "count=8",
        "conv=fsync",
    ]);
    assert_refused(&host, &[], &["was written to"]);
    run(&["touch", &host.path("copies/a.raw")]);
    let id = assert_refused(&host, &[], &["was modified"]);
    let vm = start_paused(&host, &["--discard-saved", &id]);
    assert_eq!(vm.status()["started"], "cold");
    wait_until("the state to go", || names(&host, "data/saved").is_empty());
    end(vm);
    assert_contains(
        &String::from_utf8(host.read(RECORD)).unwrap(),
        "\"format\": 1",
    );
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_state_waits_for_a_qemu_that_has_its_machine_type() {
    let host = need!(Host::for_waiting());
    let qemu10 = need!(fixtures::qemu10());
    need!(
        (fixtures::system_qemu_major() < 10)
            .then_some(())
            .ok_or("needs an older QEMU")
    );
    host.write("disks/none", "");
    host.write_spec(&empty_vm(json!({})));
    save(start_paused(&host, &["--qemu", &qemu10]));
    assert_refused(&host, &[], &["machine type"]);
    switch_off(resume(&host, &["--qemu", &qemu10]));
}

#[test]
#[ignore = "needs QEMU and root"]
fn another_hosts_record_outweighs_a_free_lock_until_that_holder_is_declared_dead() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({})));
    let crash = |options: &[&str]| {
        start_paused(&host, options).signal(Signal::SIGKILL);
        wait_nothing_left(&host);
    };
    // Without a record, and with one of the same host, a start goes ahead.
    crash(&["--node-name", "b"]);
    crash(&["--node-name", "a", "--take-over"]);
    crash(&["--node-name", "a", "--on-termination", "handover"]);
    let mut id = String::new();
    for option in ["--take-over", "--paused", "--holder-is-dead=another"] {
        let refusal = host.run_to_end(&["--node-name", "b", option]);
        refusal.assert_failure(3, &["host a", "may still be running"]);
        id = offered(&refusal, "--holder-is-dead");
    }
    let dead = ["--take-over", "--holder-is-dead", &id];
    crash(&[&dead[..], &["--node-name", "b"]].concat());
    let refusal = host.run_to_end(&[&dead[..], &["--node-name", "a"]].concat());
    refusal.assert_failure(3, &["host b"]);
    end(start_paused(&host, &["--node-name", "b", "--take-over"]));
    end(start_paused(&host, &["--node-name", "a"]));
}
