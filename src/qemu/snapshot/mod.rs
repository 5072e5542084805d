//! Has QEMU copy disks as they were at one instant.
//!
//! ```text
//! device ──> copy-before-write ──> disk
//!               ▲        └───────> target (NBD) <──┐
//!        snapshot-access ──────────> backup job ───┘
//! ```
//!
//! Before the guest overwrites anything, the filter puts the old content into the target, and the
//! job copies the rest. The job's own filter would fail the guest's write if the target failed.
//! Ours fails only the job, and a target that hangs is cut off by closing its socket.

pub mod bitmaps;
mod filters;
pub mod jobs;
pub mod outline;
pub mod pages;

pub use filters::give_target;

use qapi::{Command, qmp};
use serde_json::json;

use super::connection::Connection;
use super::disks;
use super::qmp::Qmp;
use super::transit::stream::{ask, explain};
use crate::lifecycle::{CallError, Chore, Reply};

const DEAF: &str = "its storage daemon does not answer; check that storage";

/// For a chore that [`Chore::is_for_copies`].
pub async fn perform(chore: &Chore, qemu: &Connection) -> Result<Reply, String> {
    let work = carry_out(chore, &qemu.qmp);
    let result = match chore {
        Chore::Prepare(_) | Chore::Stop | Chore::Fix(_) => qemu.unless_deaf(work).await,
        _ => Some(work.await),
    };
    result.ok_or(DEAF)?.map_err(explain)
}

async fn carry_out(chore: &Chore, qmp: &Qmp) -> Result<Reply, CallError> {
    match chore {
        Chore::Prepare(order) => {
            filters::prepare(qmp, order).await?;
            for task in &order.tasks {
                bitmaps::renew(qmp, task).await?;
            }
        }
        Chore::Stop => filters::stop(qmp).await?,
        Chore::Fix(order) => filters::insert(qmp, order).await?,
        Chore::Release => drop(ask(qmp, qmp::cont::NAME, json!({})).await?),
        Chore::BeginCopies(order) => jobs::begin(qmp, &order.tasks, filters::view).await?,
        Chore::QueryCopies { count, watched } => {
            let mut copies = jobs::query(qmp, *count).await?;
            copies.busy = disks::busy_queues(qmp, watched).await?;
            return Ok(Reply::Copies(copies));
        }
        Chore::Clear { failed } => {
            filters::await_stray_copies(qmp).await?;
            filters::clear(qmp).await?;
            for task in failed.iter().flat_map(|order| &order.tasks) {
                filters::close_unused(qmp, task).await?;
                bitmaps::withdraw(qmp, task).await?;
            }
        }
        _ => {}
    }
    Ok(Reply::Done)
}
