//! Asks QEMU what there is to copy.

use std::path::PathBuf;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::bitmaps;
use crate::api::snapshot::{Outline, Source};
use crate::lifecycle::CallError;
use crate::machine::Machine;
use crate::machine::disk::Attached;
use crate::machine::firmware::VARIABLES_FILE;
use crate::qemu::qmp::Qmp;
use crate::qemu::transit::stream::ask;

pub(super) async fn nodes(qmp: &Qmp, is_flat: bool) -> Result<Vec<Value>, CallError> {
    let name = qmp::query_named_block_nodes::NAME;
    match ask(qmp, name, json!({"flat": is_flat})).await? {
        Value::Array(nodes) => Ok(nodes),
        _ => Err(CallError::Refused("it lists no disks".into())),
    }
}

/// `qmp` leads to a process that has the machine's writable disks open under their own names.
pub async fn outline(qmp: &Qmp, machine: &Machine) -> Result<Outline, CallError> {
    let nodes = nodes(qmp, false).await?;
    let disks = machine
        .devices
        .iter()
        .filter_map(|it| Some((&it.id, Attached::of(it)?)));
    let disks = Vec::from_iter(disks.filter(|(_, disk)| !disk.read_only));
    let source = |(id, disk): &(&String, Attached)| {
        let node = nodes.iter().find(|it| it["node-name"] == disk.node);
        let text = || format!("disk {} is just coming or going; try again", disk.label);
        let node = node.ok_or_else(|| CallError::Refused(text()))?;
        let backing = std::iter::successors(Some(&node["image"]), |it| it.get("backing-image"));
        Ok(Source {
            id: (*id).clone(),
            label: disk.label.clone(),
            node: disk.node.clone(),
            size: node["image"]["virtual-size"].as_u64().unwrap_or_default(),
            bitmaps: bitmaps::ours(node).collect(),
            why_forgetful: why_forgetful(node).map(str::to_owned),
            backing_files: backing
                .skip(1)
                .filter_map(|it| path(&it["filename"]))
                .collect(),
        })
    };
    let is_written =
        |it: &&Value| (it["drv"] == "file" || it["drv"] == "host_device") && it["ro"] == false;
    let is_foreign = |file: &PathBuf| {
        !file.ends_with(VARIABLES_FILE)
            && !file.starts_with("/proc/self/fd")
            && disks.iter().all(|(_, disk)| disk.path != *file)
    };
    let written = nodes
        .iter()
        .filter(is_written)
        .filter_map(|it| path(&it["file"]));
    Ok(Outline {
        disks: disks.iter().map(source).collect::<Result<_, _>>()?,
        left_out: written.filter(is_foreign).collect(),
    })
}

fn path(name: &Value) -> Option<PathBuf> {
    name.as_str().map(PathBuf::from)
}

/// Between two runs, such a disk can change in ways that a bitmap in it does not note.
fn why_forgetful(node: &Value) -> Option<&'static str> {
    let (image, details) = (&node["image"], &node["image"]["format-specific"]["data"]);
    if node["drv"] != "qcow2" {
        Some("it is raw")
    } else if details["compat"] == "0.10" {
        Some("it has version 2 of qcow2")
    } else if details.get("data-file").is_some() {
        Some("its data is in a file of its own")
    } else if image["snapshots"]
        .as_array()
        .is_some_and(|it| !it.is_empty())
    {
        Some("it has internal snapshots")
    } else if node["ro"] == true {
        Some("the VM was saved then, or the disk was not writable")
    } else {
        None
    }
}
