//! `--paused`, `--gdb`, `qmp`, `screenshot`, `--trace-qmp`, JSON logs and `plan`.

use std::fs;
use std::process::Stdio;

use nix::sys::signal::kill;

use crate::pty::Pty;
use crate::support::{
    BOOT_DISK, Finished, Host, Runner, SPEC, Signal, Value, assert_contains, json, manifest, need,
    run, skip, wait_for, wait_until,
};
use crate::{diskless, qemu_pid, start_paused, unattended};

const TICKET: &str = "s3cret-ticket";

#[test]
#[ignore = "starts QEMU"]
fn gdb_follows_a_paused_guest_from_reset_to_its_boot_sector() {
    need!(skip::program("gdb"));
    let host = need!(Host::new());
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({})));
    let mut vm = start_paused(&host, &["--gdb", "1234"]);
    let listeners = run(&["ss", "--no-header", "--listening", "--tcp", "--numeric"]);
    assert_eq!(listeners.lines().count(), 1);
    assert_contains(&listeners, "127.0.0.1:1234");

    let mut gdb = vec!["gdb", "--batch", "--nx"];
    for step in [
        "set remotetimeout 120",
        "target remote 127.0.0.1:1234",
        r#"printf "first=%x:%x\n", $cs, $pc"#,
        "hbreak *0x7c00",
        "continue",
        r#"printf "then=%x signature=%x\n", $pc, *(unsigned short *) 0x7dfe"#,
        "delete",
        "disconnect",
    ] {
        gdb.extend(["-ex", step]);
    }
    let session = run(&gdb);
    assert_contains(&session, "first=f000:fff0");
    assert_contains(&session, "then=7c00 signature=aa55");

    vm.wait_status("/state", "paused");
    vm.client(&["resume"]).success();
    assert_eq!(vm.status()["state"], "running");
    vm.client(&["stop", "--force"]).success();
    assert_eq!(vm.wait_exit(), 4);
}

/// Width and height.
#[track_caller]
fn png_size(image: &[u8]) -> (u32, u32) {
    assert!(image.starts_with(b"\x89PNG\r\n\x1a\n"));
    assert!(image.ends_with(b"IEND\xae\x42\x60\x82"));
    let number = |at: usize| u32::from_be_bytes(image[at..at + 4].try_into().unwrap());
    (number(16), number(20))
}

#[track_caller]
fn screenshot(host: &Host, vm: &Runner) -> Vec<u8> {
    vm.client(&["screenshot", &host.path("s.png")]).success();
    host.read("s.png")
}

#[test]
#[ignore = "starts QEMU"]
fn qmp_and_screenshot_show_the_machine() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let mut vm = start_paused(&host, &["--", "-device", "pci-testdev,id=extra"]);

    assert_eq!(
        vm.client(&["qmp", "query-status"]).json()["status"],
        "prelaunch"
    );
    let extra = r#"{"path": "/machine/peripheral/extra", "property": "type"}"#;
    assert_eq!(vm.client(&["qmp", "qom-get", extra]).json(), "pci-testdev");
    vm.client(&["qmp", "no-such"])
        .assert_failure(1, &["no-such"]);
    vm.client(&["qmp", "qom-get"])
        .assert_failure(1, &["missing"]);
    vm.client(&["qmp", "qom-get", "[]"])
        .assert_failure(2, &["JSON object"]);

    let blank = screenshot(&host, &vm);
    // The runner notices what is done behind its back.
    assert_eq!(vm.client(&["qmp", "cont"]).json(), json!({}));
    vm.wait_status("/state", "running");
    wait_for("the BIOS's text mode", || {
        match png_size(&screenshot(&host, &vm)) {
            (720, 400) => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
    let piped = host.client(&["screenshot", "-"]).output().unwrap().stdout;
    assert_eq!(png_size(&piped), (720, 400));
    assert_ne!(png_size(&blank), (720, 400));

    let nowhere = host.path("no/such.png");
    vm.client(&["screenshot", &nowhere])
        .assert_failure(1, &[&nowhere]);
    assert_eq!(
        Pty::spawn(&host.client(&["screenshot", "-"])).wait_exit(),
        2
    );
}

#[test]
#[ignore = "starts QEMU"]
fn the_json_log_traces_qmp_without_the_ticket() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({"display": {"spice": {"ticket": TICKET}}})));
    let options = ["--trace-qmp", "--log-format=json", "--log-level=trace"];
    let mut vm = start_paused(&host, &options);
    let by_hand = json!({"protocol": "spice", "password": TICKET}).to_string();
    vm.client(&["qmp", "set_password", &by_hand]).success();
    let plan = Finished::of(unattended(&host).arg("--dry-run"));
    let shown = [vm.status().to_string(), plan.success()];
    host.write(SPEC, "\"two\nlines");
    vm.wait_status("/specsRefused", 1);
    kill(qemu_pid(&vm), Signal::SIGKILL).unwrap();
    assert_eq!(vm.wait_exit(), 1);

    let log = vm.log();
    assert!(
        shown
            .iter()
            .chain([&log])
            .all(|text| !text.contains(TICKET))
    );
    let entries = log
        .lines()
        .map(|line| serde_json::from_str(line).expect(line));
    let entries: Vec<Value> = entries.collect();
    for entry in &entries {
        for key in ["timestamp", "level", "message"] {
            assert!(entry[key].is_string(), "{entry}");
        }
    }
    let count = |words: [&str; 2]| {
        let messages = entries
            .iter()
            .map(|entry| entry["message"].as_str().unwrap());
        messages
            .filter(|text| words.iter().all(|word| text.contains(word)))
            .count()
    };
    assert_eq!(count(["QMP -> ", r#""password":"<hidden>""#]), 2, "{log}");
    assert_eq!(count(["QMP <- ", r#""QMP""#]), 1, "{log}");
    let last = entries.last().unwrap();
    assert_eq!(last["level"], "ERROR");
    assert_contains(&last.to_string(), "SIGKILL");
}

#[test]
#[ignore = "starts QEMU"]
fn a_log_that_nobody_reads_holds_up_nothing() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let mut command = unattended(&host);
    command.args(["--paused", "--trace-qmp", "--log-level=warn"]);
    // The test's namespace ends it, should the test fail.
    let mut runner = command.stderr(Stdio::piped()).spawn().unwrap();
    let client = |args: &[&str]| Finished::of(&mut host.client(args)).success();
    client(&["wait", "paused", "--timeout", "3m"]);
    // Their trace is more than the pipe and the runner hold.
    for _ in 0..10 {
        client(&["qmp", "query-qmp-schema"]);
    }
    client(&["probe", "live"]);

    let (mut pipe, mut file) = (
        runner.stderr.take().unwrap(),
        fs::File::create(host.path("log")).unwrap(),
    );
    let reader = std::thread::spawn(move || std::io::copy(&mut pipe, &mut file));
    let log = || String::from_utf8(host.read("log")).unwrap();
    wait_until("word of the dropped lines", || {
        client(&["resize", "--cpus", "1"]);
        log().contains("dropped while nobody read")
    });
    client(&["stop"]);
    assert!(runner.wait().unwrap().success());
    reader.join().unwrap().unwrap();
    assert_contains(&log(), "QMP -> ");
    for line in log().lines().filter(|line| line.contains("dropped while")) {
        assert!(line.len() < 100, "it was glued to the line that was cut");
    }
}

#[test]
#[ignore = "starts QEMU"]
fn the_plan_is_what_runs_and_a_shell_reads_it_alike() {
    let host = need!(Host::new());
    host.bootable_disk("it's a $disk.raw", "");
    host.write_spec(&manifest(json!({"disks": [{"file": "it's a $disk.raw"}]})));
    let plan = |options: &[&str]| Finished::of(unattended(&host).arg("--dry-run").args(options));
    // The first start decides the UUID and the machine type.
    start_paused(&host, &[]).client(&["stop"]).success();
    let (readable, exact) = (plan(&[]).success(), plan(&["--json"]).json());
    let argv: Vec<String> = serde_json::from_value(exact["qemu"].clone()).unwrap();

    let vm = start_paused(&host, &[]);
    let running = fs::read_to_string(format!("/proc/{}/cmdline", qemu_pid(&vm))).unwrap();
    assert_eq!(running.split_terminator('\0').collect::<Vec<_>>(), argv);
    let echoed = readable.replacen(&argv[0], "printf '%s\\n'", 1);
    assert_eq!(run(&["sh", "-c", &echoed]), argv[1..].join("\n"));
}
