//! Whatever dies, hangs or fills up: nothing is lost, nothing is left running, and the message
//! names the cause. docs/promises.md lists what each test holds.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod common;
mod compatibility;
mod confinement;
mod deaths;
mod disks;
mod full_disk;
mod guests;
mod hangs;
mod hosts;
mod kept;
mod locks;
mod plugging;
mod promises;
mod secrets;
#[path = "../operate/shell.rs"]
mod shell;
mod sickness;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use support::{Host, run};

/// For `--listen`. Each test has its own loopback.
const LISTEN: &str = "127.0.0.1:9100";

/// The whole response, status line included.
fn http_get(path: &str) -> String {
    let mut server = TcpStream::connect(LISTEN).unwrap();
    let request = format!("GET {path} HTTP/1.0\r\n\r\n");
    server.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    server.read_to_string(&mut response).unwrap();
    response
}

/// Returns its path. A file that this process wrote could still be open in a child that another
/// test is forking, and so not run; hence the copy.
fn program(host: &Host, name: &str, script: &str) -> String {
    host.write(".script", script);
    run(&["install", &host.path(".script"), &host.path(name)]);
    host.path(name)
}

/// A stand-in for QEMU or swtpm that never says a word. Its process is named `sleep`.
fn mute_program(host: &Host) -> String {
    program(host, "mute", "#!/bin/sh\nexec sleep 1000\n")
}

/// `command` as the last arguments of `wrapper`.
fn wrapped(wrapper: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(wrapper[0]);
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some((name, value?)));
    outer.env_clear().envs(variables).args(&wrapper[1..]);
    outer.arg(command.get_program()).args(command.get_args());
    outer
}

/// Makes the folder, and mounts a file system from memory on it.
fn mount(host: &Host, folder: &str, kind: &str, options: &str) {
    std::fs::create_dir_all(host.path(folder)).unwrap();
    run(&["mount", "-t", kind, "-o", options, kind, &host.path(folder)]);
}
