//! QEMU's backup jobs.

use std::time::Duration;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::bitmaps::CHANGES;
use crate::api::snapshot::Task;
use crate::lifecycle::{CallError, Copies};
use crate::qemu::qmp::{Qmp, TIMEOUT};
use crate::qemu::transit::stream::ask;

pub(super) const TARGET_PREFIX: &str = "vmr-target-";
const PREFIX: &str = "vmr-copy-";
/// Each has up to 1 MiB on its way. On a slow target, the guest's writes wait behind all of them.
const WORKERS: u32 = 8;

/// The node that a disk is copied to. It is also the name of that one's socket.
pub fn target(disk: &str) -> String {
    format!("{TARGET_PREFIX}{disk}")
}

pub async fn open(qmp: &Qmp, node: Value) -> Result<(), CallError> {
    ask(qmp, qmp::blockdev_add::NAME, node).await.map(drop)
}

/// A job never ends by itself, even if it fails: QEMU 10.0 aborts if one does while the guest is
/// being paused or reset. All begin together, as QEMU would first wait for those that run.
pub async fn begin(
    qmp: &Qmp,
    tasks: &[Task],
    source: impl Fn(&str) -> String,
) -> Result<(), CallError> {
    let job = |task: &Task, is_tuned: bool| {
        let mut job = json!({
            "job-id": format!("{PREFIX}{}", task.node),
            "device": source(&task.node),
            "target": target(&task.node),
            "sync": "full",
            "auto-finalize": false,
            "on-source-error": "stop",
            "on-target-error": "stop",
        });
        if task.since.is_some() {
            (job["sync"], job["bitmap"]) = (json!("bitmap"), json!(CHANGES));
            job["bitmap-mode"] = json!("never");
        }
        if is_tuned {
            job["x-perf"] = json!({"max-workers": WORKERS});
        }
        json!({"type": "blockdev-backup", "data": job})
    };
    let all =
        |is_tuned| json!({"actions": Value::from_iter(tasks.iter().map(|it| job(it, is_tuned)))});
    match ask(qmp, qmp::transaction::NAME, all(true)).await {
        // That option is not promised to stay.
        Err(CallError::Refused(why)) if why.contains("x-perf") => {
            ask(qmp, qmp::transaction::NAME, all(false)).await.map(drop)
        }
        result => result.map(drop),
    }
}

async fn ours(qmp: &Qmp) -> Result<Vec<Value>, CallError> {
    let all = ask(qmp, qmp::query_block_jobs::NAME, json!({})).await?;
    let is_ours = |it: &&Value| {
        it["device"]
            .as_str()
            .is_some_and(|id| id.starts_with(PREFIX))
    };
    Ok(all
        .as_array()
        .into_iter()
        .flatten()
        .filter(is_ours)
        .cloned()
        .collect())
}

/// Fails unless each of so many jobs is there and sound.
pub async fn query(qmp: &Qmp, count: usize) -> Result<Copies, CallError> {
    // Letting the guest go on clears `io-status`, but leaves a failed job paused.
    let is_paused = |jobs: &[Value]| jobs.iter().any(|it| it["paused"] == true);
    let mut jobs = ours(qmp).await?;
    if is_paused(&jobs) {
        // A sound one is too, if QEMU has answered in the midst of resetting a device.
        jobs = ours(qmp).await?;
    }
    let has = |status: &str| jobs.iter().any(|it| it["io-status"] == status);
    let problem = if has("nospace") {
        "there is no room left in the snapshot's folder"
    } else if has("failed") || is_paused(&jobs) {
        "a disk could not be read, or the snapshot's folder is full, too slow or failing"
    } else if jobs.len() != count {
        "someone else has ended the job that copies a disk"
    } else {
        let sum = |key: &str| jobs.iter().filter_map(|it| it[key].as_u64()).sum();
        return Ok(Copies {
            done: sum("offset"),
            total: sum("len"),
            are_whole: jobs.iter().all(|it| it["status"] == "pending"),
            busy: Vec::new(),
        });
    };
    Err(CallError::Refused(problem.into()))
}

/// What a job has written stays.
pub async fn end(qmp: &Qmp) -> Result<(), CallError> {
    let ended = async {
        loop {
            let jobs = ours(qmp).await?;
            if jobs.is_empty() {
                return Ok(());
            }
            for job in &jobs {
                let _ = ask(qmp, qmp::job_cancel::NAME, json!({"id": job["device"]})).await;
            }
            if jobs.iter().any(|it| it["status"] != "pending") {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    };
    let ended = tokio::time::timeout(TIMEOUT, ended).await;
    ended.unwrap_or(Err(CallError::Timeout))
}
