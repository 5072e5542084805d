//! The end of the stream that gets the guest.

use std::net::SocketAddr;

use qapi::{Command, qmp};
use serde_json::json;

pub use super::particulars::check_cpu;
use super::stream::{self, SOCKET_URI, ask};
use crate::lifecycle::CallError;
use crate::machine::carried::Carried;
use crate::qemu::qmp::Qmp;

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

/// From the socket that it was given, or else on `address`. Returns the port that it listens on.
pub async fn begin(
    qmp: &Qmp,
    machine: &Carried,
    address: Option<SocketAddr>,
) -> Result<u16, CallError> {
    // The stream names each user network by a number, for which there must be one here.
    for id in stand_ins(machine) {
        let network = json!({"type": "user", "id": id, "restrict": true});
        ask(qmp, qmp::netdev_add::NAME, network).await?;
    }
    stream::set_up(qmp, address.is_some()).await?;
    let uri = address.map_or(SOCKET_URI.to_owned(), |it| format!("tcp:{it}"));
    ask(qmp, qmp::migrate_incoming::NAME, json!({"uri": uri})).await?;
    if address.is_none() {
        return Ok(0);
    }
    let about = stream::about(qmp).await?;
    let port = about["socket-address"][0]["port"].as_str();
    (port.and_then(|port| port.parse().ok()))
        .ok_or_else(|| CallError::Refused("it does not say where it listens".into()))
}

pub async fn finish(qmp: &Qmp, machine: &Carried) {
    for id in stand_ins(machine) {
        let _ = ask(qmp, qmp::netdev_del::NAME, json!({"id": id})).await;
    }
}
