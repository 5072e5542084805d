//! QEMU's dirty bitmaps, which say what has been written since a snapshot.

use qapi::{Command, qmp};
use serde_json::{Value, json};

use crate::api::snapshot::{BITMAP_PREFIX, Task};
use crate::lifecycle::CallError;
use crate::qemu::qmp::Qmp;
use crate::qemu::transit::stream::ask;

/// That of the clusters of a snapshot's images, which are written whole or not at all.
const GRANULARITY: u32 = 64 << 10;
/// What a job is to copy. It lasts only as long as its node.
pub(super) const CHANGES: &str = "vmr-changes";

/// Of a node that QEMU has described, each with whether it has seen every write.
pub fn ours(node: &Value) -> impl Iterator<Item = (String, bool)> {
    let all = node["dirty-bitmaps"].as_array().into_iter().flatten();
    all.filter_map(|it| {
        let name = it["name"]
            .as_str()
            .filter(|it| it.starts_with(BITMAP_PREFIX))?;
        Some((
            name.to_owned(),
            it["recording"] == true && it["inconsistent"] != true,
        ))
    })
}

/// It may come before the instant: a block too many only makes the next snapshot larger.
pub async fn renew(qmp: &Qmp, task: &Task) -> Result<(), CallError> {
    for name in &task.outdated {
        remove(qmp, &task.node, name).await?;
    }
    if let Some(name) = &task.bitmap {
        let bitmap = json!({
            "node": task.node,
            "name": name,
            "granularity": GRANULARITY,
            "persistent": task.is_lasting,
        });
        ask(qmp, qmp::block_dirty_bitmap_add::NAME, bitmap).await?;
    }
    Ok(())
}

/// After a failure. It would take the place of one that is of use.
pub async fn withdraw(qmp: &Qmp, task: &Task) -> Result<(), CallError> {
    match &task.bitmap {
        Some(name) => remove(qmp, &task.node, name).await,
        None => Ok(()),
    }
}

/// One that QEMU will not remove does no harm.
pub async fn remove(qmp: &Qmp, node: &str, name: &str) -> Result<(), CallError> {
    let bitmap = json!({"node": node, "name": name});
    match ask(qmp, qmp::block_dirty_bitmap_remove::NAME, bitmap).await {
        Ok(_) | Err(CallError::Refused(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Gives each task's `source` the changes so far. The disk's own bitmap goes on as it is, so that a
/// failure loses nothing, and several snapshots can have one base.
pub async fn hold_changes(
    qmp: &Qmp,
    tasks: &[Task],
    source: impl Fn(&str) -> String,
) -> Result<(), CallError> {
    let steps = |task: &Task| {
        let (node, since) = (source(&task.node), task.since.as_ref()?);
        let empty =
            json!({"node": node, "name": CHANGES, "granularity": GRANULARITY, "disabled": true});
        let from = json!({"node": task.node, "name": since});
        let filled = json!({"node": node, "target": CHANGES, "bitmaps": [from]});
        Some([
            json!({"type": "block-dirty-bitmap-add", "data": empty}),
            json!({"type": "block-dirty-bitmap-merge", "data": filled}),
        ])
    };
    let actions = Vec::from_iter(tasks.iter().filter_map(steps).flatten());
    if !actions.is_empty() {
        ask(qmp, qmp::transaction::NAME, json!({"actions": actions})).await?;
    }
    Ok(())
}
