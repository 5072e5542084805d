//! Puts the nodes of a snapshot between a running guest and its disks, and takes them out again.

use std::os::fd::OwnedFd;
use std::time::Duration;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::jobs::{self, TARGET_PREFIX, target};
use super::{bitmaps, outline};
use crate::api::snapshot::{Order, Task};
use crate::lifecycle::CallError;
use crate::machine::disk::{FILTER_PREFIX, WRITE_PATIENCE_SECONDS, device_id};
use crate::qemu::qmp::{Qmp, TIMEOUT};
use crate::qemu::transit::stream::ask;

const VIEW_PREFIX: &str = "vmr-view-";

/// A stop flushes the disks.
const STOP_TIMEOUT: Duration = Duration::from_secs(100);

pub(super) fn view(disk: &str) -> String {
    format!("{VIEW_PREFIX}{disk}")
}

pub async fn give_target(qmp: &Qmp, task: &Task, socket: OwnedFd) -> Result<(), CallError> {
    let name = json!({"fdname": target(&task.node)});
    let given = (qmp.queue).execute_with(qmp::getfd::NAME, name, Some(socket), TIMEOUT);
    given.await.map(drop)
}

pub(super) async fn close_unused(qmp: &Qmp, task: &Task) -> Result<(), CallError> {
    let name = json!({"fdname": target(&task.node)});
    unless_refused(ask(qmp, qmp::closefd::NAME, name).await)
}

fn unless_refused(result: Result<Value, CallError>) -> Result<(), CallError> {
    match result {
        Ok(_) | Err(CallError::Refused(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(super) async fn prepare(qmp: &Qmp, order: &Order) -> Result<(), CallError> {
    // What an earlier snapshot had to leave.
    let nodes = clear(qmp).await?;
    for task in &order.tasks {
        let disk = nodes.iter().find(|it| it["node-name"] == task.node);
        if disk.is_none_or(|it| it["image"]["virtual-size"] != task.size) {
            return Err(CallError::Refused(
                "a disk has grown meanwhile; try again".into(),
            ));
        }
        let name = target(&task.node);
        let node = json!({
            "driver": "nbd",
            "node-name": name,
            "server": {"type": "fd", "str": name},
            "export": task.node,
            "discard": "unmap",
        });
        ask(qmp, qmp::blockdev_add::NAME, node).await?;
    }
    Ok(())
}

pub(super) async fn stop(qmp: &Qmp) -> Result<(), CallError> {
    (qmp.queue.execute(qmp::stop::NAME, json!({}), STOP_TIMEOUT))
        .await
        .map(drop)
}

/// Only while the guest is stopped. That makes one instant of all disks, and QEMU 7.2 aborts if a
/// node is added above a disk whose I/O thread is at work.
pub(super) async fn insert(qmp: &Qmp, order: &Order) -> Result<(), CallError> {
    for task in &order.tasks {
        let (disk, target) = (&task.node, target(&task.node));
        if order.with_memory {
            activate(qmp, disk).await?;
            activate(qmp, &target).await?;
        }
        let filter = format!("{FILTER_PREFIX}{disk}");
        let mut node = json!({
            "driver": "copy-before-write",
            "node-name": filter,
            "file": disk,
            "target": target,
            "discard": "unmap",
            "on-cbw-error": "break-snapshot",
            "cbw-timeout": WRITE_PATIENCE_SECONDS,
        });
        if let Some(since) = &task.since {
            node["bitmap"] = json!({"node": disk, "name": since});
        }
        ask(qmp, qmp::blockdev_add::NAME, node).await?;
        attach(qmp, disk, &filter).await?;
        let view = json!({"driver": "snapshot-access", "node-name": view(disk), "file": filter});
        ask(qmp, qmp::blockdev_add::NAME, view).await?;
    }
    bitmaps::hold_changes(qmp, &order.tasks, view).await
}

/// QEMU has let go of its disks at the end of the stream, which it cannot do under a filter. Before
/// version 10, only an export takes one back without running the guest. That one then fails for
/// want of a server.
async fn activate(qmp: &Qmp, node: &str) -> Result<(), CallError> {
    let active = json!({"node-name": node, "active": true});
    match ask(qmp, "blockdev-set-active", active).await {
        Err(CallError::Refused(_)) => {
            let export = json!({"type": "nbd", "id": "vmr-activation", "node-name": node});
            let result = ask(qmp, qmp::block_export_add::NAME, export).await;
            // Someone has started one over QMP.
            if result.is_ok() {
                ask(
                    qmp,
                    qmp::block_export_del::NAME,
                    json!({"id": "vmr-activation"}),
                )
                .await?;
            }
            unless_refused(result)
        }
        result => result.map(drop),
    }
}

async fn attach(qmp: &Qmp, disk: &str, node: &str) -> Result<Value, CallError> {
    let path = format!("/machine/peripheral/{}", device_id(disk));
    let drive = json!({"path": path, "property": "drive", "value": node});
    ask(qmp, qmp::qom_set::NAME, drive).await
}

/// A write that has given up on the target leaves its copy running. QEMU before 10.0.10 can hang
/// for good if that ends while a node is being removed. An empty transaction waits for all
/// requests, and the query for the I/O thread to be done with them.
pub(super) async fn await_stray_copies(qmp: &Qmp) -> Result<(), CallError> {
    ask(qmp, qmp::transaction::NAME, json!({"actions": []})).await?;
    outline::nodes(qmp, true).await.map(drop)
}

/// Whatever there is of a snapshot, from the top down. Returns the nodes that QEMU had.
pub(super) async fn clear(qmp: &Qmp) -> Result<Vec<Value>, CallError> {
    jobs::end(qmp).await?;
    let nodes = outline::nodes(qmp, true).await?;
    for prefix in [VIEW_PREFIX, FILTER_PREFIX, TARGET_PREFIX] {
        let names = nodes.iter().filter_map(|it| it["node-name"].as_str());
        for (name, disk) in names.filter_map(|it| Some((it, it.strip_prefix(prefix)?))) {
            if prefix == FILTER_PREFIX {
                // The guest may have ejected the device.
                unless_refused(attach(qmp, disk, disk).await)?;
            }
            ask(qmp, qmp::blockdev_del::NAME, json!({"node-name": name})).await?;
        }
    }
    Ok(nodes)
}
