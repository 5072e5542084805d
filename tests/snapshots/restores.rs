//! A restore changes nothing until it has checked everything, and can be killed.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::common::*;
use crate::support::*;
use crate::*;

const VM: [&str; 3] = [DATA_DIR, "a.qcow2", "b.raw"];

fn spec(folder: &str, more: Value) -> Value {
    let disks =
        ["a.qcow2", "b.raw"].map(|it| json!({"file": format!("{folder}{it}"), "size": "4Mi"}));
    let vm =
        json!({"firmware": "uefi", "useTpm": true, "disks": disks, "networks": [{"user": {}}]});
    empty_vm(merged(vm, more))
}

fn fill(host: &Host, byte: u8) {
    VM[1..]
        .iter()
        .for_each(|disk| scribble(host, disk, byte, "0 2M"));
}

/// A stopped VM whose disks have twos, and the snapshot `old` in which they have ones.
fn prepared() -> Result<Host, skip::Lack> {
    skip::program("swtpm")?;
    let host = Host::for_waiting()?;
    host.write_spec(&spec("", json!({})));
    end(start_paused(&host, &[]));
    fill(&host, 1);
    snapshot(&host, &["old"]).success();
    fill(&host, 2);
    Ok(host)
}

#[test]
#[ignore = "needs QEMU and root"]
fn what_is_wrong_is_named_and_nothing_changes() {
    let host = need!(prepared());
    let before = fingerprint(&host, &VM);
    restore(&host, &["old"])
        .assert_failure(2, &["--replace", "a.qcow2", "b.raw", "tpm2-00.permall"]);
    restore(&host, &["nowhere", "--replace"]).assert_failure(3, &["nowhere"]);
    let spoiled = |name: &str, spoil: &dyn Fn(&str), words: &[&str]| {
        let _ = fs::remove_dir_all(host.path("bad"));
        run(&["cp", "-r", &host.path("old"), &host.path("bad")]);
        spoil(&host.path(&format!("bad/{name}")));
        restore(&host, &["bad", "--replace"]).assert_failure(3, &[&[name], words].concat());
    };
    let open = |path: &str| fs::File::options().write(true).open(path).unwrap();
    let flip = |path: &str| {
        let middle = fs::metadata(path).unwrap().len() / 2;
        open(path).write_all_at(b"\x7f", middle).unwrap();
    };
    spoiled(
        "snapshot.json",
        &|it| fs::remove_file(it).unwrap(),
        &["incomplete"],
    );
    spoiled(
        "snapshot.json",
        &|it| fs::write(it, "{\"format\": 9}").unwrap(),
        &["newer"],
    );
    spoiled(
        "disk1.qcow2",
        &|it| fs::remove_file(it).unwrap(),
        &["damaged"],
    );
    spoiled(
        "disk0.qcow2",
        &|it| open(it).set_len(1 << 20).unwrap(),
        &["bytes"],
    );
    for name in [
        "disk1.qcow2",
        "hardware.json",
        "identity/tpm2-00.permall",
        "identity/fw-vars.fd",
    ] {
        spoiled(name, &flip, &["checksum"]);
    }

    host.write_spec(&spec("", json!({"disks": [{"file": "a.qcow2"}]})));
    restore(&host, &["old", "--replace"]).assert_failure(2, &["no writable disk", "b.raw"]);
    host.write_spec(&spec(
        "",
        json!({"disks": [{"file": "a.qcow2"}, {"file": "unrelated.raw"}]}),
    ));
    restore(&host, &["old", "--replace"]).assert_failure(2, &["no writable disk", "b.raw"]);
    host.write_spec(&spec(
        "",
        json!({"disks": [{"file": "old/disk0.qcow2"}, {"file": "c.raw"}]}),
    ));
    restore(&host, &["old", "--replace"]).assert_failure(2, &["part of the snapshot"]);

    host.write_spec(&spec("", json!({})));
    let mut other = command(
        &host,
        &[
            "run",
            "--paused",
            "--accel",
            "tcg",
            "-c",
            SPEC,
            "--data-dir",
            "other",
        ],
    );
    let mut other = host.start(other.args(["--runtime-dir", RUNTIME_DIR]));
    other.wait_status("/state", "paused");
    restore(&host, &["old", "--replace"]).assert_failure(3, &["in use"]);
    snapshot(&host, &["x"]).assert_failure(1, &["data directory", "other"]);
    end(other);
    snapshot(&host, &["x", "--base", "nowhere"]).assert_failure(3, &["nowhere"]);
    assert_eq!(
        fingerprint(&host, &[DATA_DIR, "b.raw"]),
        before.split_once('\n').unwrap().1
    );
    assert_eq!(qcow2_content(&host, "a.qcow2")[0], 2);
    snapshot(&host, &["x", "--memory"]).assert_failure(1, &["not running"]);
    assert!(!host.exists("x"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn with_little_room_a_disk_is_overwritten_in_place_and_with_less_not_at_all() {
    let host = need!(prepared());
    host.write_spec(&spec("small/", json!({})));
    host.write("small/.keep", "");
    mounts::with_private_mounts(|| {
        let volume = host.path("small");
        run(&["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", &volume]);
        let before = fingerprint(&host, &[DATA_DIR]);
        restore(&host, &["old", "--replace"]).assert_failure(3, &["too little room", "b.raw"]);
        assert_eq!(fingerprint(&host, &[DATA_DIR, "small"]), before);
        run(&["mount", "-o", "remount,size=5m", &volume]);
        for _ in 0..2 {
            restore(&host, &["old", "--replace"]).success();
            assert_eq!(
                (
                    qcow2_content(&host, "small/a.qcow2")[0],
                    host.read("small/b.raw")[0]
                ),
                (1, 1)
            );
            scribble(&host, "small/b.raw", 3, "0 1k");
        }
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn as_new_makes_another_machine_and_needs_no_replace_where_nothing_is() {
    let host = need!(prepared());
    let mac = |host: &Host, words: &[&str]| {
        let plan = Finished::of(&mut command(host, &[&["plan"], words].concat())).success();
        plan.split_once("mac=").unwrap().1[..17].to_owned()
    };
    let place = ["-c", "clone.json", "--data-dir", "clone"];
    let clone = |words: &[&str]| {
        Finished::of(&mut command(
            &host,
            &[&["restore", "old"], words, &place].concat(),
        ))
    };
    let uuid = String::from_utf8(host.read(UUID)).unwrap();
    host.write(
        "clone.json",
        spec("new-", json!({"machineUuid": uuid.trim()})).to_string(),
    );
    clone(&["--as-new"]).assert_failure(2, &["machineUuid"]);
    assert!(!host.exists("clone"));
    host.write("clone.json", spec("new-", json!({})).to_string());
    clone(&[]).success();
    let own = mac(&host, &["-c", SPEC, "--data-dir", DATA_DIR]);
    assert_eq!(
        (mac(&host, &place), host.read("clone/tpm2-00.permall")),
        (own.clone(), host.read(TPM_STATE))
    );
    clone(&["--as-new", "--replace"]).success();
    assert_ne!(mac(&host, &place), own);
    assert_ne!(host.read("clone/uuid.txt"), uuid.as_bytes());
    assert!(!host.exists("clone/tpm2-00.permall"));
    assert_eq!(host.read("new-b.raw")[0], 1);

    // `rm` takes what a restore has made, but not a user's file that one has replaced.
    let listed = |data_dir| {
        let end = Finished::of(host.vmrunner().args([
            "rm",
            "--disks",
            "--data-dir",
            &host.path(data_dir),
        ]));
        assert_eq!(end.code, 2);
        let all = end.stdout + &end.stderr;
        all.split("This stays:").next().unwrap().to_owned()
    };
    assert_contains(&listed("clone"), "new-b.raw");
    host.write("b.raw", host.read("b.raw"));
    restore(&host, &["old", "--replace"]).success();
    assert!(!listed(DATA_DIR).contains("b.raw"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kill_before_any_change_leaves_the_old_vm_the_new_one_or_one_that_refuses_to_start() {
    need!(skip::program("strace"));
    let host = need!(prepared());
    let state = || {
        let identity = [UUID, TPM_STATE, VARIABLES].map(|it| host.read(it));
        (
            qcow2_content(&host, "a.qcow2"),
            host.read("b.raw"),
            identity,
        )
    };
    let mut seen = std::collections::BTreeSet::new();
    restore(&host, &["old", "--replace"]).success();
    let new = state();
    for calls in ["rename,renameat,renameat2", "fsync"] {
        for count in 1.. {
            fill(&host, 2);
            host.write(UUID, format!("{}\n", uuid::Uuid::new_v4()));
            [TPM_STATE, VARIABLES].iter().for_each(|it| {
                host.write(
                    it,
                    Vec::from_iter(host.read(it).iter().map(|byte| byte ^ 1)),
                )
            });
            let old = state();
            let injection = format!("inject={calls}:signal=KILL:when={count}");
            let mut strace = std::process::Command::new("strace");
            strace.args([
                "-f",
                "-b",
                "execve",
                "-o",
                "/dev/null",
                "-e",
                &injection,
                fixtures::VMRUNNER,
            ]);
            strace.args([
                "restore",
                "old",
                "--replace",
                "-c",
                SPEC,
                "--data-dir",
                DATA_DIR,
            ]);
            if Finished::of(strace.current_dir(host.path(""))).code == 0 {
                break;
            }
            if String::from_utf8_lossy(&host.read(RECORD)).contains("restoring") {
                host.run_to_end(&[])
                    .assert_failure(3, &["has not finished", "vmrunner restore"]);
                snapshot(&host, &["half"]).assert_failure(3, &["has not finished"]);
                seen.insert("refusing");
            } else {
                assert!(state() == old || state() == new, "at {calls} {count}");
                seen.insert(if state() == old { "old" } else { "new" });
            }
            restore(&host, &["old", "--replace"]).success();
            assert!(state() == new);
        }
    }
    assert_eq!(seen.len(), 3, "{seen:?}");
    assert!(!fingerprint(&host, &["."]).contains(".partial"));
    end(start_paused(&host, &[]));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_backup_is_never_of_a_throwaway_run_or_of_an_empty_data_directory() {
    let host = need!(prepared());
    let by_spec = |words: &[&str]| {
        Finished::of(command(&host, &["snapshot", "-c", "lasting.json"]).args(words))
    };
    host.write(
        "lasting.json",
        merged(
            spec("", json!({})),
            json!({"metadata": {"name": "backed-up"}}),
        )
        .to_string(),
    );
    host.write("unmounted/.keep", "");
    by_spec(&["none", "--data-dir", "unmounted"]).assert_failure(1, &["none in", "--data-dir"]);
    let words = [
        "run",
        "--paused",
        "--ephemeral",
        "--accel",
        "tcg",
        "-c",
        "lasting.json",
        "--runtime-dir",
        RUNTIME_DIR,
    ];
    let mut throwaway = host.start(&mut command(&host, &words));
    let uuid = throwaway.wait_status("/state", "paused")["uuid"].clone();
    by_spec(&["copy"]).success();
    assert_eq!(
        host.read("copy/identity/uuid.txt").trim_ascii(),
        uuid.as_str().unwrap().as_bytes()
    );
    by_spec(&["backup", "--data-dir", DATA_DIR]).assert_failure(3, &["in use"]);
    end(throwaway);
    by_spec(&["backup", "--data-dir", DATA_DIR]).success();
    assert_eq!(host.read("backup/identity/uuid.txt"), host.read(UUID));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_is_resumed_at_other_paths_but_only_with_its_read_only_disk() {
    let host = need!(host());
    let spec = |file: &str| {
        empty_vm(
            json!({"disks": [{"file": file, "size": "1Mi"}, {"file": "tools.raw", "readOnly": true}]}),
        )
    };
    host.write("tools.raw", [1; 4096]);
    host.write_spec(&spec("a.raw"));
    let mut vm = host.start(&mut host.run_command());
    vm.wait_status("/state", "running");
    snapshot(&host, &["whole", "--memory"]).success();
    vm.client(&["stop", "--force"]).success();

    // The VM has got a TPM since.
    host.write(TPM_STATE, "keys");
    let before = fingerprint(&host, &[DATA_DIR, "a.raw"]);
    fs::remove_file(host.path("tools.raw")).unwrap();
    restore(&host, &["whole", "--replace"]).assert_failure(3, &["tools.raw"]);
    host.write("tools.raw", [2; 4096]);
    restore(&host, &["whole", "--replace"]).assert_failure(3, &["tools.raw", "has changed"]);
    Finished::of(&mut copies::copy_command(
        &host,
        "whole",
        RUNTIME_DIR,
        &["-c", SPEC],
    ))
    .assert_failure(3, &["has changed"]);
    assert_eq!(fingerprint(&host, &[DATA_DIR, "a.raw"]), before);

    host.write("tools.raw", [1; 4096]);
    host.write_spec(&spec("moved.raw"));
    restore(&host, &["whole", "--replace"])
        .assert_failure(0, &["is now", "moved.raw", "keeps the one"]);
    assert_eq!(host.read(TPM_STATE), b"keys");
    let mut vm = host.start(&mut host.run_command());
    let status = vm.wait_status("/state", "running");
    assert_eq!(
        (&status["started"], &status["pending"]),
        (&json!("resumed"), &json!([]))
    );
    assert_eq!(status["devices"].as_array().unwrap().len(), 2, "{status}");
    vm.client(&["stop", "--force"]).success();
}
