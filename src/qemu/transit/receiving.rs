//! The end of the stream that gets the guest.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use qapi::{Command, qmp};
use serde_json::json;

pub use super::particulars::check_cpu;
use super::stream::{self, SOCKET_URI, ask};
use crate::lifecycle::CallError;
use crate::machine::carried::Carried;
use crate::qemu::qmp::{Qmp, TIMEOUT};

/// It deprecates reading a file as it reads a socket.
const FIRST_WITH_FILES: u64 = 9;
/// Clear of the numbers that people give their own.
const FILE_SET: u32 = 7462;

/// They go behind those of the machine.
pub fn arguments(machine: &Carried) -> Vec<String> {
    let particulars = &machine.particulars;
    let generation = particulars.generation;
    // The spec may name an alias, which stands for another type in another QEMU.
    let own = [
        Some(("-incoming", "defer".to_owned())),
        Some(("-machine", format!("type={}", machine.machine_type()))),
        generation.map(|guid| ("-global", format!("vmgenid.guid={guid}"))),
    ];
    let cpus = (particulars.other_cpus.iter()).map(|cpu| ("-device", cpu.clone()));
    let options = own.into_iter().flatten().chain(cpus);
    options
        .flat_map(|(name, value)| [name.to_owned(), value])
        .collect()
}

fn stand_ins(machine: &Carried) -> impl Iterator<Item = String> {
    (0..machine.user_networks_gone).map(|index| format!("vmr-gap{index}"))
}

async fn prepare(qmp: &Qmp, machine: &Carried, is_live: bool) -> Result<(), CallError> {
    // The stream names each user network by a number, for which there must be one here.
    for id in stand_ins(machine) {
        let network = json!({"type": "user", "id": id, "restrict": true});
        ask(qmp, qmp::netdev_add::NAME, network).await?;
    }
    stream::set_up(qmp, is_live).await
}

async fn begin(qmp: &Qmp, uri: &str) -> Result<(), CallError> {
    match ask(qmp, qmp::migrate_incoming::NAME, json!({"uri": uri})).await {
        // It may load a whole file before it replies.
        Ok(_) | Err(CallError::Timeout) => Ok(()),
        Err(error) => Err(error),
    }
}

/// By a descriptor, as QEMU's user may not be able to open it.
pub async fn load(qmp: &Qmp, machine: &Carried, file: OwnedFd) -> Result<(), CallError> {
    prepare(qmp, machine, false).await?;
    let version = ask(qmp, qmp::query_version::NAME, json!({})).await?;
    if version["qemu"]["major"].as_u64() < Some(FIRST_WITH_FILES) {
        stream::give_descriptor(qmp, file).await?;
        return begin(qmp, SOCKET_URI).await;
    }
    let added = (qmp.queue).execute_with(
        qmp::add_fd::NAME,
        json!({"fdset-id": FILE_SET}),
        Some(file),
        TIMEOUT,
    );
    added.await?;
    begin(qmp, &format!("file:/dev/fdset/{FILE_SET}")).await
}

/// QEMU waits for the stream on this socket.
pub async fn load_from(qmp: &Qmp, machine: &Carried, socket: OwnedFd) -> Result<(), CallError> {
    prepare(qmp, machine, false).await?;
    stream::give_descriptor(qmp, socket).await?;
    begin(qmp, SOCKET_URI).await
}

/// Returns the port.
pub async fn listen(qmp: &Qmp, machine: &Carried, address: SocketAddr) -> Result<u16, CallError> {
    prepare(qmp, machine, true).await?;
    begin(qmp, &format!("tcp:{address}")).await?;
    let about = stream::about(qmp).await?;
    let port = about["socket-address"][0]["port"].as_str();
    (port.and_then(|port| port.parse().ok()))
        .ok_or_else(|| CallError::Refused("it does not say where it listens".into()))
}

pub async fn finish(qmp: &Qmp, machine: &Carried) {
    // An open file keeps its room.
    let _ = ask(qmp, qmp::remove_fd::NAME, json!({"fdset-id": FILE_SET})).await;
    for id in stand_ins(machine) {
        let _ = ask(qmp, qmp::netdev_del::NAME, json!({"id": id})).await;
    }
}
