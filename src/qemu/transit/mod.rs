//! Has QEMU send a guest to a file or to another QEMU, and receive one.

mod particulars;
pub mod receiving;
mod sata;
mod sending;
pub mod stream;

use super::connection::Connection;
use crate::lifecycle::{CallError, Chore, Reply};

/// For a chore that [`Chore::is_for_qemu`].
pub async fn perform(chore: &Chore, qemu: &Connection) -> Result<Reply, String> {
    let qmp = &qemu.qmp;
    let done = |()| Reply::Done;
    let result = match chore {
        Chore::Inspect => particulars::inspect(qmp).await.map(Reply::Particulars),
        Chore::Send(None) => sending::to_state(qmp).await.map(done),
        Chore::Send(Some(address)) => return sending::to_standby(qemu, address).await.map(done),
        Chore::QueryStream => match stream::query(qmp).await {
            // It answers nothing while it is busy with the stream.
            Err(CallError::Timeout) => Ok(Reply::Done),
            result => result.map(Reply::Stream),
        },
        Chore::TakeBack { is_paused } => sending::take_back(qmp, *is_paused).await.map(done),
        Chore::Blink => stream::blink(qmp).await.map(done),
        _ => Ok(Reply::Done),
    };
    result.map_err(stream::explain)
}
