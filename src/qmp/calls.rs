//! The lifecycle's calls as QMP commands. Replies are decoded only as far as they are used,
//! since their other fields differ between QEMU's versions.

use qapi::{Command, qmp};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Qmp;
use crate::lifecycle::{Answer, Call, CallError};
use crate::plan::cdrom_id;
use crate::spec::{Bytes, Location, Password};

impl Qmp {
    pub async fn perform(&self, call: &Call) -> Result<Answer, CallError> {
        match call {
            Call::RecordMachine => {
                let ask = qmp::qom_get {
                    path: "/machine".into(),
                    property: "type".into(),
                };
                let class: String = decode(self.execute(&ask).await?)?;
                return Ok(Answer::MachineType(
                    class.trim_end_matches("-machine").to_owned(),
                ));
            }
            Call::Ping | Call::QueryRunState => {
                let reply = self.execute(&qmp::query_status {}).await?;
                return decode(reply["status"].clone()).map(Answer::RunState);
            }
            Call::QueryCpus => {
                return decode(self.execute(&qmp::query_hotpluggable_cpus {}).await?)
                    .map(Answer::Cpus);
            }
            Call::QueryBalloon => {
                let reply = self.execute(&qmp::query_balloon {}).await?;
                return decode(reply["actual"].clone()).map(|size| Answer::Balloon(Bytes(size)));
            }
            Call::Continue => self.execute(&qmp::cont {}).await,
            Call::Pause => self.execute(&qmp::stop {}).await,
            Call::Reset => self.execute(&qmp::system_reset {}).await,
            Call::PowerButton => self.execute(&qmp::system_powerdown {}).await,
            Call::AddCpu {
                id,
                slot,
                waits_for_os,
            } => {
                if *waits_for_os && !self.os_listens_for_cpus().await? {
                    return Ok(Answer::NotYet);
                }
                let (driver, arguments) = (slot.driver.clone(), slot.props.clone());
                self.execute(&qmp::device_add {
                    bus: None,
                    id: Some(id.clone()),
                    driver,
                    arguments,
                })
                .await
            }
            Call::RemoveCpu { path } => self.execute(&qmp::device_del { id: path.clone() }).await,
            Call::SetBalloon(size) => {
                self.execute(&qmp::balloon {
                    value: size.0.try_into().unwrap_or(i64::MAX),
                })
                .await
            }
            Call::SetPassword(password) => self.set_password(password).await,
            Call::ChangeMedium { drive, image } => self.change_medium(*drive, image.as_ref()).await,
            Call::AgentOsInfo | Call::AgentShutdown => Err(CallError::Refused(
                "this is a call for the guest agent".into(),
            )),
        }
        .map(|_| Answer::Done)
    }

    /// The OS enables the ACPI event for added CPUs, and a reset disables it. Unlike an agent, that
    /// needs nothing to be installed in the guest.
    async fn os_listens_for_cpus(&self) -> Result<bool, CallError> {
        const CPU_EVENT: u8 = 1 << 2;
        /// What the port reads as until the firmware has placed it.
        const UNASSIGNED: u8 = 0xff;
        // Where OVMF puts the chipset's register of enabled events.
        let read = qmp::human_monitor_command {
            command_line: "i/b 0x628".into(),
            cpu_index: None,
        };
        let reply: String = decode(self.execute(&read).await?)?;
        let digits = reply.trim().rsplit("0x").next().unwrap_or_default();
        let enabled = u8::from_str_radix(digits, 16)
            .map_err(|_| CallError::Refused(format!("unexpected reply: {reply}")))?;
        Ok(enabled != UNASSIGNED && enabled & CPU_EVENT != 0)
    }

    async fn set_password(&self, password: &Password) -> Result<Value, CallError> {
        let base = qmp::SetPasswordOptionsBase {
            connected: None,
            password: password.secret.expose().clone(),
        };
        self.execute(&qmp::set_password(qmp::SetPasswordOptions::spice(base)))
            .await?;
        // The last password's expiry would otherwise carry over.
        let time = password.expiry.clone().unwrap_or_else(|| "never".into());
        // qapi's type for these arguments does not serialize.
        let arguments = json!({"protocol": "spice", "time": time});
        self.execute_raw(qmp::expire_password::NAME, arguments, super::TIMEOUT)
            .await
    }

    /// Never by force: the guest is asked to open a locked tray, and the call fails.
    #[expect(
        deprecated,
        reason = "qapi's structs must be given the deprecated `device`"
    )]
    async fn change_medium(
        &self,
        drive: usize,
        image: Option<&Location>,
    ) -> Result<Value, CallError> {
        let id = Some(cdrom_id(drive));
        let Some(image) = image else {
            return self
                .execute(&qmp::eject {
                    device: None,
                    force: None,
                    id,
                })
                .await;
        };
        self.execute(&qmp::blockdev_change_medium {
            device: None,
            force: None,
            id,
            filename: image.expose(),
            format: Some("raw".into()),
            read_only_mode: Some(qmp::BlockdevChangeReadOnlyMode::read_only),
        })
        .await
    }
}

fn decode<T: DeserializeOwned>(value: Value) -> Result<T, CallError> {
    serde_json::from_value(value)
        .map_err(|error| CallError::Refused(format!("unexpected reply: {error}")))
}
