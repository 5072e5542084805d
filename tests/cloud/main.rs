//! From a cloud image to a login or a test result, with the real binary.

// Helpers fail as tests do.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod appliances;
mod cache;
mod commands;
mod downloads;
mod ephemeral;
mod images;
mod login;
mod recipes;
mod server;
mod systemd;
mod user;

use std::fs;
use std::process::Command;

use support::skip::Lack;
use support::{Host, Runner, Signal, Value, fixtures, run};

fn cloud_guest() -> Result<String, Lack> {
    fixtures::fixture("cloud-guest/disk.qcow2", "scripts/build-cloud-guest")
}

fn project_file(name: &str) -> String {
    fs::read_to_string(format!("{}/{name}", fixtures::PROJECT)).unwrap()
}

/// Like `str::replace`, but the text must be there.
#[track_caller]
fn replaced(text: &str, old: &str, new: &str) -> String {
    support::assert_contains(text, old);
    text.replace(old, new)
}

fn sha256(path: &str) -> String {
    run(&["sha256sum", path])[..64].to_owned()
}

/// Sorted, with the hidden ones.
fn names_in(host: &Host, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(host.path(folder)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn with_cloud_init(mut manifest: Value, cloud_init: Value) -> Value {
    manifest["spec"]["cloudInit"] = cloud_init;
    manifest
}

/// Goes as far as a QEMU that has opened the disks.
#[track_caller]
fn start_paused<'host>(host: &'host Host, mut command: Command) -> Runner<'host> {
    let mut runner = host.start(command.arg("--paused"));
    runner.wait_status("/state", "paused");
    runner
}

/// Has the disks made, without the cost of a boot.
#[track_caller]
fn start_and_stop(host: &Host, command: Command) {
    let mut runner = start_paused(host, command);
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);
}

fn host_port(status: &Value, guest_port: u16) -> u64 {
    let mut forwards = status["forwards"].as_array().unwrap().iter();
    let forward = forwards.find(|forward| forward["guestPort"] == guest_port);
    forward.unwrap()["hostPort"].as_u64().unwrap()
}
