//! `vmrunner stop`

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use clap::Args;

use super::output;
use super::target::Target;
use crate::api::Failure;
use crate::api::status::Status;
use crate::control::client::ClientError;
use crate::control::protocol::Request;

const CLEAR_LINE: &str = "\r\x1b[K";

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
    let show = |text: &str| {
        if io::stderr().is_terminal() {
            let _ = output::write(&mut io::stderr(), format!("{CLEAR_LINE}{text}").as_bytes());
        }
    };
    let mut last = Status::default();
    loop {
        match changes.next(Some(Instant::now() + Duration::from_secs(1))) {
            Ok(status) => last = status,
            Err(ClientError::Timeout) => {}
            Err(ClientError::Gone) => break,
            Err(error) => return Err(error.into()),
        }
        if last.forced_off {
            show("waiting for QEMU to exit");
        } else if let Some(deadline) = last.stop_deadline {
            let left = output::time_span(deadline.saturating_sub(output::epoch_seconds()));
            show(&format!(
                "waiting for {} to power off; {left} left",
                last.name
            ));
        }
    }
    show("");
    if let (true, false, Some(reason)) = (last.forced_off, args.force, &last.state_reason) {
        output::warn(reason);
    }
    Ok(())
}
