//! Makes a socket a client of QEMU's VNC server, which needs no port for that.

use std::os::fd::{AsRawFd, OwnedFd};

use qapi::{Command, qmp};
use serde_json::json;

use super::qmp::{Qmp, TIMEOUT};
use super::transit::stream::ask;
use crate::api::Refusal;

pub(super) async fn attach(qmp: &Qmp, socket: &OwnedFd) -> Result<(), Refusal> {
    let failed = |error: &dyn std::fmt::Display| {
        Refusal::Failed(format!("QEMU does not show the screen: {error}"))
    };
    let servers = ask(qmp, qmp::query_vnc_servers::NAME, json!({})).await;
    if servers.map_err(|it| failed(&it))? == json!([]) {
        let why = "raw arguments choose its display; add `display.vnc` to the spec";
        return Err(failed(&why));
    }
    // No other client has this number meanwhile.
    let name = format!("vmr-screen-{}", socket.as_raw_fd());
    let socket = socket.try_clone().map_err(|it| failed(&it))?;
    let given = json!({"fdname": name});
    let given = (qmp.queue).execute_with(qmp::getfd::NAME, given, Some(socket), TIMEOUT);
    given.await.map_err(|it| failed(&it))?;
    // Whoever reaches the runner has all of QMP anyway.
    let client = json!({"protocol": "vnc", "fdname": name, "skipauth": true});
    let added = ask(qmp, qmp::add_client::NAME, client).await;
    added.map(drop).map_err(|it| failed(&it))
}
