//! Finds out whether the guest listens on a forwarded port.
//!
//! QEMU accepts a connection at once, and only then asks the guest. So we connect, and look in
//! QEMU's table of connections whether the guest has completed the handshake.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::net::TcpStream;

use super::qmp::Qmp;
use crate::api::{Forward, Protocol, Refusal};

const LOOKS: u32 = 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

pub(super) async fn guest_listens(
    qmp: &Qmp,
    forwards: &[Forward],
    guest_port: u16,
) -> Result<bool, Refusal> {
    let leads_there = |it: &&Forward| it.guest_port == guest_port && it.protocol == Protocol::Tcp;
    let forward = forwards
        .iter()
        .find(leads_there)
        .ok_or(Refusal::NoForward(guest_port))?;
    let address = if forward.address.is_unspecified() {
        Ipv4Addr::LOCALHOST
    } else {
        forward.address
    };
    // The table does not name the client. Older connections may have outlived their listener.
    let Ok(before) = qmp.human("info usernet").await else {
        return Ok(false);
    };
    let older = established(&before, forward);
    let Ok(Ok(stream)) = tokio::time::timeout(
        BETWEEN_LOOKS * LOOKS,
        TcpStream::connect((address, forward.host_port)),
    )
    .await
    else {
        return Ok(false);
    };
    for _ in 0..LOOKS {
        let mut byte = [0];
        let heard = tokio::time::timeout(BETWEEN_LOOKS, stream.peek(&mut byte)).await;
        let table = qmp.human("info usernet").await.unwrap_or_default();
        let now = established(&table, forward);
        if matches!(heard, Ok(Ok(1..))) || !now.is_subset(&older) {
            return Ok(true);
        }
        if heard.is_ok() {
            break;
        }
    }
    Ok(false)
}

/// QEMU's descriptors of this forward's connections that the guest has accepted.
fn established<'table>(table: &'table str, forward: &Forward) -> BTreeSet<&'table str> {
    let descriptor = |line: &'table str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [
            "TCP[ESTABLISHED]" | "TCP[CLOSE_WAIT]",
            descriptor,
            _,
            host_port,
            _,
            guest_port,
            ..,
        ] if host_port.parse() == Ok(forward.host_port)
            && guest_port.parse() == Ok(forward.guest_port) =>
        {
            Some(descriptor)
        }
        _ => None,
    };
    table.lines().filter_map(descriptor).collect()
}
