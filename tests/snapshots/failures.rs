//! A snapshot that fails leaves no folder, and costs the guest nothing.

use crate::common::*;
use crate::pty::{CTRL_C, Pty};
use crate::records::{assert_of_one_instant, goes_on, start_writing};
use crate::support::*;
use crate::*;

const FILE_SYSTEM: &str =
    "mke2fs /dev/vdc && modprobe -a crc32c_generic ext4 && mount -t ext4 /dev/vdc /mnt";

fn hooked_guest<'a>(host: &'a Host, options: &[&str]) -> Runner<'a> {
    let disk = |file: &str| json!({"file": file, "size": "8Mi"});
    host.write_spec(&guest_vm(
        json!({"disks": [disk("a.qcow2"), disk("b.raw"), disk("c.raw")]}),
    ));
    let mut vm = host.boot_with(options);
    let before = vm.wait_status("/guest/booted", true)["guest"]["agentConnections"].as_u64();
    vm.sh(&format!("agent hooked; {FILE_SYSTEM}"));
    vm.wait_status_that("the new agent", |it| {
        it["guest"]["agentConnections"].as_u64() > before
    });
    vm
}

/// Returns while the agent is at its freeze, and so before the instant.
fn hold_freeze<T>(vm: &mut Runner, start: impl FnOnce() -> T) -> T {
    vm.sh("touch /run/hold-freeze");
    let client = start();
    vm.expect("GUEST-HOOK freeze");
    client
}

fn expect_thaw(vm: &mut Runner) {
    vm.sh("rm /run/hold-freeze");
    vm.expect("GUEST-HOOK thaw");
    vm.sh("echo thawed >/mnt/file && sync");
}

/// A file system at `volume`, on which every write hangs from `hang` on until this is dropped.
struct Volume(String);

impl Volume {
    /// In private mounts.
    fn new(host: &Host) -> Self {
        let (image, path) = (host.path("volume.img"), host.path("volume"));
        run(&["mkfs.ext4", "-q", &image, "64M"]);
        std::fs::create_dir(&path).unwrap();
        run(&["mount", "-o", "loop", &image, &path]);
        Self(path)
    }

    fn hang(self) -> Self {
        run(&["fsfreeze", "--freeze", &self.0]);
        self
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        try_run(&["fsfreeze", "--unfreeze", &self.0]);
    }
}

fn a_target_fails_and_the_guest_writes_on(host: &Host, options: &[&str]) {
    let mut vm = hooked_guest(host, options);
    start_writing(&mut vm, 0);
    let start = |words: &[&str]| Process::spawn(&mut snapshot_command(host, words));

    let mut client = hold_freeze(&mut vm, || start(&["hung"]));
    snapshot(host, &["second"]).assert_failure(1, &["a snapshot is being taken"]);
    vm.client(&["save"])
        .assert_failure(1, &["a snapshot is being taken"]);
    assert_eq!(vm.status()["job"]["kind"], "snapshot");
    signal_named(host, DAEMON, Signal::SIGSTOP);
    expect_thaw(&mut vm);
    assert_eq!(client.wait_exit(), 1);
    assert_contains(&client.log(), "check that storage");
    goes_on(&mut vm);

    mounts::with_private_mounts(|| {
        let volume = Volume::new(host);
        let mut client = hold_freeze(&mut vm, || start(&["volume/hung"]));
        // Dropped first, as the client cannot end before that.
        let hanging = volume.hang();
        expect_thaw(&mut vm);
        goes_on(&mut vm);
        client.expect_log("check that storage");
        drop(hanging);
        assert_eq!(client.wait_exit(), 1);
    });

    let mut client = hold_freeze(&mut vm, || start(&["killed"]));
    signal_named(host, DAEMON, Signal::SIGKILL);
    expect_thaw(&mut vm);
    assert_eq!(client.wait_exit(), 1);
    assert_contains(&client.log(), "SIGKILL");

    host.write("small/.keep", "");
    mounts::with_private_mounts(|| {
        run(&[
            "mount",
            "-t",
            "tmpfs",
            "-o",
            "size=1m",
            "tmpfs",
            &host.path("small"),
        ]);
        for words in [&["small/a"][..], &["small/a", "--memory"]] {
            snapshot(host, words).assert_failure(1, &["room"]);
            assert!(!host.exists("small/a"));
        }
    });
    goes_on(&mut vm);
    assert_cleared(&mut vm);
    assert!(
        ["hung", "second", "killed"]
            .iter()
            .all(|it| !host.exists(it))
    );
    assert!(
        !vm.client(&["qmp", "query-named-block-nodes"])
            .success()
            .contains("\"vmrunner-0")
    );
    snapshot(host, &["good"]).success();
    assert_of_one_instant(&content(host, "good", 0), &content(host, "good", 1));
    vm.shut_down();
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_target_fails_and_the_guest_writes_on_with_the_systems_qemu() {
    a_target_fails_and_the_guest_writes_on(&need!(host()), &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_target_fails_and_the_guest_writes_on_with_qemu_10() {
    a_target_fails_and_the_guest_writes_on(&need!(host()), &["--qemu", &need!(fixtures::qemu10())]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_is_thawed_after_ctrl_c_a_kill_a_save_and_for_a_stop() {
    let host = need!(host());
    let mut vm = hooked_guest(&host, &["--on-termination", "save"]);
    let start = |folder| Process::spawn(&mut snapshot_command(&host, &[folder]));

    // A guest that waited for the target would have it cut off before Ctrl-C comes.
    vm.sh("umount /mnt");
    mounts::with_private_mounts(|| {
        let volume = Volume::new(&host);
        let command = host.client(&["snapshot", &host.path("volume/a")]);
        let mut terminal = hold_freeze(&mut vm, || Pty::spawn(&command));
        let hanging = volume.hang();
        vm.sh("rm /run/hold-freeze");
        vm.expect("GUEST-HOOK thaw");
        terminal.expect(" of 24 MiB");
        terminal.type_in(CTRL_C);
        assert_cleared(&mut vm);
        drop(hanging);
        terminal.expect("was cancelled");
        assert_eq!(terminal.wait_exit(), 1);
        assert!(!host.exists("volume/a"));
    });

    vm.sh("mount -t ext4 /dev/vdc /mnt");
    hold_freeze(&mut vm, || start("killed")).signal(Signal::SIGKILL);
    wait_until("the runner to notice", || {
        vm.log().matches("it was called off").count() == 2
    });
    expect_thaw(&mut vm);
    restore(&host, &["killed"]).assert_failure(3, &["incomplete"]);

    // The agent is still at its freeze when the guest is saved.
    let mut client = hold_freeze(&mut vm, || start("saved"));
    vm.signal(Signal::SIGTERM);
    assert_eq!((vm.wait_exit(), client.wait_exit()), (0, 1));
    assert_contains(&vm.log(), "the guest was saved");
    let mut vm = host.start(&mut host.run_command());
    vm.wait_status("/state", "running");
    expect_thaw(&mut vm);

    vm.wait_status("/guest/booted", true);
    let mut client = hold_freeze(&mut vm, || start("stopped"));
    vm.sh("echo 1000 >/run/power-delay");
    vm.signal(Signal::SIGINT);
    assert_eq!(client.wait_exit(), 1);
    assert_contains(&client.log(), "being stopped");
    expect_thaw(&mut vm);
    vm.signal(Signal::SIGINT);
    vm.wait_exit();
    wait_nothing_left(&host);
}
