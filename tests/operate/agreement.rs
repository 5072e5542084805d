//! What `run` refuses, `doctor` reports, with the same exit code and the same remedy.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use crate::support::mounts::with_private_mounts;
use crate::support::*;
use crate::{diskless, start_paused};

const MODULES: &str = "/usr/lib/x86_64-linux-gnu/qemu";

/// `line` has the options for both commands, and before a `|` the program that starts them. An `@`
/// stands for the test's folder.
fn vmrunner(host: &Host, command: &str, line: &str) -> Finished {
    let (wrapper, options) = line.split_once('|').unwrap_or(("", line));
    let words = |text: &str| -> Vec<String> {
        let words = text.split_whitespace();
        words.map(|it| it.replace('@', &host.path(""))).collect()
    };
    Finished::of(
        Command::new("env")
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", host.path("home"))
            .env("TMPDIR", host.path("tmp"))
            .env("VMRUNNER_ACCEL", fixtures::accelerator())
            .env("VMRUNNER_DATA_DIR", host.path(DATA_DIR))
            .env("VMRUNNER_RUNTIME_DIR", host.path(RUNTIME_DIR))
            .args(words(wrapper))
            .args([&host.binary, command, "-c", &host.path(SPEC)])
            .args(words(options)),
    )
}

fn host() -> Result<Host, skip::Lack> {
    skip::program("swtpm")?;
    let host = Host::new()?;
    run(&["install", "-d", "-m1777", &host.path("tmp")]);
    Ok(host)
}

fn program(host: &Host, name: &str, script: &str) {
    // Written by another process, so that no child of ours has it open when it is run.
    host.write("script", format!("#!/bin/sh\n{script}\n"));
    run(&["install", &host.path("script"), &host.path(name)]);
}

#[track_caller]
fn assert_agree(host: &Host, vm: &Value, line: &str, code: i32, remedy: &str) {
    host.write_spec(&diskless(vm.clone()));
    let doctor = vmrunner(host, "doctor", line);
    let mut failures = doctor.stdout.lines().filter(|it| it.starts_with("FAIL"));
    assert!(
        doctor.code == code && failures.any(|it| it.contains(remedy)),
        "{vm} {line}: no {remedy:?} in {doctor:#?}"
    );
    let run = vmrunner(host, "run", line);
    assert!(
        run.code == code && run.stderr.contains(remedy),
        "{vm} {line}: no {remedy:?} in {run:#?}"
    );
}

#[test]
#[ignore = "needs QEMU and root"]
fn doctor_and_run_refuse_alike() {
    let host = need!(host());
    let _taken = TcpListener::bind("127.0.0.1:9100").unwrap();
    program(&host, "broken", "echo no libfoo.so >&2; exit 127");
    let old = "[ $1 = --version ] && exec echo version 5.2.0; echo q: -action: invalid option";
    program(&host, "old", &format!("{old}; exit 1"));
    let crash = "case $* in *-S*) kill -ABRT $$;; esac; exec qemu-system-x86_64 \"$@\"";
    program(&host, "crashing", crash);
    host.write("damaged/tpm2-00.permall", [1; 500]);
    host.write("locked/.lock/folder", "");

    let nic = |device: &str| json!({"networks": [{"user": {"device": device}}]});
    let extra = |line: &str| json!({"extraArgs": line.split(' ').collect::<Vec<_>>()});
    let (plain, tpm) = (json!({}), json!({"useTpm": true}));
    let spice = json!({"display": {"spice": {"port": 5901}}});
    let cd = json!({"disks": [{"cdrom": {"image": "http://127.0.0.1:9/a.iso"}}]});
    let no_cd = match fs::exists(format!("{MODULES}/block-curl.so")).unwrap() {
        true => "URL cannot be read",
        false => "install qemu-block-extra",
    };
    #[rustfmt::skip]
    let cases = [
        (&json!({"maximumRam": "8Gi"}), "prlimit --as=4000000000 |", "lower maximumRam"),
        // The guest's RAM fits this limit, but not together with QEMU.
        (&json!({"maximumRam": "2Gi"}), "prlimit --data=2200000000 | --accel tcg", "lower maximumRam"),
        (&json!({"cpuModel": "Pentium9"}), "", "set cpuModel to one that"),
        (&json!({"cpuModel": "qemu64,+warp"}), "", "mend the flags in cpuModel"),
        (&json!({"cpuModel": "Skylake-Server,enforce=on"}), "--accel tcg", "lacks features of cpuModel"),
        (&json!({"machineType": "pc-q35-99.0"}), "", "set machineType to one that"),
        (&nic("e100"), "", "set the network's `device` to a NIC"),
        (&nic("virtio-net,warp=9"), "", "lists a NIC's properties"),
        (&cd, "", no_cd),
        (&extra("-smp 1,maxcpus=9999"), "", "lower maximumCpus"),
        (&extra("-m 8G"), "prlimit --as=4000000000 |", "lower maximumRam"),
        (&plain, "--qemu @broken", "reinstall it"),
        (&plain, "--qemu @old", "install 7.2 or later"),
        (&tpm, "--swtpm @broken", "reinstall it"),
        (&tpm, "--swtpm true", "reinstall it"),
        (&tpm, "--data-dir @damaged", "restore tpm2-00.permall"),
        (&tpm, "--data-dir @locked", "not a regular file"),
        (&plain, "--listen 127.0.0.1:9100", "choose another address or port"),
        (&spice, "--listen 127.0.0.1:5901", "choose another port"),
        (&spice, "--gdb 5901", "choose another port"),
    ];
    for (vm, line, remedy) in cases {
        assert_agree(&host, vm, line, 3, remedy);
    }
    for arguments in [
        "-warp",
        "-machine warp=9",
        "-kernel /no/kernel",
        "-device flux",
    ] {
        assert_agree(&host, &extra(arguments), "", 1, "spec.vm.extraArgs");
    }
    assert_agree(
        &host,
        &plain,
        "-- -device edu,warp=9",
        1,
        "spec.vm.extraArgs",
    );
    assert_agree(&host, &plain, "--qemu @crashing", 1, "killed by SIGABRT");
    // Only the mode that never refuses would give this much.
    if fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap() != "1\n" {
        let vm = json!({"maximumRam": "900Gi"});
        assert_agree(&host, &vm, "--data-dir @unused", 3, "lower maximumRam");
        assert!(!host.exists("unused"));
    }

    with_private_mounts(|| {
        let uefi = json!({"firmware": "uefi"});
        for (vm, size) in [(&plain, "size=8k"), (&tpm, "size=16k"), (&uefi, "size=64k")] {
            run(&[
                "mount",
                "-t",
                "tmpfs",
                "-o",
                size,
                "-",
                &host.path(DATA_DIR),
            ]);
            assert_agree(&host, vm, "", 3, "make room on that volume");
        }
        run(&["mount", "-t", "tmpfs", "-", &host.path(DATA_DIR)]);
        for (module, vm, remedy) in [
            ("ui-spice-core", &spice, "qemu-system-modules-spice"),
            (
                "hw-display-virtio-vga",
                &plain,
                "qemu-device-display-virtio-vga",
            ),
        ] {
            run(&[
                "mount",
                "--bind",
                "/dev/null",
                &format!("{MODULES}/{module}.so"),
            ]);
            assert_agree(&host, vm, "", 3, remedy);
        }
    });

    host.write_spec(&diskless(json!({})));
    let _running = start_paused(&host, &[]);
    assert_agree(&host, &plain, "", 3, "running already");
    assert_agree(
        &host,
        &plain,
        "--data-dir @other",
        3,
        "another --runtime-dir",
    );
}

#[test]
#[ignore = "needs QEMU and root"]
fn doctor_and_run_agree_on_the_bridge_helper() {
    const HELPER: &str = "/usr/lib/qemu/qemu-bridge-helper";
    let mut host = need!(host());
    need!(fs::metadata(HELPER).map_err(|_| format!("needs {HELPER}")));
    host.network.add_bridge("br0", 1500);
    // The build folder may be closed to that user.
    run(&["install", &host.binary, &host.path("vmrunner")]);
    host.binary = host.path("vmrunner");
    run(&["chown", "65534", &host.path("")]);
    let vm = json!({"networks": [{"tap": {}}]});
    let user = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let line = |options: &str| format!("{user} {options} | --accel tcg");
    with_private_mounts(|| {
        let private = |name: &str| host.path(&format!("tmp/{name}"));
        run(&["mount", "-t", "tmpfs", "-", &private("")]);
        run(&["install", HELPER, &private("helper")]);
        run(&["mount", "--bind", &private("helper"), HELPER]);
        run(&[
            "install",
            "-D",
            "-m644",
            "/dev/null",
            &private("etc/qemu/bridge.conf"),
        ]);
        let layers = format!("lowerdir={}:/etc", private("etc"));
        run(&["mount", "-t", "overlay", "-o", &layers, "overlay", "/etc"]);
        run(&["mount", "--bind", &private("etc/qemu"), "/etc/qemu"]);

        assert_agree(&host, &vm, &line(""), 3, "must have `allow br0`");
        fs::write(private("etc/qemu/bridge.conf"), "allow br0\n").unwrap();
        assert_agree(&host, &vm, &line(""), 3, "must be setuid root");
        run(&["chmod", "u+s", &private("helper")]);
        assert_agree(&host, &vm, &line("--no-new-privs"), 3, "NoNewPrivileges");
        vmrunner(&host, "doctor", &line("")).success();
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_trial_passes_what_starts_and_touches_nothing() {
    let host = need!(host());
    let qemu10 = need!(fixtures::qemu10());
    host.network.add_bridge("br0", 9000);
    host.cd_image("cd.iso", "label");
    let vm = diskless(json!({
        "firmware": "secure",
        "useTpm": true,
        "disks": [{"file": "disk.qcow2", "size": "1Mi"}, {"cdrom": {"image": "cd.iso"}}],
        "networks": [{"tap": {}}, {"user": {"forwards": [{"hostPort": 0, "guestPort": 22}]}}],
        "display": {"spice": {"usbRedirects": 1}},
    }));
    host.write_spec(&merged(
        vm,
        json!({"spec": {"cloudInit": {"userData": {}}}}),
    ));
    let files = || {
        run(&[
            "find",
            &host.path(""),
            "-mindepth",
            "1",
            "!",
            "-name",
            "tmp",
            "-printf",
            "%p %C@\n",
        ])
    };
    let assert_passes = |line: &str| {
        let before = files();
        let report = vmrunner(&host, "doctor", line).success();
        assert_contains(&report, "QEMU has built this machine");
        assert_eq!(files(), before);
        host.assert_nothing_left();
        report
    };
    assert_passes("--run-as nobody --accel tcg");

    // The newer QEMU records a machine type that the older may lack, and that is no failure.
    let mut first = start_paused(&host, &["--qemu", &qemu10]);
    first.signal(Signal::SIGTERM);
    assert_eq!(first.wait_exit(), 0);
    assert!(!first.log().contains("deprecated"), "{}", first.log());
    assert_passes(&format!("--qemu {qemu10}"));
    let report = assert_passes(
        "-- -D @log -pidfile @pid -serial file:@serial -smbios type=1,serial=7 -device edu,addr=1e",
    );
    assert_contains(&report, "may write: -D, -pidfile, -serial, -device");
    let is_older = fixtures::system_qemu_major() < 10;
    assert_eq!(report.contains("lacks the VM's machine type"), is_older);
}
