//! What QEMU, swtpm and other users can reach.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;

use crate::common::*;
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;
use crate::{mute_program, wrapped};

const NOBODY: u32 = 65534;

fn assert_for_its_owner_only(host: &Host) {
    let (data, runtime) = (host.path(DATA_DIR), host.path(RUNTIME_DIR));
    assert!(host.exists(TPM_STATE) && host.exists("run/control.sock"));
    // A link has no mode of its own.
    let open = [
        "find", &data, &runtime, "!", "-type", "l", "-perm", "/077", "-ls",
    ];
    assert_eq!(run(&open), "");
}

#[test]
#[ignore = "needs QEMU and root"]
fn qemu_cannot_start_a_program_unless_its_sandbox_is_off() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    let target = json!({"uri": format!("exec:touch {}", host.path("ran"))}).to_string();

    let mut vm = start_paused(&host, &[]);
    assert_eq!(process_status(process_named(&host, QEMU), "Seccomp"), "2");
    // By its version, QEMU gets an error or is killed.
    assert_ne!(vm.client(&["qmp", "migrate", &target]).code, 0);
    vm.client(&["stop"]);
    vm.wait_exit();
    assert!(!host.exists("ran"));

    let vm = start_paused(&host, &["--no-sandbox"]);
    vm.client(&["qmp", "migrate", &target]).success();
    wait_until("the program to run", || host.exists("ran"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_children_inherit_only_the_planned_descriptors() {
    let host = need!(host());
    host.network.add_bridge("br0", 1500);
    let vm = empty_vm(json!({
        "useTpm": true,
        "networks": [{"tap": {}}, {"user": {"forwards": [{"hostPort": 0, "guestPort": 22}]}}],
        "display": {"spice": {}},
    }));
    host.write_spec(&merged(vm, json!({"spec": {"cloudInit": {}}})));
    // Stand-ins, as the real ones open more by themselves.
    let mute = mute_program(&host);
    let mut command = host.run_command();
    command.args(["--qemu", &mute, "--swtpm", &mute, "--listen", crate::LISTEN]);

    let leaky_parent = [
        "bash",
        "-c",
        r#"exec "$@" 4</etc/passwd 200</etc/passwd"#,
        "-",
    ];
    let mut vm = host.start(&mut wrapped(&leaky_parent, &command));
    let status = vm.wait_status_that("both children", |status| status["pids"]["qemu"].is_u64());
    assert_eq!(descriptors(vm.pid())[&200], "/etc/passwd");
    wait_until("both to run", || processes_named(&host, "sleep").len() == 2);

    let plan = Finished::of(command.arg("--dry-run")).success();
    let (swtpm_plan, qemu_plan): (Vec<_>, Vec<_>) = plan
        .split(&mute)
        .skip(1)
        .partition(|part| part.contains("--tpm2"));
    for (child, plan) in [("swtpm", swtpm_plan[0]), ("qemu", qemu_plan[0])] {
        let pid = status["pids"][child].as_i64().unwrap().try_into().unwrap();
        let planned = 0..3 + plan.matches("\n# fd ").count();
        // While it loads, even `sleep` has a file open.
        wait_for("the planned descriptors", || {
            let mut open = descriptors(nix::unistd::Pid::from_raw(pid));
            // The stand-in's shell may leave its script open.
            open.retain(|_, file| *file != mute);
            assert!(!open.values().any(|file| file == "/etc/passwd"), "{open:?}");
            let as_planned = open.keys().copied().eq(planned.clone());
            as_planned.then_some(()).ok_or(format!("{open:?}\n{plan}"))
        });
    }
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_user_needs_no_privilege_and_keeps_the_state_private() {
    let mut host = need!(host());
    host.write_spec(&empty_vm(json!({
        "firmware": "uefi",
        "useTpm": true,
        "disks": [{"file": "disk.qcow2", "size": "1Mi"}],
        "networks": [{"user": {"forwards": [{"hostPort": 0, "guestPort": 22}]}}],
        "display": {"spice": {"ticket": "sesame"}},
    })));
    // The build folder may be closed to that user.
    run(&["install", &host.binary, &host.path("vmrunner")]);
    host.binary = host.path("vmrunner");
    chown(host.path(""), Some(NOBODY), None).unwrap();

    let mut command = wrapped(
        &["sh", "-c", r#"umask 0; exec "$@""#, "-"],
        &host.run_command(),
    );
    command
        .args(["--paused", "--accel", "tcg"])
        .uid(NOBODY)
        .gid(NOBODY);
    let mut vm = host.start(command.env("XDG_RUNTIME_DIR", host.path("xdg")));
    vm.wait_status("/state", "paused");
    assert_for_its_owner_only(&host);
    end(vm);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn run_as_drops_all_privileges_and_keeps_taps_and_tpm() {
    let host = need!(host());
    host.network.add_bridge("br0", 1500);
    // The fixtures may be closed to that user, and so may /dev/kvm.
    let options = ["--run-as", "nobody", "--accel", "tcg"];
    host.guest_disk(BOOT_DISK, "");
    let with_disks = |disks: Value| {
        let vm = manifest(json!({"useTpm": true, "networks": [{"tap": {}}], "disks": disks}));
        host.write_spec(&merged(
            vm,
            json!({"spec": {"cloudInit": {"userData": "seeded"}}}),
        ));
    };

    // A VM that has run as root before.
    with_disks(json!([{"file": BOOT_DISK}]));
    end(start_paused(&host, &[]));
    host.run_to_end(&options)
        .assert_failure(3, &[BOOT_DISK, "nobody"]);

    chown(host.path(BOOT_DISK), Some(NOBODY), None).unwrap();
    with_disks(json!([{"file": BOOT_DISK}, {"file": "new.raw", "size": "1Mi"}]));
    let mut vm = host.boot_with(&options);
    for child in [QEMU, SWTPM].map(|name| process_named(&host, name)) {
        for ids in ["Uid", "Gid"] {
            assert_eq!(process_status(child, ids), "65534 65534 65534 65534");
        }
        assert_eq!(process_status(child, "Groups"), "65534");
        assert_eq!(process_status(child, "CapPrm"), "0000000000000000");
    }
    assert_eq!(ask_guest(GUEST_ON_BRIDGE), vm.sh("show summary"));
    assert_eq!(vm.sh("tpm-nv write sealed && tpm-nv read"), "sealed");
    assert_eq!(vm.sh("show seed user-data"), "seeded");
    vm.sh("echo written | dd of=/dev/vdb conv=sync,fsync");
    vm.client(&["screenshot", &host.path("screen.png")])
        .success();
    assert_for_its_owner_only(&host);
    assert_eq!(
        fs::metadata(host.path("run/control.sock")).unwrap().uid(),
        0
    );

    // The change of user must not undo the tie to the runner.
    vm.signal(Signal::SIGKILL);
    wait_nothing_left(&host);
}

#[test]
#[ignore = "needs QEMU and root"]
fn run_as_can_use_a_new_disk_however_early_the_runner_is_killed() {
    let host = need!(host());
    need!(skip::program("strace"));
    host.write_spec(&empty_vm(
        json!({"disks": [{"file": "new.raw", "size": "1Mi"}]}),
    ));
    // The first call after the disk has got its name.
    let (folder, log) = (host.path("."), host.path("strace.log"));
    let strace = [
        "strace",
        "-f",
        "-o",
        &log,
        "-P",
        &folder,
        "--inject=fsync:signal=KILL:when=1",
    ];
    run(&["mkdir", &host.path(DATA_DIR)]);
    let options = ["--run-as", "nobody", "--accel", "tcg"];
    let mut killed = host.start(wrapped(&strace, &host.run_command()).args(options));
    assert_eq!(killed.wait_exit(), 137);
    assert!(host.exists("new.raw") && !host.exists(UUID));
    end(start_paused(&host, &options));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_runtime_directory_of_another_user_is_refused() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    fs::create_dir(host.path(RUNTIME_DIR)).unwrap();
    chown(host.path(RUNTIME_DIR), Some(NOBODY), None).unwrap();
    let words = [&host.path(RUNTIME_DIR), "belongs to another user"];
    host.run_to_end(&[]).assert_failure(3, &words);
    assert!(!host.exists("run/control.sock") && !host.exists(DATA_DIR));
}

#[test]
#[ignore = "needs QEMU and root"]
fn odd_and_long_names_and_paths_stay_text() {
    const ODD: &str = "-x,readonly=off,,a=b 'c' \"d\" $(e) `f` %s;ü:";
    let host = need!(host());
    let long = format!("{ODD}{}", "n".repeat(253 - ODD.len()));
    let folder = format!("{long}/{long}/{long}");
    let path = |name: &str| host.path(&format!("{folder}/{name}"));
    let (disk, disc, serial) = (format!("json:{ODD}"), format!("nbd:{ODD}"), "a,drive=b 'c'");
    let vm = empty_vm(json!({"firmware": "uefi", "useTpm": true, "disks": [
        {"name": serial, "file": disk, "format": "qcow2", "size": "1Mi"},
        {"cdrom": {"image": disc}},
    ]}));
    let spec = merged(vm, json!({"metadata": {"name": long}}));
    host.write(&format!("{folder}/{SPEC}"), spec.to_string());
    fs::write(path(&disc), [0; 2048]).unwrap();

    let mut command = host.vmrunner();
    command
        .current_dir(path(""))
        .args(["run", "--paused", "--config", SPEC, "--accel", "tcg"]);
    let vm = host.start(command.args(["--data-dir", &path("data"), "--runtime-dir", &path("run")]));
    vm.expect_log("started");
    let qmp = |args: &[&str]| {
        let mut client = host.vmrunner();
        Finished::of(
            client
                .args(["qmp", "--runtime-dir", &path("run")])
                .args(args),
        )
        .json()
    };
    assert_eq!(qmp(&["query-name"])["name"], long);
    let drives = qmp(&["query-block"]);
    let drive = |name: &str| {
        let mut drives = drives.as_array().unwrap().iter();
        drives
            .find(|drive| drive["inserted"]["file"] == path(name))
            .expect(name)
    };
    assert_eq!(drive(&disc)["inserted"]["ro"], true);
    assert_eq!(drive(VARIABLES)["inserted"]["ro"], false);
    let property = json!({"path": drive(&disk)["qdev"], "property": "serial"});
    assert_eq!(qmp(&["qom-get", &property.to_string()]), serial);
    assert!(fs::exists(path(TPM_STATE)).unwrap());
    end(vm);
}
