//! What the fault tests and the soak share.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::fs;

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::*;

pub const QEMU: &str = "qemu-system-x86";
pub const SWTPM: &str = "swtpm";
pub const UUID: &str = "data/uuid.txt";
pub const RECORD: &str = "data/machine.json";
pub const VARIABLES: &str = "data/fw-vars.fd";
pub const TPM_STATE: &str = "data/tpm2-00.permall";

pub fn host() -> Result<Host, skip::Lack> {
    skip::program("swtpm")?;
    Host::new()
}

/// A small machine with nothing to boot, for where the guest is not the subject.
pub fn empty_vm(vm: Value) -> Value {
    manifest(merged(json!({"maximumRam": "256Mi", "disks": []}), vm))
}

/// The test guest without a disk of its own, under any firmware. The first disk is `/dev/vda`.
pub fn guest_vm(vm: Value) -> Value {
    let file = |name| fixtures::fixture(name, "scripts/build-guest").unwrap();
    let options = fixtures::kernel_options();
    let (kernel, initrd) = (file("guest/vmlinuz"), file("guest/initrd"));
    let arguments = json!(["-kernel", kernel, "-initrd", initrd, "-append", options]);
    empty_vm(merged(json!({"extraArgs": arguments}), vm))
}

#[track_caller]
pub fn start_paused<'a>(host: &'a Host, options: &[&str]) -> Runner<'a> {
    let mut vm = host.start(host.run_command().arg("--paused").args(options));
    vm.wait_status("/state", "paused");
    vm
}

/// For a guest that has not run.
#[track_caller]
pub fn end(mut vm: Runner) {
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
}

/// This test's processes whose name, as the kernel shortens it, is `name`.
pub fn processes_named(host: &Host, name: &str) -> Vec<Pid> {
    let is_named = |pid: &Pid| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name)
    };
    let all = host.network.processes();
    all.into_iter().filter(is_named).collect()
}

#[track_caller]
pub fn process_named(host: &Host, name: &str) -> Pid {
    wait_for(name, || match processes_named(host, name)[..] {
        [pid] => Ok(pid),
        _ => Err(host.command_lines().join("\n")),
    })
}

#[track_caller]
pub fn signal_named(host: &Host, name: &str, signal: Signal) {
    kill(process_named(host, name), signal).unwrap();
}

/// The children of a killed runner end by themselves, a moment later.
#[track_caller]
pub fn wait_nothing_left(host: &Host) {
    wait_for("all processes and taps to go", || {
        match (host.command_lines(), host.network.taps()) {
            (processes, taps) if processes.is_empty() && taps.is_empty() => Ok(()),
            left => Err(format!("{left:?}")),
        }
    });
}

/// A field of `/proc/PID/status`.
#[track_caller]
pub fn process_status(pid: Pid, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mut fields = status.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(name, _)| *name == field).unwrap();
    value.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn kibibytes(pid: Pid, field: &str) -> u64 {
    let size = process_status(pid, field);
    size.trim_end_matches(" kB").parse().unwrap()
}

/// What each descriptor of a process is open on.
pub fn descriptors(pid: Pid) -> BTreeMap<usize, String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let describe = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?.display().to_string();
        Some((entry.file_name().to_str()?.parse().ok()?, target))
    };
    entries.filter_map(describe).collect()
}

/// Those of the UUID, the record and the variables that exist. Each must be whole.
#[track_caller]
pub fn identity(host: &Host) -> BTreeMap<&'static str, Vec<u8>> {
    let present = [UUID, RECORD, VARIABLES]
        .into_iter()
        .filter(|name| host.exists(name));
    let files: BTreeMap<_, _> = present.map(|name| (name, host.read(name))).collect();
    for (name, content) in &files {
        let is_whole = match *name {
            UUID => uuid::Uuid::try_parse_ascii(content.trim_ascii()).is_ok(),
            RECORD => serde_json::from_slice::<Value>(content)
                .is_ok_and(|record| record["machineType"].is_string()),
            _ => [128 << 10, 528 << 10].contains(&content.len()),
        };
        assert!(is_whole, "{name} is damaged: {} bytes", content.len());
    }
    files
}

/// A start needs no clean-up, and changes nothing that earlier ones have left of the identity.
#[track_caller]
pub fn assert_starts_as_the_same_machine(host: &Host) {
    let before = identity(host);
    end(start_paused(host, &[]));
    let after = identity(host);
    assert!(after.contains_key(UUID) && after.contains_key(RECORD));
    for (name, content) in before {
        assert!(after.get(name) == Some(&content), "{name} has changed");
    }
}

/// What a qcow2 disk holds. The image must be sound; a kill may leak clusters, which is exit 3.
#[track_caller]
pub fn qcow2_content(host: &Host, name: &str) -> Vec<u8> {
    let (image, flat) = (host.path(name), host.path("flat.raw"));
    let check = try_run(&["qemu-img", "check", "-f", "qcow2", &image]);
    assert!([0, 3].contains(&check.code), "{check:?}");
    run(&["qemu-img", "convert", "-f", "qcow2", &image, &flat]);
    host.read("flat.raw")
}
