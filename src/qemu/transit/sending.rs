//! The end of the stream that has the guest.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use qapi::{Command, qmp};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::sata;
use super::stream::{self, SOCKET_URI, ask};
use crate::lifecycle::CallError;
use crate::qemu::connection::Connection;
use crate::qemu::qmp::{Qmp, TIMEOUT};

/// A link that carries nothing for this long counts as cut. The guest may be standing still.
const SILENCE_SECONDS: u32 = 10;

/// Paused, so that each page is written once.
pub(super) async fn to_state(qmp: &Qmp) -> Result<(), CallError> {
    stream::set_up(qmp, false).await?;
    ask(qmp, qmp::stop::NAME, json!({})).await?;
    migrate(qmp).await
}

pub(super) async fn to_standby(qemu: &Connection, address: &str) -> Result<(), String> {
    let unreachable = |error: io::Error| {
        format!(
            "cannot reach the standby at {address}: {error}; check the firewall, and the standby's \
             --advertise"
        )
    };
    let socket = connect(address).await.map_err(unreachable)?;
    qemu.keep_stream(socket.try_clone().map_err(unreachable)?);
    let send = async {
        stream::set_up(&qemu.qmp, true).await?;
        stream::give_descriptor(&qemu.qmp, socket).await?;
        migrate(&qemu.qmp).await
    };
    send.await.map_err(stream::explain)
}

async fn migrate(qmp: &Qmp) -> Result<(), CallError> {
    sata::stop_orphaned_ports(qmp).await?;
    let begun = ask(qmp, qmp::migrate::NAME, json!({"uri": SOCKET_URI}));
    begun.await.map(drop)
}

/// QEMU would wait on a dead link for ever, and answer nothing meanwhile.
async fn connect(address: &str) -> io::Result<OwnedFd> {
    let socket = timeout(TIMEOUT, TcpStream::connect(address)).await??;
    socket.set_nodelay(true)?;
    setsockopt(&socket, sockopt::TcpUserTimeout, &(SILENCE_SECONDS * 1000))?;
    setsockopt(&socket, sockopt::KeepAlive, &true)?;
    setsockopt(&socket, sockopt::TcpKeepIdle, &(SILENCE_SECONDS / 2))?;
    setsockopt(&socket, sockopt::TcpKeepInterval, &1)?;
    Ok(socket.into_std()?.into())
}

pub(super) async fn take_back(qmp: &Qmp, is_paused: bool) -> Result<(), CallError> {
    ask(qmp, qmp::migrate_cancel::NAME, json!({})).await?;
    let state = timeout(TIMEOUT, state_at_rest(qmp)).await;
    match (state.map_err(|_| CallError::Timeout)??.as_str(), is_paused) {
        // In this state it has let go of its disks, and cannot be sent again.
        ("postmigrate", true) => stream::blink(qmp).await?,
        ("postmigrate" | "paused", false) => drop(ask(qmp, qmp::cont::NAME, json!({})).await?),
        _ => {}
    }
    // The standby's QEMU may have announced the MACs already.
    stream::announce(qmp).await.map(drop)
}

/// Once the thread that sends has ended, and done all that it does to the guest.
async fn state_at_rest(qmp: &Qmp) -> Result<String, CallError> {
    loop {
        let is_over = stream::is_over(&stream::about(qmp).await?);
        let status = ask(qmp, qmp::query_status::NAME, json!({})).await?;
        match status["status"].as_str().unwrap_or_default() {
            state if is_over && state != "finish-migrate" => return Ok(state.to_owned()),
            _ => sleep(Duration::from_millis(10)).await,
        }
    }
}
