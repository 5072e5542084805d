//! `run --ephemeral`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::server::Server;
use crate::support::host::SPEC;
use crate::support::network::{GUEST_PORT, ask_guest};
use crate::support::{
    BOOT_DISK, Finished, Host, Process, RUNTIME_DIR, Signal, Value, assert_contains, fixtures,
    json, manifest, mentions, merged, need, run, runner_config,
};
use crate::user::User;
use crate::{host_port, names_in, sha256, start_and_stop, start_paused};

/// Every file in the test's folder, which holds the user's home and temporary folders too.
fn files(host: &Host) -> String {
    let listing = "%p %s %T@\n";
    run(&[
        "find",
        &host.path(""),
        "!",
        "-type",
        "d",
        "-printf",
        listing,
    ])
}

fn ephemeral(user: &User, host: &Host) -> Command {
    let mut command = user.vmrunner(&["run", "--ephemeral", "--console"]);
    command.args(["-c", &host.path(SPEC)]);
    command
}

#[test]
#[ignore = "boots guests"]
fn runs_of_one_spec_work_side_by_side_and_leave_nothing() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write("source", "from the source\n".repeat(64));
    let server = Server::http(&host.path("source"));
    let forward = json!({"hostPort": 0, "guestPort": GUEST_PORT});
    host.write_spec(&manifest(json!({
        "useTpm": true,
        "networks": [{"user": {"forwards": [forward]}}],
        "disks": [
            {"file": BOOT_DISK, "size": "1Gi"},
            {"file": "local.qcow2", "source": "source", "size": "2Mi"},
            {"file": "remote.raw", "source": server.url("/image"), "size": "3Mi"},
            {"file": "empty.raw", "size": "4Mi"},
        ],
    })));
    let user = User::own(&host);
    let (before, boot_sum) = (files(&host), sha256(&host.path(BOOT_DISK)));

    let own_dir = host.path("own-runtime");
    let mut runs = [
        Process::spawn(&mut ephemeral(&user, &host)),
        Process::spawn(ephemeral(&user, &host).args(["--runtime-dir", &own_dir])),
    ];
    for (number, vm) in runs.iter_mut().enumerate() {
        vm.wait_ready();
        let sizes = vm.sh("for d in /dev/vd?; do blockdev --getsize64 $d; done | xargs");
        assert_eq!(sizes, "1073741824 2097152 3145728 4194304");
        for disk in ["vdb", "vdc"] {
            assert_eq!(vm.sh(&format!("head -n 1 /dev/{disk}")), "from the source");
        }
        for disk in ["vdb", "vdc", "vdd"] {
            vm.sh(&format!("echo run {number} | dd of=/dev/{disk} conv=fsync"));
        }
    }

    let listed = Finished::of(&mut user.vmrunner(&["list"])).success();
    let names = listed
        .lines()
        .skip(1)
        .filter_map(|row| row.split(' ').next());
    let status = |how: [&str; 2]| Finished::of(user.vmrunner(&["status", "--json"]).args(how));
    let by_name = names
        .map(|name| status(["--name", name]).json())
        .find(|status| status["pids"]["runner"] == runs[0].pid().as_raw());
    let statuses = [
        by_name.expect(&listed),
        status(["--runtime-dir", &own_dir]).json(),
    ];
    assert_ne!(statuses[0]["uuid"], statuses[1]["uuid"]);
    for (number, (vm, status)) in runs.iter_mut().zip(statuses).enumerate() {
        let answer = ask_guest(&format!("127.0.0.1:{}", host_port(&status, GUEST_PORT)));
        assert_contains(&answer, status["uuid"].as_str().unwrap());
        let read = "echo 3 >/proc/sys/vm/drop_caches; head -qn 1 /dev/vd[bcd] | xargs";
        assert_eq!(vm.sh(read), format!("run {number} ").repeat(3).trim_end());
    }

    runs[0].signal(Signal::SIGTERM);
    assert_eq!(runs[0].wait_exit(), 0);
    runs[1].send_line("crash");
    assert_eq!(runs[1].wait_exit(), 1);
    assert_contains(&runs[1].log(), "panic");

    host.assert_nothing_left();
    assert_eq!(files(&host), before);
    assert_eq!(sha256(&host.path(BOOT_DISK)), boot_sum);
    assert_eq!(fs::read_dir(host.path("tmp")).unwrap().count(), 0);
    assert!(!Path::new(&host.path("home/.local")).exists());
}

#[test]
#[ignore = "boots guests"]
fn a_given_data_directory_and_extra_drives_are_used_but_never_written() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"useTpm": true})));
    let mut vm = host.boot();
    vm.sh("tpm-nv write original");
    let uuid = vm.sh("show uuid");
    vm.shut_down();

    for disk in ["drive.raw", "blockdev.raw"] {
        host.write(disk, "original\n".repeat(512));
    }
    let extra = format!(
        "-drive if=none,id=a,format=raw,file={} -device virtio-blk-pci,drive=a,addr=0x1d \
         -blockdev file,node-name=b,filename={}",
        host.path("drive.raw"),
        host.path("blockdev.raw")
    );
    let extra: Vec<_> = extra.split(' ').collect();
    host.write_spec(&manifest(json!({"useTpm": true, "extraArgs": extra})));
    // Taking the lock would write to its file.
    let before = files(&host);
    let mut vm = host.boot_with(&["--ephemeral"]);
    assert_eq!(vm.sh("show uuid"), uuid);
    assert_eq!(vm.sh("tpm-nv read"), "original");
    vm.sh("tpm-nv write changed");
    // The root bus comes before the ports, and so before the boot disk.
    assert_eq!(vm.sh("head -n 1 /dev/vda"), "original");
    vm.sh("echo changed | dd of=/dev/vda conv=fsync");
    let warnings = &vm.status()["warnings"];
    assert!(mentions(warnings, "`-blockdev`") && !mentions(warnings, "`-drive`"));
    vm.shut_down();
    assert_eq!(files(&host), before);
}

#[test]
#[ignore = "starts QEMU"]
fn a_runner_configs_data_directory_is_copied_and_never_made() {
    let host = need!(Host::new());
    let config = runner_config(json!({"firmware": "uefi", "drives": []}));
    host.write_spec(&merged(config, json!({"/Runner": {"dataDir": "kept"}})));
    host.write("drive.raw", [0; 4096]);
    let command = |verb: &str, options: &[&str]| {
        let mut command = host.vmrunner();
        command
            .args([verb, "-c", SPEC, "--runtime-dir", RUNTIME_DIR])
            .args(options)
            .current_dir(host.path(""))
            .env("TMPDIR", host.path(""))
            .env("VMRUNNER_ACCEL", fixtures::accelerator());
        command
    };
    start_and_stop(&host, command("run", &["--ephemeral"]));
    for verb in ["plan", "doctor"] {
        for options in [&[][..], &["--ephemeral"]] {
            Finished::of(&mut command(verb, options)).success();
        }
    }
    assert_eq!(names_in(&host, ""), [SPEC, "drive.raw"]);

    start_and_stop(&host, command("run", &[]));
    // What a fresh start would not have: other variables, and an older machine.
    let mut variables = host.read("kept/fw-vars.fd");
    variables[0] = 7;
    host.write("kept/fw-vars.fd", &variables);
    let mut record: Value = serde_json::from_slice(&host.read("kept/machine.json")).unwrap();
    record["machineType"] = "pc-q35-7.0".into();
    host.write("kept/machine.json", record.to_string());
    let before = files(&host);
    let mut copy = command("run", &["--ephemeral"]);
    copy.env("VMRUNNER_QEMU_ARGS", "-hda drive.raw");
    let mut copy = start_paused(&host, copy);
    assert_eq!(copy.status()["machineType"], "pc-q35-7.0");
    let drives = copy.client(&["qmp", "query-block"]).json();
    let drive = |name: &str| {
        let mut drives = drives.as_array().unwrap().iter();
        let drive = drives.find(|it| it["device"] == name).expect(name);
        drive["inserted"]["backing_file"].as_str().unwrap()
    };
    assert_eq!(fs::read(drive("pflash1")).unwrap(), variables);
    assert_contains(drive("ide0-hd0"), "drive.raw");
    copy.signal(Signal::SIGTERM);
    assert_eq!(copy.wait_exit(), 0);
    assert_eq!(files(&host), before);
}
