//! `doctor`

use std::fs;
use std::net::TcpListener;

use crate::support::{
    BOOT_DISK, DATA_DIR, Finished, Host, RUNTIME_DIR, SPEC, assert_contains, json, manifest, need,
    run, skip,
};
use crate::{ask, diskless};

/// The texts of the lines with this mark and subject. Every line must have both.
#[track_caller]
fn lines(report: &Finished, mark: &str, subject: &str) -> String {
    let mut found = String::new();
    for line in report.stdout.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        assert!(
            words.len() > 2 && ["ok", "warn", "FAIL"].contains(&words[0]),
            "{line:?}"
        );
        if words[..2] == [mark, subject] {
            found += line;
        }
    }
    assert!(
        !found.is_empty(),
        "no `{mark} {subject}` in:\n{}",
        report.stdout
    );
    found
}

#[test]
#[ignore = "runs QEMU and swtpm"]
fn each_need_of_a_spec_has_a_line_and_each_failure_a_remedy() {
    need!(skip::program("swtpm"));
    let host = need!(Host::new());
    host.write_spec(&manifest(json!({
        "firmware": "uefi",
        "useTpm": true,
        "networks": [{"tap": {"bridge": "br-lan"}}],
        "display": {"spice": {"port": 5901}},
    })));
    let doctor = |options: &[&str]| {
        let mut command = host.client(&["doctor", "-c", &host.path(SPEC)]);
        Finished::of(
            command
                .args(["--data-dir", &host.path(DATA_DIR)])
                .args(options),
        )
    };

    host.network.add_bridge("br-other", 1500);
    let taken = TcpListener::bind("127.0.0.1:5901").unwrap();
    let lacking = doctor(&["--swtpm", "/no/swtpm", "--firmware-dir", &host.path("none")]);
    assert_eq!(lacking.code, 3);
    for (subject, remedy) in [
        ("swtpm", "install"),
        ("firmware", "ovmf"),
        ("bridge", "this host has: br-other"),
        ("disk", BOOT_DISK),
        ("port", "choose another port"),
    ] {
        assert_contains(&lines(&lacking, "FAIL", subject), remedy);
    }

    drop(taken);
    host.network.add_bridge("br-lan", 9000);
    host.bootable_disk(BOOT_DISK, "");
    let ready = doctor(&["--accel", "tcg"]);
    for subject in "qemu modules swtpm kvm data runtime firmware tun bridge port start".split(' ') {
        lines(&ready, "ok", subject);
    }
    assert_contains(&lines(&ready, "ok", "modules"), "spice");
    assert_contains(&ready.stdout, "  memory  ");
    assert_contains(&ready.stdout, BOOT_DISK);
    ready.success();
    assert!(!host.exists(DATA_DIR) && !host.exists(RUNTIME_DIR));

    // Without a spec, what only some VMs need is a warning.
    let general = Finished::of(host.vmrunner().args(["doctor", "--swtpm", "/no/swtpm"]));
    lines(&general, "ok", "qemu");
    assert_contains(&lines(&general, "warn", "swtpm"), "useTpm");
    general.success();
}

#[test]
fn a_qemu_that_will_not_do_is_exit_3() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let (spec, qemu, data, runtime) = (path(SPEC), path("qemu"), path("data"), path("run"));
    fs::write(
        &spec,
        diskless(json!({"display": {"spice": {}}})).to_string(),
    )
    .unwrap();
    let doctor = || {
        let directories = ["--data-dir", &data, "--runtime-dir", &runtime];
        let report = ask(&[&["doctor", "-c", &spec, "--qemu", &qemu], &directories[..]].concat());
        report.assert_failure(3, &["could not start"]);
        report
    };
    assert_contains(&lines(&doctor(), "FAIL", "qemu"), "qemu-system-x86");
    for (script, subject, remedy) in [
        (
            "echo QEMU emulator version 6.2.0",
            "qemu",
            "install 7.2 or later",
        ),
        (
            "echo no libfoo.so >&2; exit 127",
            "qemu",
            "no libfoo.so; reinstall it",
        ),
        (
            "echo QEMU emulator version 10.0.2",
            "modules",
            "qemu-system-modules-spice",
        ),
    ] {
        // Written by another process, so that no child of ours has it open when it is run.
        fs::write(path("draft"), format!("#!/bin/sh\n{script}\n")).unwrap();
        run(&["install", &path("draft"), &qemu]);
        assert_contains(&lines(&doctor(), "FAIL", subject), remedy);
    }
}
