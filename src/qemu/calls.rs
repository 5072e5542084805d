//! The lifecycle's calls as QMP commands. Replies are decoded only as far as they are used,
//! since their other fields differ between QEMU's versions.

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::connection::Connection;
use super::disks;
use super::plugging;
use super::qmp::{Qmp, TIMEOUT, decode};
use super::transit::stream;
use crate::lifecycle::{Answer, Call, CallError};
use crate::machine::ram_sizes::Shares;
use crate::machine::{cdrom, memory};
use crate::spec::{Bytes, Location, Password};

pub async fn perform(call: &Call, qemu: &Connection) -> Result<Answer, CallError> {
    let Connection { qmp, agent, .. } = qemu;
    let ask = async |name| qmp.queue.execute(name, json!({}), TIMEOUT).await;
    let done = |_| Answer::Done;
    match call {
        Call::QueryMachineType => {
            let get = qmp::qom_get {
                path: "/machine".into(),
                property: "type".into(),
            };
            let class: String = decode(qmp.execute(&get).await?)?;
            Ok(Answer::MachineType(
                class.trim_end_matches("-machine").to_owned(),
            ))
        }
        Call::Ping | Call::QueryRunState => {
            decode(ask(qmp::query_status::NAME).await?["status"].clone()).map(Answer::RunState)
        }
        Call::QueryCpus => decode(ask(qmp::query_hotpluggable_cpus::NAME).await?).map(Answer::Cpus),
        Call::QueryRam { can_plug } => {
            let boot = Bytes(decode(
                ask(qmp::query_balloon::NAME).await?["actual"].clone(),
            )?);
            let (path, property) = (plug_path(), "size".into());
            let plugged = match can_plug {
                true => Some(Bytes(decode(
                    qmp.execute(&qmp::qom_get { path, property }).await?,
                )?)),
                false => None,
            };
            Ok(Answer::Ram(Shares { boot, plugged }))
        }
        Call::Continue => ask(qmp::cont::NAME).await.map(done),
        Call::Pause => ask(qmp::stop::NAME).await.map(done),
        Call::Reset => ask(qmp::system_reset::NAME).await.map(done),
        Call::PowerButton => ask(qmp::system_powerdown::NAME).await.map(done),
        Call::Announce => stream::announce(qmp).await.map(done),
        Call::Replug(network) => plugging::replug_cable(qmp, network).await.map(done),
        Call::AddCpu {
            waits_for_os: true, ..
        } if !os_listens_for_cpus(qmp).await? => Ok(Answer::NotYet),
        Call::AddCpu { id, slot, .. } => {
            let add = qmp::device_add {
                bus: None,
                id: Some(id.clone()),
                driver: slot.driver.clone(),
                arguments: slot.props.clone(),
            };
            qmp.execute(&add).await.map(done)
        }
        Call::RemoveCpu { path } => qmp
            .execute(&qmp::device_del { id: path.clone() })
            .await
            .map(done),
        Call::SetRam(Shares { boot, plugged }) => {
            if let Some(size) = plugged {
                let (path, property, value) = (plug_path(), "requested-size".into(), size.0.into());
                qmp.execute(&qmp::qom_set {
                    path,
                    property,
                    value,
                })
                .await?;
            }
            let value = boot.0.try_into().unwrap_or(i64::MAX);
            qmp.execute(&qmp::balloon { value }).await.map(done)
        }
        Call::SetPassword(password) => set_password(qmp, password).await.map(done),
        Call::ChangeMedium { drive, image } => {
            change_medium(qmp, *drive, image.as_ref()).await.map(done)
        }
        Call::QueryDiscs => disks::discs(qmp).await.map(Answer::Discs),
        Call::QueryDiskQueues(all) => disks::busy_queues(qmp, all).await.map(Answer::BusyQueues),
        Call::AgentSetTime => agent.set_time().await,
        Call::AgentOsInfo => agent.os_info().await,
        Call::AgentShutdown => agent.shutdown().await,
        Call::AgentFreeze => agent.freeze().await,
        Call::AgentThaw => agent.thaw().await,
    }
}

fn plug_path() -> String {
    format!("/machine/peripheral/{}", memory::PLUG)
}

/// The OS enables the ACPI event for added CPUs, and a reset disables it. Unlike an agent, that
/// needs nothing to be installed in the guest.
async fn os_listens_for_cpus(qmp: &Qmp) -> Result<bool, CallError> {
    const CPU_EVENT: u8 = 1 << 2;
    /// What the port reads as until the firmware has placed it.
    const UNASSIGNED: u8 = 0xff;
    // Where OVMF puts the chipset's register of enabled events.
    let reply = qmp.human("i/b 0x628").await?;
    let digits = reply.trim().rsplit("0x").next().unwrap_or_default();
    let enabled = u8::from_str_radix(digits, 16)
        .map_err(|_| CallError::Refused(format!("unexpected reply: {reply}")))?;
    Ok(enabled != UNASSIGNED && enabled & CPU_EVENT != 0)
}

async fn set_password(qmp: &Qmp, password: &Password) -> Result<Value, CallError> {
    let secret = json!({"protocol": "spice", "password": password.secret.expose()});
    qmp.queue
        .execute(qmp::set_password::NAME, secret, TIMEOUT)
        .await?;
    // The last password's expiry would otherwise carry over.
    let expiry =
        json!({"protocol": "spice", "time": password.expiry.as_deref().unwrap_or("never")});
    qmp.queue
        .execute(qmp::expire_password::NAME, expiry, TIMEOUT)
        .await
}

/// Never by force: the guest is asked to open a locked tray, and the call fails.
async fn change_medium(
    qmp: &Qmp,
    drive: usize,
    image: Option<&Location>,
) -> Result<Value, CallError> {
    let id = cdrom::id(drive);
    let Some(image) = image else {
        return qmp
            .queue
            .execute(qmp::eject::NAME, json!({"id": id}), TIMEOUT)
            .await;
    };
    let disc = json!({"id": id, "filename": image.expose(), "format": "raw", "read-only-mode": "read-only"});
    qmp.queue
        .execute(qmp::blockdev_change_medium::NAME, disc, TIMEOUT)
        .await
}
