//! Operating and debugging a VM from the command line, with the real binary.

// Helpers fail as tests do.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod agreement;
mod background;
mod console;
mod control;
mod copying;
mod crashes;
mod crowds;
mod debugging;
mod doctor;
mod executing;
mod finding;
mod fitting_in;
mod keys;
mod metrics;
mod namesakes;
mod pty;
mod removing;
mod shell;
mod status;
mod stopping;
mod surroundings;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use nix::unistd::Pid;
use support::fixtures::{self, VMRUNNER};
use support::{DATA_DIR, Finished, Host, RUNTIME_DIR, Runner, SPEC, Value, json, manifest, merged};

/// The binary with an empty environment, for tests that need no QEMU.
fn vmrunner(args: &[&str]) -> Command {
    let mut command = Command::new(VMRUNNER);
    command.env_clear().args(args);
    command
}

#[track_caller]
fn ask(args: &[&str]) -> Finished {
    Finished::of(&mut vmrunner(args))
}

/// Like `Host::run_command`, but with nobody on the serial port.
fn unattended(host: &Host) -> Command {
    let mut command = host.vmrunner();
    command
        .args(["--config", &host.path(SPEC)])
        .args(["--data-dir", &host.path(DATA_DIR)])
        .args(["--runtime-dir", &host.path(RUNTIME_DIR)])
        .args(["--accel", &fixtures::accelerator()]);
    command
}

/// A machine with firmware and no guest.
fn diskless(vm: Value) -> Value {
    manifest(merged(json!({"disks": []}), vm))
}

#[track_caller]
fn start_paused<'host>(host: &'host Host, options: &[&str]) -> Runner<'host> {
    let mut runner = host.start(unattended(host).arg("--paused").args(options));
    runner.wait_status("/state", "paused");
    runner
}

/// A client of the control socket that has sent these bytes.
fn raw_client(host: &Host, bytes: &str) -> UnixStream {
    let mut socket = UnixStream::connect(host.path(&socket_name())).unwrap();
    socket.set_read_timeout(Some(support::PATIENCE)).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

fn qemu_pid(vm: &Runner) -> Pid {
    Pid::from_raw(serde_json::from_value(vm.status()["pids"]["qemu"].take()).unwrap())
}

fn socket_name() -> String {
    format!("{RUNTIME_DIR}/control.sock")
}

/// What a table has beside `label`.
#[track_caller]
fn row<'a>(table: &'a str, label: &str) -> &'a str {
    let beside = |line: &'a str| line.strip_prefix(label)?.strip_prefix("  ");
    match table.lines().find_map(beside) {
        Some(text) => text.trim(),
        None => panic!("no row `{label}` in:\n{table}"),
    }
}

fn manual() -> String {
    std::fs::read_to_string(format!("{}/docs/commands.md", fixtures::PROJECT)).unwrap()
}
