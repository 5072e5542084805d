//! The runner, QEMU or swtpm is killed, at each stage from the first start to the stop.

use std::fs;

use nix::sys::signal::kill;

use crate::common::*;
use crate::support::*;
use crate::{program, wrapped};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// QEMU has talked neither to swtpm nor to the runner.
    Launching,
    Paused,
    Running,
    Stopping,
}

fn reach(host: &Host, stage: Stage) -> Runner<'_> {
    if stage == Stage::Launching {
        // QEMU waits for a client here before it sets up any device.
        let gate = format!("socket,id=gate,path={},server=on", host.path("gate"));
        let mut vm = host.start(host.run_command().args(["--", "-chardev", &gate]));
        vm.expect_log("waiting for connection");
        vm.wait_status("/state", "starting");
        return vm;
    }
    let mut vm = start_paused(host, &[]);
    if stage != Stage::Paused {
        vm.client(&["resume"]).success();
        vm.wait_status("/state", "running");
    }
    if stage == Stage::Stopping {
        vm.signal(Signal::SIGTERM);
        vm.wait_status("/state", "stopping");
    }
    vm
}

/// `kill` does the deed, and checks how the runner ends.
fn at_each_stage(kill: impl Fn(&Host, &mut Runner, Stage)) {
    let host = need!(host());
    host.network.add_bridge("br0", 1500);
    host.write_spec(&empty_vm(
        json!({"useTpm": true, "networks": [{"tap": {}}], "disks": [{"file": "d", "size": "1Mi"}]}),
    ));
    for stage in [
        Stage::Launching,
        Stage::Paused,
        Stage::Running,
        Stage::Stopping,
    ] {
        println!("{stage:?}");
        kill(&host, &mut reach(&host, stage), stage);
        host.assert_nothing_left();
        assert_starts_as_the_same_machine(&host);
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_killed_runner_leaves_no_orphan_at_any_stage() {
    at_each_stage(|host, vm, _| {
        vm.signal(Signal::SIGKILL);
        vm.wait_exit();
        wait_nothing_left(host);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_killed_qemu_is_exit_1_at_any_stage() {
    at_each_stage(|host, vm, _| {
        signal_named(host, QEMU, Signal::SIGKILL);
        assert_eq!(vm.wait_exit(), 1);
        assert_contains(
            &vm.log(),
            "QEMU was killed by SIGKILL, most likely by the OOM killer",
        );
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_killed_swtpm_is_exit_1_at_any_stage() {
    at_each_stage(|host, vm, stage| {
        signal_named(host, SWTPM, Signal::SIGKILL);
        if matches!(stage, Stage::Running | Stage::Stopping) {
            // No system has booted that could hear the button.
            vm.expect_log("lost its TPM");
            vm.client(&["stop", "--force"]);
        }
        assert_eq!(vm.wait_exit(), 1);
        assert_contains(&vm.log(), "error: swtpm was killed by SIGKILL");
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kill_at_any_step_of_the_first_start_leaves_nothing_half_written() {
    let host = need!(host());
    need!(skip::program("strace"));
    host.write_spec(&empty_vm(json!({"firmware": "uefi", "useTpm": true})));

    // Each of three files is synced before and after it gets its name. Then two children start.
    for (call, at_least) in [("fsync", 6), ("clone,clone3", 2)] {
        let is_killed_at = |count: &usize| {
            let _ = fs::remove_dir_all(host.path(DATA_DIR));
            let (trace, log) = (format!("--trace={call}"), host.path("strace.log"));
            let inject = format!("--inject={call}:signal=KILL:when={count}");
            let strace = [
                "strace",
                "--follow-forks",
                "--detach-on=execve",
                &trace,
                &inject,
                "-o",
                &log,
            ];
            let mut vm = host.start(wrapped(&strace, &host.run_command()).arg("--paused"));
            let has_started = |vm: &Runner| vm.log().contains("started test");
            wait_until("a kill or a start", || has_started(&vm) || !vm.is_alive());
            if has_started(&vm) {
                // The kill may still come, with a thread that is started later.
                vm.client(&["stop"]);
            }
            match vm.wait_exit() {
                0 => return false,
                code => assert_eq!(code, 137, "{call} {count}"),
            }
            wait_nothing_left(&host);
            assert_starts_as_the_same_machine(&host);
            true
        };
        assert!((1..).take_while(is_killed_at).count() >= at_least, "{call}");
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_keeps_its_writes_and_tpm_through_the_deaths_of_runner_and_swtpm() {
    let host = need!(host());
    let disks = json!([{"file": "disk.qcow2", "size": "4Mi"}]);
    host.boot_directly();
    host.write_spec(&empty_vm(json!({"useTpm": true, "disks": disks})));
    let mut vm = host.boot();
    let uuid = vm.sh("show uuid");
    vm.sh("tpm-nv write sealed");
    // With no flush from the guest, only QEMU's memory knows where this block is.
    vm.sh("yes unflushed | head -c 4096 >/run/block && dd if=/run/block of=/dev/vda bs=4k oflag=direct");
    vm.signal(Signal::SIGKILL);
    vm.wait_exit();

    let mut vm = host.boot();
    assert_eq!(vm.sh("head -n1 /dev/vda"), "unflushed");
    assert_eq!(vm.sh("show uuid"), uuid);
    assert_eq!(vm.sh("tpm-nv read"), "sealed");

    signal_named(&host, SWTPM, Signal::SIGKILL);
    vm.expect_log("swtpm was killed by SIGKILL");
    assert_eq!(vm.wait_exit(), 1);
    assert_contains(&vm.output(), "GUEST-SHUTDOWN");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_next_start_waits_for_a_qemu_that_is_still_flushing() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    let script =
        "#!/bin/sh\ntrap '' TERM\necho busy\nuntil [ -e \"$0.done\" ]; do sleep 0.05; done\n";
    let slow = program(&host, "slow", script);
    let mut first = host.start(host.run_command().args(["--qemu", &slow]));
    first.expect_log("busy");
    first.signal(Signal::SIGKILL);

    let mut second = host.start(host.run_command().arg("--paused"));
    second.expect_log("waiting for the QEMU of an earlier run");
    assert_eq!(processes_named(&host, QEMU), []);
    host.write("slow.done", "");
    second.wait_status("/state", "paused");
    end(second);
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_next_start_kills_a_qemu_that_hangs_in_its_exit_and_nothing_else() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({})));
    let hung = program(&host, "hung", "#!/bin/sh\ntrap '' TERM\nexec sleep 1000\n");
    let mut first = host.start(host.run_command().args(["--qemu", &hung]));
    let orphan = process_named(&host, "sleep");
    first.signal(Signal::SIGKILL);
    let lock = host.path("data/runner.lock");
    let mut reader = Process::spawn(std::process::Command::new("tail").args(["-f", &lock]));

    let second = start_paused(&host, &[]);
    second.expect_log(&format!("process {orphan} of an earlier run"));
    assert_eq!(processes_named(&host, "sleep"), []);
    assert!(reader.is_alive());
    end(second);
}

#[test]
#[ignore = "needs QEMU and root"]
fn an_old_qemu_that_hangs_after_the_runners_death_is_killed() {
    let host = need!(Host::for_waiting());
    let old = fixtures::system_qemu_major() < 8;
    need!(old.then_some(()).ok_or("needs a QEMU before 8"));
    let disks = json!([{"file": "disk.raw", "size": "1Mi"}]);
    host.write_spec(&empty_vm(json!({"useTpm": true, "disks": disks})));
    // Its deadlock is a rare race. With the signal blocked, it stays just as surely.
    let script = "#!/bin/sh\nexec env --block-signal=TERM qemu-system-x86_64 \"$@\"\n";
    let deaf = program(&host, "deaf", script);
    let mut vm = start_paused(&host, &["--qemu", &deaf]);
    let backstop = process_named(&host, "vm-backstop");
    let holds_only_handles =
        |file: &String| !file.contains(&host.path("")) && !file.contains("socket");
    assert!(descriptors(backstop).values().all(holds_only_handles));

    vm.signal(Signal::SIGKILL);
    wait_nothing_left(&host);
    assert_starts_as_the_same_machine(&host);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_sigterm_between_fork_and_exec_ends_the_child() {
    let host = need!(host());
    need!(skip::program("strace"));
    host.write_spec(&empty_vm(json!({})));
    // That is the child's last call before its exec.
    let (log, hold) = (host.path("strace.log"), "--inject=getppid:signal=STOP");
    let strace = [
        "strace",
        "--follow-forks",
        "--trace=getppid",
        hold,
        "-o",
        &log,
    ];
    let mut tracer = host.start(&mut wrapped(&strace, &host.run_command()));
    let is_held = || fs::read_to_string(&log).is_ok_and(|log| log.contains("stopped by SIGSTOP"));
    wait_until("the child to be held", is_held);

    let [one, other] = processes_named(&host, "vmrunner")[..] else {
        panic!("{:?}", host.command_lines())
    };
    let is_parent = process_status(other, "PPid") == one.to_string();
    let child = if is_parent { other } else { one };
    // The signal of the runner's death. The handler that the child has inherited must not take it.
    kill(child, Signal::SIGTERM).unwrap();
    kill(child, Signal::SIGCONT).unwrap();
    assert_eq!(tracer.wait_exit(), 1);
    assert_contains(&tracer.log(), "QEMU was killed by SIGTERM");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_failed_qemu_is_quoted() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    let words = ["QEMU exited with code 1", "'flux' is not a valid device"];
    host.run_to_end(&["--", "-device", "flux"])
        .assert_failure(1, &words);
    host.assert_nothing_left();
}
