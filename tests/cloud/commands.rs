//! What a script does with a running guest: `wait --port` and `exec`. Also the seed's bytes.

use std::net::TcpStream;

use crate::support::network::ask_guest;
use crate::support::{
    BOOT_DISK, Finished, Host, Process, Runner, Signal, Value, assert_contains, json, manifest,
    need,
};
use crate::{host_port, sha256, start_paused, with_cloud_init};

/// Nothing listens there until a test says so.
const LATE_PORT: u16 = 7001;
const SILENT_PORT: u16 = 7003;

fn boot(host: &Host, vm: Value, cloud_init: Value) -> Runner<'_> {
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&with_cloud_init(manifest(vm), cloud_init));
    host.boot()
}

#[track_caller]
fn assert_user_data_is(vm: &mut Runner, path: &str) {
    assert_eq!(vm.sh("show seed user-data | sha256sum")[..64], sha256(path));
}

#[test]
#[ignore = "boots a guest"]
fn wait_port_returns_only_when_the_guest_listens() {
    let host = need!(Host::new());
    let forwards =
        [7000, LATE_PORT, SILENT_PORT].map(|port| json!({"hostPort": 0, "guestPort": port}));
    let networks = json!({"networks": [{"user": {"forwards": forwards}}]});
    let text = "#cloud-config\r\n# grüß \"dich\"\t \nmode: 0644\nanswer: no\n\n\n  ";
    let mut vm = boot(&host, networks, json!({"userData": text}));
    host.write("expected", text);
    assert_user_data_is(&mut vm, &host.path("expected"));
    let meta_data: Value = serde_json::from_str(&vm.sh("show seed meta-data")).unwrap();
    assert_eq!(meta_data["local-hostname"], "test");

    let status = vm.status();
    let address = |port| format!("127.0.0.1:{}", host_port(&status, port));
    vm.client(&["wait", "--port", "7000"]).success();
    assert_contains(&ask_guest(&address(7000)), "cpus=1");

    let port = LATE_PORT.to_string();
    let mut waiter = Process::spawn(&mut host.client(&["wait", "--port", &port]));
    let silent = SILENT_PORT.to_string();
    let mut in_vain = Process::spawn(&mut host.client(&["wait", "--port", &silent]));
    TcpStream::connect(address(LATE_PORT)).expect("QEMU itself accepts");
    let too_early = vm.client(&["wait", "--port", &port, "--timeout", "5"]);
    too_early.assert_failure(1, &[&port]);
    waiter.assert_alive("the guest listened");
    // Like a web server, it says nothing until it is asked.
    vm.sh(&format!(
        "setsid nc -ll -p {port} -e cat </dev/null >/dev/null 2>&1 &"
    ));
    assert_eq!(waiter.wait_exit(), 0);

    let unforwarded = vm.client(&["wait", "--port", "7002"]);
    assert_ne!(unforwarded.code, 0);
    assert_contains(&unforwarded.stderr, "7002");

    // Another VM has the runtime directory by the time of its next look.
    in_vain.signal(Signal::SIGSTOP);
    vm.shut_down();
    let _next = start_paused(&host, host.run_command());
    in_vain.signal(Signal::SIGCONT);
    assert_eq!(in_vain.wait_exit(), 1);
    assert_contains(&in_vain.log(), "the VM has stopped");
}

#[test]
#[ignore = "boots a guest"]
fn exec_returns_the_status_and_output_of_a_command() {
    let host = need!(Host::new());
    let binary: Vec<u8> = (0..=255).cycle().take(70_000).collect();
    host.write("user-data", [b"#!/bin/sh\n", &binary[..]].concat());
    let mut vm = boot(&host, json!({}), json!({"userDataFile": "user-data"}));
    assert_user_data_is(&mut vm, &host.path("user-data"));
    vm.client(&["wait", "booted"]).success();
    let exec = |args: &[&str]| Finished::of(&mut host.client(&[&["exec"], args].concat()));

    let failed = exec(&["--", "sh", "-c", "echo out; printf err >&2; exit 7"]);
    assert_eq!(
        (failed.code, &*failed.stdout, &*failed.stderr),
        (7, "out\n", "err")
    );
    let words = exec(&["--", "printf", "[%s]", "a b", "", "$HOME", "--timeout"]);
    assert_eq!(words.success(), "[a b][][$HOME][--timeout]");
    assert_eq!(exec(&["--", "sh", "-c", "kill -9 $$"]).code, 128 + 9);

    let mut to_file = host.client(&["exec", "--", "show", "seed", "user-data"]);
    to_file.stdout(std::fs::File::create(host.path("output")).unwrap());
    assert!(to_file.status().unwrap().success());
    assert!(
        host.read("output") == host.read("user-data"),
        "bytes differ"
    );

    exec(&["--timeout", "1", "--", "sleep", "3600"]).assert_failure(125, &["timed out"]);
    exec(&["--", "no-such-program"]).assert_failure(125, &["no-such-program"]);

    // More than the agent itself would keep.
    let flood = exec(&["--", "dd", "if=/dev/zero", "bs=1M", "count=17"]);
    assert_eq!(
        (flood.code, flood.stdout.len()),
        (0, 17 << 20),
        "{}",
        flood.stderr
    );
    assert_eq!(exec(&["--", "echo", "still here"]).success(), "still here");

    vm.sh("agent absent");
    vm.wait_status("/guest/booted", false);
    exec(&["--timeout", "5", "--", "true"]).assert_failure(125, &["agent"]);
    vm.shut_down();
    exec(&["--", "true"]).assert_failure(125, &[]);
}
