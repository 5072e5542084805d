//! The ways in which a spec file changes under a running VM.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;

use nix::sys::signal::kill;

use crate::support::*;

fn with_cpus(count: u64) -> String {
    format!(
        "{:#}\n",
        manifest(json!({"maximumCpus": 8, "currentCpus": count}))
    )
}

/// As the kubelet does it: no event names the spec file.
fn swap_config_map(host: &Host, generation: &str, spec: &str) {
    host.write(&format!("{generation}/{SPEC}"), spec);
    symlink(generation, host.path("..data_tmp")).unwrap();
    fs::rename(host.path("..data_tmp"), host.path("..data")).unwrap();
}

#[test]
#[ignore = "needs QEMU and root"]
fn each_way_of_changing_the_file_reaches_the_guest() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    swap_config_map(&host, "..first", &with_cpus(1));
    symlink(format!("..data/{SPEC}"), host.path(SPEC)).unwrap();
    let mut vm = host.boot();

    swap_config_map(&host, "..second", &with_cpus(2));
    fs::remove_dir_all(host.path("..first")).unwrap();
    vm.wait_sh("show cpus", "2");

    // By a rename, then in place.
    host.write(SPEC, with_cpus(3));
    vm.wait_sh("show cpus", "3");
    fs::write(host.path(SPEC), with_cpus(4)).unwrap();
    vm.wait_sh("show cpus", "4");
    vm.shut_down();
}

/// The runner also rereads the file twice a minute, which alone would get one edit through, but
/// not this many before the test's patience ends.
fn assert_is_noticed(vm: &Runner, what: &str, edit: impl Fn(u64, &str)) {
    let applied = || vm.status()["specsApplied"].as_u64().unwrap();
    let (first, mut edited) = (applied(), 0);
    wait_until(what, || {
        let now = applied();
        if now > edited {
            edit(now, &manifest(json!({"powerdownTimeout": now})).to_string());
            edited = now;
        }
        now >= first + 10
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn no_edit_waits_for_the_slow_reread() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    swap_config_map(&host, "..first", &with_cpus(1));
    symlink(format!("..data/{SPEC}"), host.path(SPEC)).unwrap();
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");

    assert_is_noticed(&vm, "ConfigMap swaps", |round, spec| {
        swap_config_map(&host, &format!("..{round}"), spec);
    });
    assert_is_noticed(&vm, "writes in place", |_, spec| {
        fs::write(host.path(SPEC), spec).unwrap();
    });
    assert_is_noticed(&vm, "renames", |_, spec| host.write(SPEC, spec));
}

#[test]
#[ignore = "needs QEMU and root"]
fn sighup_finds_an_edit_that_raised_no_event() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write("folder/inner/spec", with_cpus(1));
    symlink("folder/inner/spec", host.path(SPEC)).unwrap();
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");

    // The watches move away with the old folder.
    assert_is_noticed(&vm, "rereads on SIGHUP", |round, spec| {
        host.write("next/inner/spec", spec);
        fs::rename(host.path("folder"), host.path(&format!("old{round}"))).unwrap();
        fs::rename(host.path("next"), host.path("folder")).unwrap();
        kill(vm.pid(), Signal::SIGHUP).unwrap();
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_bad_edit_changes_nothing_and_others_wait_for_a_restart() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({})));
    let mut vm = host.boot();

    let typo = manifest(json!({"currentCpus": 3, "useTPM": true}));
    host.write_spec(&typo);
    let mut status = vm.wait_status_that("the error", |s| s["specError"].is_string());
    assert_contains(&status["specError"].to_string(), "useTpm");
    vm.expect_log("useTPM");

    let damages: [&dyn Fn(); 3] = [
        &|| host.write(SPEC, "spec: [unclosed"),
        &|| host.write(SPEC, ""),
        &|| fs::remove_file(host.path(SPEC)).unwrap(),
    ];
    for damage in damages {
        damage();
        let last_error = status["specError"].clone();
        status = vm.wait_status_that("another error", |s| s["specError"] != last_error);
        assert!(status["specError"].is_string(), "{status}");
        assert_eq!(status["specsApplied"], 1);
        assert_eq!(status["cpus"]["desired"], 1);
    }
    assert_eq!(vm.sh("show cpus"), "1");

    let status = vm.apply(&manifest(json!({"currentCpus": 2, "firmware": "uefi"})));
    assert_eq!(status["specError"], Value::Null);
    assert_eq!(status["restartRequired"], json!(["spec.vm.firmware"]));
    vm.wait_sh("show cpus", "2");

    let status = vm.apply(&manifest(json!({"currentCpus": 2})));
    assert_eq!(status["restartRequired"], json!([]));
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_spec_in_steps_and_edits_for_the_next_start_leave_the_guest_alone() {
    let host = need!(Host::new());
    need!(skip::program("genisoimage"));
    host.guest_disk(BOOT_DISK, "");
    host.cd_image("one.iso", "one");
    host.cd_image("two.iso", "two");
    let head = |ram: &str| {
        format!(
            "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\n\
             metadata: {{name: test}}\nspec:\n  vm:\n    firmware: bios\n    networks: []\n    \
             maximumRam: {ram}\n    currentRam: 512Mi\n    disks:\n    - file: {BOOT_DISK}\n"
        )
    };
    let disc = |name| format!("    - cdrom: {{image: {name}.iso}}\n");
    let counter = "  resetCounter: 1\n".to_owned();
    let parts = [head("512Mi"), disc("one"), disc("two"), counter];
    host.write(SPEC, parts.concat());
    let mut vm = host.boot();
    vm.client(&["resize", "--cpus", "3"]).success();
    vm.wait_sh("show cpus", "3");
    let view = "cat /proc/sys/kernel/random/boot_id; show summary; cdrom read label";
    let before = vm.sh(view);

    for _ in 0..20 {
        fs::write(host.path(SPEC), "").unwrap();
        for part in &parts {
            // It gives the follower the time to read.
            vm.status();
            let file = fs::File::options().append(true).open(host.path(SPEC));
            file.unwrap().write_all(part.as_bytes()).unwrap();
        }
    }
    let status = vm.status();
    assert_eq!([&status["specsApplied"], &status["specsRefused"]], [1, 0]);

    // This also loses the counter, which the last one brings back.
    let smaller = head("128Mi") + &disc("two") + "    maximumCpus: 1\n    useTpm: true\n";
    for (applied, text, waiting) in [(2, smaller, 4), (3, parts.concat(), 0)] {
        host.write(SPEC, text);
        let status = vm.wait_status("/specsApplied", applied);
        assert_eq!(status["restartRequired"].as_array().unwrap().len(), waiting);
        assert_eq!(status["cpus"]["desired"], 3);
        assert_eq!(status["ram"]["desired"], 512 * MIB);
        assert_eq!(vm.sh(view), before);
    }
    assert!(!vm.log().contains("resetting") && !vm.log().contains("inserted"));
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_working_directory_that_is_removed_and_made_again_is_followed() {
    let host = need!(Host::for_waiting());
    let write = |cpus: u64| {
        let vm = json!({"currentCpus": cpus, "disks": []});
        host.write("vm/spec", manifest(vm).to_string());
    };
    write(1);
    let mut command = host.vmrunner();
    command
        .current_dir(host.path("vm"))
        .args([
            "run",
            "--paused",
            "--config",
            "spec",
            "--accel",
            &fixtures::accelerator(),
        ])
        .args(["--data-dir", &host.path(DATA_DIR)])
        .args(["--runtime-dir", &host.path(RUNTIME_DIR)]);
    let mut vm = host.start(&mut command);
    vm.wait_status("/state", "paused");

    fs::remove_dir_all(host.path("vm")).unwrap();
    vm.wait_status("/specsRefused", 1);
    write(2);
    let status = vm.wait_status("/cpus/current", 2);
    assert_eq!(status["specError"], Value::Null);
}
