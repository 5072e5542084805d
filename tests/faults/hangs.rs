//! QEMU, swtpm or the guest is alive, but of no use.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use crate::common::*;
use crate::support::mounts::with_private_mounts;
use crate::support::*;
use crate::{LISTEN, http_get, mute_program, program, wrapped};

#[test]
#[ignore = "needs QEMU and root"]
fn a_suspended_qemu_is_reported_unhealthy_and_ended_by_the_deadline() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true, "powerdownTimeout": 1})));
    let mut vm = host.start(host.run_command().args(["--listen", LISTEN]));
    vm.wait_status("/state", "running");

    for (signal, responsive, code) in [
        (Signal::SIGSTOP, false, " 503 "),
        (Signal::SIGCONT, true, " 200 "),
        (Signal::SIGSTOP, false, " 503 "),
    ] {
        signal_named(&host, QEMU, signal);
        vm.wait_status("/responsive", responsive);
        assert_contains(&http_get("/healthz"), code);
    }
    vm.expect_log("QEMU does not answer");

    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 4);
    assert_contains(&vm.log(), "QEMU was not answering");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn suspended_children_end_with_a_killed_runner() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    // In a session of its own, as under systemd.
    let mut vm = host.start(wrapped(&["setsid"], &host.run_command()).arg("--paused"));
    vm.wait_status("/state", "paused");
    for (name, report) in [
        (QEMU, "QEMU does not answer"),
        (SWTPM, "swtpm was suspended"),
    ] {
        signal_named(&host, name, Signal::SIGSTOP);
        vm.expect_log(report);
    }
    vm.signal(Signal::SIGKILL);
    wait_nothing_left(&host);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_panicked_guest_is_reported_and_ended_by_the_deadline() {
    let host = need!(host());
    host.boot_directly();
    host.write_spec(&empty_vm(json!({"powerdownTimeout": 1})));
    let mut vm = host.boot();
    vm.send_line("crash");
    let status = vm.wait_status("/guest/panics", 1);
    assert!(mentions(&status["warnings"], "panicked"), "{status}");
    vm.expect_log("the guest's kernel panicked");

    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 4);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kvm_internal_error_ends_the_run_and_is_named() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    let qemu = program(&host, "qemu", include_str!("broken-kvm-qemu"));
    let words = ["KVM reported an internal error", "Suberror: 1"];
    host.run_to_end(&["--qemu", &qemu])
        .assert_failure(1, &words);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_mute_swtpm_runs_into_the_start_timeout() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    let failed = host.run_to_end(&["--swtpm", &mute_program(&host)]);
    failed.assert_failure(1, &["did not get ready", "swtpm did not answer"]);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_start_whose_storage_hangs_still_answers_and_can_be_stopped() {
    let host = need!(Host::for_waiting());
    need!(skip::program("strace"));
    host.write_spec(&empty_vm(json!({})));
    // Then the first sync is that of the UUID, after the control socket has been opened.
    fs::create_dir(host.path(DATA_DIR)).unwrap();
    let (log, hang) = (host.path("strace.log"), "--inject=fsync:delay_enter=1000s");
    let strace = [
        "strace",
        "--follow-forks",
        "--trace=fsync",
        hang,
        "-o",
        &log,
    ];
    let mut vm = host.start(&mut wrapped(&strace, &host.run_command()));
    wait_until("the sync to hang", || {
        fs::read_to_string(&log).is_ok_and(|log| log.contains("fsync("))
    });

    let runner = vm.wait_status("/state", "starting")["pids"]["runner"].to_string();
    run(&["kill", "-TERM", &runner]);
    vm.expect_log("ended: stopped before the guest's first instruction");
    wait_until("the runner to exit", || {
        let state = fs::read_to_string(format!("/proc/{runner}/status"));
        state.map_or(true, |state| state.contains("zombie"))
    });
    assert!(!host.exists(UUID));
}

fn fuse() -> Result<File, skip::Lack> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.map_err(|error| format!("needs /dev/fuse ({error})"))
}

/// Covers the folder with a file system that never answers, for as long as `fuse` is open.
fn hang(folder: &str, fuse: &File) {
    let options = "fd=0,rootmode=40000,user_id=0,group_id=0";
    let mut mount = Command::new("mount");
    mount.args([
        "-i", "-c", "-n", "-t", "fuse", "-o", options, "hung", folder,
    ]);
    let status = mount.stdin(fuse.try_clone().unwrap()).status();
    assert!(status.unwrap().success());
}

fn wait_for_hung_threads(vm: &Runner, count: usize) {
    wait_until("the runner to wait for the storage", || {
        let threads = fs::read_dir(format!("/proc/{}/task", vm.pid())).unwrap();
        let place = |thread: &Path| fs::read_to_string(thread.join("wchan"));
        let places = threads.flatten().flat_map(|thread| place(&thread.path()));
        places.filter(|place| place.contains("fuse")).count() >= count
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_spec_on_storage_that_hangs_holds_up_no_probe_and_no_stop() {
    let host = need!(host());
    let fuse = need!(fuse());
    let spec = manifest(json!({"disks": [], "powerdownTimeout": 1}));
    host.write("specs/vm.yaml", spec.to_string());
    std::os::unix::fs::symlink("specs/vm.yaml", host.path(SPEC)).unwrap();
    with_private_mounts(|| {
        let mut vm = host.start(host.run_command().args(["--listen", LISTEN]));
        vm.wait_status("/state", "running");
        hang(&host.path("specs"), &fuse);
        vm.signal(Signal::SIGHUP);
        wait_for_hung_threads(&vm, 1);
        assert_eq!(vm.status()["state"], "running");
        assert_contains(&http_get("/healthz"), " 200 ");
        host.write("other.yaml", spec.to_string());
        let for_other = |command: &str| {
            let mut vmrunner = host.vmrunner();
            (vmrunner.args(command.split(' '))).args(["-c", &host.path("other.yaml")]);
            vmrunner
        };
        let mut other = Process::spawn(&mut for_other("run --ephemeral --paused --accel tcg"));
        other.expect_log("started test");
        Finished::of(&mut for_other("stop")).success();
        assert_eq!(other.wait_exit(), 0);
        vm.signal(Signal::SIGTERM);
        assert_eq!(vm.wait_exit(), 4);

        let mut vm = host.start(&mut host.run_command());
        wait_for_hung_threads(&vm, 1);
        vm.signal(Signal::SIGHUP);
        vm.signal(Signal::SIGTERM);
        assert_eq!(vm.wait_exit(), 0);
        assert_contains(&vm.log(), "stopped before the guest's first instruction");
    });
    host.assert_nothing_left();
}

#[cfg(feature = "kubernetes")]
#[test]
#[ignore = "needs QEMU and root"]
fn cluster_credentials_on_storage_that_hangs_hold_up_no_probe_and_no_stop() {
    let host = need!(host());
    let fuse = need!(fuse());
    let in_cluster = json!({"/Runner": {"namespace": "vms"}});
    host.write_spec(&merged(runner_config(json!({"drives": []})), in_cluster));
    fs::create_dir(host.path("secrets")).unwrap();
    with_private_mounts(|| {
        hang(&host.path("secrets"), &fuse);
        let mut command = host.run_command();
        command.env("KUBECONFIG", host.path("secrets/config"));
        let mut vm = host.start(command.arg("--paused"));
        wait_for_hung_threads(&vm, 1);
        vm.wait_status("/state", "paused");
        vm.client(&["probe", "live"]).success();
        end(vm);
    });
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn tpm_state_that_swtpm_cannot_use_is_left_alone_and_swtpm_is_quoted() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    end(start_paused(&host, &[]));
    let state = host.read(TPM_STATE);

    for damaged in [&state[..500], &[]] {
        host.write(TPM_STATE, damaged);
        let words = [
            "swtpm: Error: Could not initialize",
            "restore tpm2-00.permall",
        ];
        host.run_to_end(&[]).assert_failure(3, &words);
        assert_eq!(host.read(TPM_STATE), damaged);
    }

    host.write(TPM_STATE, &state);
    fs::remove_file(host.path("data/.lock")).unwrap();
    fs::create_dir(host.path("data/.lock")).unwrap();
    host.run_to_end(&[])
        .assert_failure(3, &[".lock", "not a regular file"]);
    assert_eq!(host.read(TPM_STATE), state);
    host.assert_nothing_left();
}
