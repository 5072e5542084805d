//! Disks, NICs, forwards and memory that change while the guest runs.

mod failures;
mod forwards;
mod growth;
mod memory;
mod plugging;
mod revisions;

use crate::support::*;

fn disk(name: &str) -> Value {
    json!({"name": name, "file": format!("{name}.raw"), "size": "4Mi"})
}

/// With the boot disk before these.
fn with_disks(disks: &[Value]) -> Value {
    json!({"disks": Value::from([&[json!({"file": BOOT_DISK})], disks].concat())})
}

/// Returns once the edit has had its effect, or cannot have it.
fn edit(host: &Host, vm: &Value) -> Finished {
    host.write_spec(&manifest(vm.clone()));
    Finished::of(&mut host.client(&["wait", "applied"]))
}

#[track_caller]
fn device(vm: &Runner, name: &str) -> Value {
    let status = vm.status();
    let mut devices = status["devices"].as_array().unwrap().iter();
    devices
        .find(|it| it["name"] == name)
        .cloned()
        .unwrap_or_default()
}

/// A shell's word for the guest's device of the disk with this name.
fn node(name: &str) -> String {
    format!("/dev/$(show disks | awk '/serial={name}$/ {{print $2}}')")
}

const SERIALS: &str = "show disks | sed 's/.*serial=//' | xargs";
