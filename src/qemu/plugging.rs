//! Adds a device to a running QEMU from the same parts as its command line has, and takes it out.

use std::os::fd::OwnedFd;
use std::time::Duration;

use qapi::{Command as _, qmp};
use serde_json::{Value as Json, json};

use super::command::Command;
use super::connection::Connection;
use super::qmp::{Qmp, TIMEOUT};
use crate::lifecycle::CallError;
use crate::machine::{Device, Part, Value};

/// `files` are those of [`Device::descriptors`]. After an error, [`release`] must follow.
pub async fn add_backend(qmp: &Qmp, device: &Device, files: Vec<OwnedFd>) -> Result<(), CallError> {
    let names = file_names(device);
    for (name, file) in names.iter().zip(files) {
        let name = json!({"fdname": name});
        (qmp.queue
            .execute_with(qmp::getfd::NAME, name, Some(file), TIMEOUT))
        .await?;
    }
    let mut names = names.into_iter();
    for part in &device.backend.parts {
        let (command, _, _) = commands(part);
        (qmp.queue
            .execute(command, arguments(part, &mut names), TIMEOUT))
        .await?;
    }
    Ok(())
}

pub async fn plug(qmp: &Qmp, device: &Device) -> Result<(), CallError> {
    // Raw properties have no types, which QMP's own command insists on from QEMU 9.2 on.
    for part in &device.guest.parts {
        let text = Command::text(part)
            .replace('\\', r"\\")
            .replace('"', "\\\"");
        let said = qmp.human(&format!("device_add \"{text}\"")).await?;
        if !said.is_empty() && !has(qmp, part).await? {
            // A controller must not stay without its disk.
            if part.id() != device.qemu_id() {
                let _ = ask_to_leave(qmp, device).await;
            }
            let said = said.lines().collect::<Vec<_>>().join(" ");
            return Err(CallError::Refused(said.replace("Error: ", "")));
        }
    }
    Ok(())
}

fn file_names(device: &Device) -> Vec<String> {
    let backend = device.backend_name().unwrap_or_default();
    let name = |(index, _)| format!("vmr-{backend}-{index}");
    device.descriptors().enumerate().map(name).collect()
}

/// Those that add and delete a backend, and the key of its name.
fn commands(part: &Part) -> (&'static str, &'static str, &'static str) {
    match part.class {
        "netdev" => (qmp::netdev_add::NAME, qmp::netdev_del::NAME, "id"),
        _ => (
            qmp::blockdev_add::NAME,
            qmp::blockdev_del::NAME,
            "node-name",
        ),
    }
}

/// As QMP takes it.
pub fn arguments(part: &Part, file_names: &mut impl Iterator<Item = String>) -> Json {
    let mut all = json!({});
    if !part.driver.is_empty() {
        all["type"] = json!(part.driver);
    }
    for (key, value) in &part.properties {
        let value = match value {
            Value::Text(text) | Value::Raw(text) => json!(text),
            Value::Number(number) => json!(number),
            Value::Slot(slot) => json!(slot),
            Value::Switch(on) => json!(on),
            Value::PathOf(_) => json!(file_names.next()),
            Value::Descriptors(files) => {
                json!(Vec::from_iter(file_names.take(files.len())).join(":"))
            }
        };
        match key
            .split('.')
            .fold(&mut all, |object, key| &mut object[key])
        {
            Json::Array(list) => list.push(json!({"str": value})),
            place if *key == "dnssearch" => *place = json!([{"str": value}]),
            place => *place = value,
        }
    }
    all
}

/// The last of its parts cannot be there without the others.
pub async fn is_present(qmp: &Qmp, device: &Device) -> Result<bool, CallError> {
    match device.guest.parts.last() {
        Some(part) => has(qmp, part).await,
        None => Ok(false),
    }
}

async fn has(qmp: &Qmp, part: &Part) -> Result<bool, CallError> {
    let path = format!("/machine/peripheral/{}", part.id().unwrap_or_default());
    let property = "type".into();
    match qmp.execute(&qmp::qom_get { path, property }).await {
        Err(CallError::Refused(_)) => Ok(false),
        reply => reply.map(|_| true),
    }
}

pub async fn ask_to_leave(qmp: &Qmp, device: &Device) -> Result<(), CallError> {
    let id = device.qemu_id().unwrap_or_default().to_owned();
    qmp.execute(&qmp::device_del { id }).await.map(drop)
}

pub(super) async fn replug_cable(qmp: &Qmp, network: &str) -> Result<Json, CallError> {
    /// Linux looks at its links once a second, and misses what is shorter.
    const GAP: Duration = Duration::from_millis(1500);
    let link = |up| qmp::set_link {
        name: network.to_owned(),
        up,
    };
    // After a timeout it may still take effect.
    let _ = qmp.execute(&link(false)).await;
    tokio::time::sleep(GAP).await;
    qmp.execute(&link(true)).await
}

/// Deletes whatever is left of a device that is not present.
pub async fn release(qmp: &Qmp, device: &Device, has_backend: bool) -> Result<(), CallError> {
    for fdname in file_names(device) {
        // As a rule, its backend has taken it.
        let _ = qmp.execute(&qmp::closefd { fdname }).await;
    }
    for part in device.backend.parts.iter().rev().filter(|_| has_backend) {
        let (_, command, key) = commands(part);
        let name = json!({key: part.text(key)});
        match qmp.queue.execute(command, name, TIMEOUT).await {
            Err(CallError::Refused(why))
                if why.contains("not found") || why.contains("Failed to find") => {}
            reply => drop(reply?),
        }
    }
    Ok(())
}

/// Where the guest's agent sees a file system of this disk. It knows a disk by its PCI bus or, on
/// Windows, by its serial.
pub async fn find_mount(qemu: &Connection, device: &Device) -> Result<Option<String>, CallError> {
    let buses = (qemu.qmp.queue).execute(qmp::query_pci::NAME, json!({}), TIMEOUT);
    let buses = buses.await?;
    let ports = items(&buses).flat_map(|bus| items(&bus["devices"]));
    let mut plugged = ports.flat_map(|port| items(&port["pci_bridge"]["devices"]));
    let own = plugged.find(|it| it["qdev_id"].as_str() == device.qemu_id());
    let serial = device.disk().and_then(|disk| disk.name.as_deref());
    let is_it = |disk: &Json| {
        own.is_some_and(|own| disk["pci-controller"]["bus"] == own["bus"])
            || serial.is_some_and(|serial| disk["serial"] == serial)
    };
    let file_systems = qemu.agent.file_systems().await?;
    let mounted = items(&file_systems).find(|it| items(&it["disk"]).any(is_it));
    let place = |it: &Json| {
        let place = it["mountpoint"].as_str().unwrap_or_default();
        crate::text::printable(&place.as_bytes()[..place.floor_char_boundary(200)])
    };
    Ok(mounted.map(place))
}

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}
