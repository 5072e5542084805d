//! Asks QEMU about the state of its disks and CD drives.

use futures_util::future::try_join_all;
use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::qmp::{Qmp, TIMEOUT};
use super::snapshot::bitmaps;
use crate::lifecycle::{BusyQueue, CallError, Disc};
use crate::machine::disk::Attached;

/// Not by `query-blockstats`, which takes a lock that a hung disk may hold, and then stops the
/// guest. A QEMU that has dropped this unstable command refuses it, and so has no busy queue.
///
/// All queries go out at once, and so are ahead of a pause, which waits for the disks.
pub(super) async fn busy_queues(
    qmp: &Qmp,
    disks: &[Attached],
) -> Result<Vec<BusyQueue>, CallError> {
    let look = async |disk: &Attached, index| {
        let path = format!("/machine/peripheral/{}/virtio-backend", disk.controller);
        let queue = json!({"path": path, "queue": index});
        let status = (qmp.queue).execute("x-query-virtio-queue-status", queue, TIMEOUT);
        match status.await {
            Ok(status) if status["inuse"].as_u64() > Some(0) => Ok(Some(BusyQueue {
                node: disk.node.clone(),
                index,
                completed: status["used-idx"].as_u64().unwrap_or_default(),
            })),
            Ok(_) | Err(CallError::Refused(_)) => Ok(None),
            Err(error) => Err(error),
        }
    };
    let mut looks = Vec::new();
    for disk in disks {
        looks.extend(disk.queues.clone().map(|index| look(disk, index)));
    }
    Ok(try_join_all(looks).await?.into_iter().flatten().collect())
}

pub(super) async fn discs(qmp: &Qmp) -> Result<Vec<Disc>, CallError> {
    let drives = (qmp.queue).execute(qmp::query_block::NAME, json!({}), TIMEOUT);
    let disc = |drive: &Value| {
        let file = drive["inserted"]["file"].as_str();
        Some(Disc {
            drive: drive["qdev"].as_str()?.to_owned(),
            file: file.filter(|_| drive["tray_open"] != true)?.to_owned(),
        })
    };
    let drives = drives.await?;
    Ok((drives.as_array().into_iter().flatten().filter_map(disc)).collect())
}

/// Returns the disk's size, which may have been larger already. QEMU would as readily shrink it.
pub async fn grow(qmp: &Qmp, node: &str, size: u64) -> Result<u64, CallError> {
    let name = qmp::query_named_block_nodes::NAME;
    let nodes = qmp
        .queue
        .execute(name, json!({"flat": true}), TIMEOUT)
        .await?;
    let mut nodes = nodes.as_array().into_iter().flatten();
    let own = nodes.find(|it| it["node-name"] == node);
    let now = own.and_then(|it| it["image"]["virtual-size"].as_u64());
    let now = now.ok_or_else(|| CallError::Refused(format!("it has no size for {node}")))?;
    if size > now {
        // QEMU refuses to grow a disk for as long as a crash has left it such a bitmap.
        for (name, _) in own
            .iter()
            .flat_map(|it| bitmaps::ours(it))
            .filter(|(_, is_sound)| !is_sound)
        {
            bitmaps::remove(qmp, node, &name).await?;
        }
        let resize = json!({"node-name": node, "size": size});
        qmp.queue
            .execute(qmp::block_resize::NAME, resize, TIMEOUT)
            .await?;
    }
    Ok(size.max(now))
}
