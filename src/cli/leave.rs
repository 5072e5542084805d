//! `vmrunner save` and `vmrunner handover`

use std::time::{Duration, Instant};

use serde_json::Value;

use super::output;
use super::target::Target;
use crate::api::Failure;
use crate::api::status::Status;
use crate::control::client::ClientError;
use crate::control::protocol::Request;

const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

/// Returns once the runner has exited. The runner has a deadline for every step.
pub fn leave(target: &Target, request: &Request) -> Result<(), Failure> {
    let runner = target.find()?;
    let (mut changes, mut answer) = (runner.send(&Request::Watch)?, runner.send(request)?);
    let mut last = Status::default();
    let result = loop {
        let change = changes.next::<Status>(Some(Instant::now() + BETWEEN_LOOKS));
        let is_quiet = change.is_err();
        match change {
            Ok(status) => last = status,
            Err(ClientError::Timeout) => {}
            Err(ClientError::Gone) => break Ok(()),
            Err(error) => break Err(error),
        }
        output::show_line(&progress(&last));
        // Not after each status, of which there are many.
        if (is_quiet || last.job.is_none())
            && let Err(refusal @ ClientError::Other(_)) = answer.next::<Value>(Some(Instant::now()))
        {
            break Err(refusal);
        }
    };
    output::show_line("");
    result?;
    match (answer.next::<Value>(Some(Instant::now())), last.ended) {
        (Err(refusal @ ClientError::Other(_)), _) => Err(refusal.into()),
        (_, Some(ended)) if ended.code == 0 => Ok(()),
        (_, Some(ended)) => Err(Failure::failed(ended.reason)),
        (_, None) => Err(Failure::failed(
            "the runner was killed meanwhile; its next start shows whether the guest was kept",
        )),
    }
}

fn progress(status: &Status) -> String {
    let bytes = status.job.as_ref().and_then(|job| {
        let total = output::ram(job.progress.total?);
        Some(format!("{} of {total}", output::ram(job.progress.done)))
    });
    status.state_reason.clone().unwrap_or_default() + &output::aside(bytes)
}
