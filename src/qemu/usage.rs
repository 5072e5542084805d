//! Asks QEMU what the guest has used.

use std::time::Duration;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::connection::Connection;
use super::qmp::Qmp;
use crate::api::status::{State, Status};
use crate::api::{AilmentKind, DeviceStatus, Usage};
use crate::machine::memory::BALLOON;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn usage(qemu: &Connection, status: &Status) -> Usage {
    let mut usage = Usage::default();
    if status.responsive && status.state != State::Starting {
        // QEMU would wait for the disk, and the guest for QEMU.
        if !(status.ailments.iter()).any(|it| it.kind == AilmentKind::DiskStalled) {
            usage.disks = disks(qemu, status).await;
        }
        // A paused guest cannot be asked, and its last answer may be from its boot.
        if status.state != State::Paused {
            usage.memory = memory(&qemu.qmp).await["stats"].clone();
        }
    }
    usage
}

async fn disks(qemu: &Connection, status: &Status) -> Vec<(String, Value)> {
    let reply = qemu
        .qmp
        .queue
        .execute(qmp::query_blockstats::NAME, json!({}), TIMEOUT);
    let reply = reply.await.unwrap_or_default();
    let stats = |disk: &DeviceStatus| {
        let node = disk.backend.as_ref().filter(|_| disk.kind == "disk")?;
        let found = reply
            .as_array()?
            .iter()
            .find(|it| it["node-name"] == *node)?;
        Some((disk.name.clone(), found["stats"].clone()))
    };
    status.devices.iter().filter_map(stats).collect()
}

async fn memory(qmp: &Qmp) -> Value {
    const LOOKS: u32 = 15;
    let path = format!("/machine/peripheral/{BALLOON}");
    let stats = async || {
        let arguments = json!({"path": path, "property": "guest-stats"});
        let reply = qmp.queue.execute(qmp::qom_get::NAME, arguments, TIMEOUT);
        reply.await.unwrap_or_default()
    };
    let old = stats().await;
    // A balloon driver reports once when it loads; without that there is none to ask.
    if old["last-update"].as_u64().is_none_or(|time| time == 0) {
        return old;
    }
    tokio::spawn(ask_guest_once(qmp.clone(), path.clone()));
    for _ in 0..LOOKS {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let new = stats().await;
        if new != old {
            return new;
        }
    }
    old
}

/// QEMU asks the guest only on a timer, which fires as soon as it is set.
async fn ask_guest_once(qmp: Qmp, path: String) {
    let property = "guest-stats-polling-interval".to_owned();
    let interval = |seconds: u32| qmp::qom_set {
        path: path.clone(),
        property: property.clone(),
        value: seconds.into(),
    };
    let _ = qmp.execute(&interval(60)).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    let _ = qmp.execute(&interval(0)).await;
}
