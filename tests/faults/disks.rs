//! Disks that QEMU could not use, and hosts that lack a speed-up for them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::process::Command;

use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::common::*;
use crate::support::mounts::{LoopDevice, with_private_mounts};
use crate::support::*;

fn command(host: &Host, name: &str) -> Command {
    let mut command = host.vmrunner();
    command.args([name, "--accel", "tcg", "-c", &host.path(SPEC)]);
    command.args(["--runtime-dir", &host.path(RUNTIME_DIR)]);
    command.env("TMPDIR", host.path(""));
    command
}

/// Both are exit 3, with the same line, which holds `words`.
#[track_caller]
fn assert_both_refuse_with(
    host: &Host,
    disks: Value,
    set_up: impl Fn(&mut Command),
    words: &[&str],
) {
    host.write_spec(&empty_vm(json!({"disks": disks})));
    let [doctor, run] = ["doctor", "run"].map(|name| {
        let mut command = command(host, name);
        set_up(&mut command);
        if command.get_args().all(|it| it != "--ephemeral") {
            command.args(["--data-dir", &host.path(DATA_DIR)]);
        }
        command
    });
    let finish = |mut command| Finished::of(&mut command);
    let doctor = finish(doctor);
    doctor.assert_failure(3, &[]);
    let line = doctor
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix("FAIL  disk"));
    let run = finish(run);
    run.assert_failure(3, &[line.unwrap().trim()]);
    run.assert_failure(3, words);
    assert!(!host.exists(DATA_DIR));
}

#[track_caller]
fn assert_both_refuse(host: &Host, disks: Value, words: &[&str]) {
    assert_both_refuse_with(host, disks, |_| {}, words);
}

fn qcow2(host: &Host, name: &str, options: &str) {
    let create = ["qemu-img", "create", "-u", "-f", "qcow2", "-o", options];
    run(&[&create[..], &[&host.path(name), "1M"]].concat());
}

fn patch(host: &Host, name: &str, at: u64, byte: u8) {
    let file = File::options().write(true).open(host.path(name)).unwrap();
    file.write_all_at(&[byte], at).unwrap();
}

#[track_caller]
fn assert_starts(host: &Host, disks: Value) -> Value {
    host.write_spec(&empty_vm(json!({"disks": disks})));
    let vm = start_paused(host, &[]);
    let status = vm.status();
    end(vm);
    fs::remove_dir_all(host.path(DATA_DIR)).unwrap();
    status["warnings"].clone()
}

#[test]
#[ignore = "needs QEMU and root"]
fn doctor_and_run_follow_the_whole_chain_of_an_image() {
    let host = need!(Host::for_waiting());
    let top = || json!([{"file": "top.qcow2"}]);
    fs::create_dir(host.path("sub")).unwrap();
    qcow2(
        &host,
        "top.qcow2",
        "backing_file=sub/middle,backing_fmt=qcow2",
    );
    assert_both_refuse(
        &host,
        top(),
        &["sub/middle", "No such file", "qemu-img rebase"],
    );
    host.write("sub/middle", [0; 512]);
    assert_both_refuse(&host, top(), &["sub/middle", "no sound qcow2"]);
    qcow2(
        &host,
        "sub/middle",
        "backing_file=../top.qcow2,backing_fmt=qcow2",
    );
    assert_both_refuse(&host, top(), &["in a circle"]);
    qcow2(&host, "sub/middle", "backing_file=base,backing_fmt=raw");
    assert_both_refuse(
        &host,
        top(),
        &["sub/middle needs the backing file", "sub/base"],
    );

    // Another disk may make it. A raw file names no other, whatever a guest wrote to it.
    let base = json!({"file": "sub/base", "size": "1Mi", "readOnly": true});
    assert_starts(&host, json!([{"file": "top.qcow2"}, base]));
    qcow2(&host, "sub/base", "backing_file=absent,backing_fmt=raw");
    assert_starts(&host, top());

    let written = json!([{"file": "top.qcow2"}, {"file": "sub/base"}]);
    assert_both_refuse(&host, written, &["is written to as spec.vm.disks[1]"]);
    fs::set_permissions(host.path("sub/base"), Permissions::from_mode(0o600)).unwrap();
    let as_nobody = |command: &mut Command| _ = command.args(["--run-as", "nobody"]);
    assert_both_refuse_with(&host, top(), as_nobody, &["sub/base", "user `nobody`"]);
    fs::set_permissions(host.path("sub"), Permissions::from_mode(0o700)).unwrap();
    let new = json!([{"file": "sub/new", "size": "1Mi"}]);
    assert_both_refuse_with(&host, new, as_nobody, &["could not reach"]);

    qcow2(
        &host,
        "top.qcow2",
        &format!("data_file={}", host.path("payload")),
    );
    assert_starts(&host, top());
    fs::remove_file(host.path("payload")).unwrap();
    assert_both_refuse(&host, top(), &["data file", "payload"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn doctor_and_run_refuse_an_image_that_qemu_would() {
    let host = need!(Host::for_waiting());
    for (at, byte, words) in [
        (0, 0, "`format: raw`"),
        (23, 40, "header is damaged"),
        (35, 1, "is encrypted"),
        (79, 2, "qemu-img check -r all"),
    ] {
        qcow2(&host, "a.qcow2", "compat=1.1");
        patch(&host, "a.qcow2", at, byte);
        assert_both_refuse(&host, json!([{"file": "a.qcow2"}]), &[words]);
    }
    let read_only = assert_starts(&host, json!([{"file": "a.qcow2", "readOnly": true}]));
    assert!(mentions(&read_only, "corrupt"));

    host.write("a.raw", [0; 4096]);
    fs::hard_link(host.path("a.raw"), host.path("link")).unwrap();
    symlink(".", host.path("here")).unwrap();
    let new = |file| json!({"file": file, "size": "1Mi"});
    let reader = |file| json!({"file": file, "readOnly": true});
    for disks in [
        json!([{"file": "a.raw"}, {"file": "link"}]),
        json!([reader("link"), {"file": "a.raw"}]),
        json!([{"file": "a.raw"}, {"cdrom": {"image": "link"}}]),
        json!([new("new"), new("here/new")]),
    ] {
        assert_both_refuse(&host, disks, &["the same file as spec.vm.disks["]);
    }
    assert_starts(&host, json!([reader("a.raw"), reader("link")]));

    need!(skip::program("losetup"));
    let path = run(&[
        "losetup",
        "--find",
        "--show",
        "--read-only",
        &host.path("a.raw"),
    ]);
    let device = LoopDevice { path };
    assert_both_refuse(&host, json!([{"hostDevice": device.path}]), &["readOnly"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn doctor_and_run_know_what_making_a_disk_needs() {
    let host = need!(Host::for_waiting());
    host.write("a.raw", [0; 4096]);
    qcow2(&host, "a.qcow2", "compat=1.1");
    let qemu = run(&["sh", "-c", "command -v qemu-system-x86_64"]);
    for (disk, options) in [
        (json!({"file": "new.qcow2", "size": "1Mi"}), &[][..]),
        (json!({"file": "a.qcow2", "size": "2Mi"}), &[]),
        (json!({"file": "new", "source": "a.qcow2"}), &[]),
        (
            json!({"file": "new", "source": "http://127.0.0.1:1/a.qcow2?b"}),
            &[],
        ),
        (json!({"file": "a.raw"}), &["--ephemeral"]),
    ] {
        let without = |command: &mut Command| {
            command
                .args(["--qemu", &qemu])
                .args(options)
                .env("PATH", host.path("absent"));
        };
        assert_both_refuse_with(&host, json!([disk]), without, &["needs qemu-img"]);
    }

    let from = |source| json!([{"file": "small/disk", "source": source}]);
    host.write("zeros", vec![0; 2 << 20]);
    host.write("ones", vec![1; 2 << 20]);
    assert_both_refuse(&host, from("ones"), &["create that folder"]);
    with_private_mounts(|| {
        crate::mount(&host, "small", "tmpfs", "size=1m");
        assert_both_refuse(&host, from("ones"), &["1Mi free", "no room for its source"]);
        assert_starts(&host, from("zeros"));
        fs::remove_file(host.path("small/disk")).unwrap();

        fs::write(host.path("small/filler"), vec![1; 1 << 20]).unwrap();
        let empty = || json!([{"file": "small/disk", "size": "1Mi"}]);
        assert_both_refuse(&host, empty(), &["no room to make it"]);
        // As a killed download leaves it.
        fs::create_dir(host.path("small/.disk.partial")).unwrap();
        fs::rename(
            host.path("small/filler"),
            host.path("small/.disk.partial/download"),
        )
        .unwrap();
        assert_starts(&host, empty());
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn without_native_aio_the_disks_use_threads() {
    let host = need!(Host::for_waiting());
    host.write("backing", vec![0; 1 << 20]);
    let device = need!(LoopDevice::on(&host.path("backing")));
    host.write_spec(&empty_vm(json!({"disks": [{"hostDevice": device.path}]})));
    let assert_native = |is_native: bool| {
        let vm = start_paused(&host, &[]);
        let warnings = &vm.status()["warnings"];
        assert_eq!(mentions(warnings, "use threads"), !is_native, "{warnings}");
        assert_eq!(mentions(warnings, "fs.aio-max-nr"), !is_native);
        assert_eq!(
            host.command_lines().concat().contains("aio=native"),
            is_native
        );
        end(vm);
    };
    with_private_mounts(|| {
        for name in ["aio-nr", "aio-max-nr"] {
            host.write(name, "65536\n");
            run(&[
                "mount",
                "--bind",
                &host.path(name),
                &format!("/proc/sys/fs/{name}"),
            ]);
        }
        for (used, is_native) in [("64000\n", false), ("63488\n", true)] {
            fs::write(host.path("aio-nr"), used).unwrap();
            assert_native(is_native);
        }

        // It lasts for this thread and its children.
        let filter = SeccompFilter::new(
            [(libc::SYS_io_setup, Vec::new())].into(),
            SeccompAction::Allow,
            SeccompAction::Errno(libc::EAGAIN.cast_unsigned()),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        assert_native(false);
    });
}
