//! `vmrunner stop`

use std::time::{Duration, Instant};

use clap::Args;
use serde_json::Value;

use super::output;
use super::target::Target;
use crate::api::status::{Ended, Status};
use crate::api::{Exit, Failure};
use crate::control::client::ClientError;
use crate::control::protocol::Request;

#[derive(Args)]
pub struct StopArgs {
    /// Do not wait for the guest: like pulling the plug, but QEMU still flushes the disks
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: Target,
}

pub fn stop(args: &StopArgs) -> Result<(), Failure> {
    let runner = args.target.find()?;
    let mut changes = runner.send(&Request::Watch)?;
    match runner.tell(&Request::Stop { force: args.force }) {
        Ok(()) | Err(ClientError::Gone | ClientError::NoRunner(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let mut last = Status::default();
    // A runner of the first release does not.
    let mut tells_its_end = false;
    loop {
        match changes.next::<Value>(Some(Instant::now() + Duration::from_secs(1))) {
            Ok(status) => {
                tells_its_end = status.get("ended").is_some();
                last = serde_json::from_value(status).unwrap_or(last);
            }
            Err(ClientError::Timeout) => {}
            Err(ClientError::Gone) => break,
            Err(error) => return Err(error.into()),
        }
        if last.forced_off {
            output::show_line("waiting for QEMU to exit");
        } else if let Some(deadline) = last.stop_deadline {
            let left = output::time_span(deadline.saturating_sub(output::epoch_seconds()));
            output::show_line(&format!(
                "waiting for {} to power off; {left} left",
                last.name
            ));
        }
    }
    output::show_line("");
    let reason = match last.ended {
        Some(Ended { code: 0, .. }) => None,
        Some(Ended { code, reason }) if code == Exit::ForcedOff as u8 => Some(reason),
        Some(Ended { reason, .. }) => {
            return Err(Failure::failed(format!("the VM is off, but {reason}")));
        }
        None if tells_its_end => {
            return Err(Failure::failed(
                "the runner was killed before the guest had powered off; its QEMU ends with it",
            ));
        }
        None => last.state_reason.filter(|_| last.forced_off),
    };
    if let Some(reason) = reason.filter(|_| !args.force) {
        output::warn(&reason);
    }
    Ok(())
}
