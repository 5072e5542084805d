//! Waits for a runner's status to change.

use std::time::{Duration, Instant};

use super::output;
use crate::api::Failure;
use crate::api::status::Status;
use crate::control::client::{ClientError, Runner};
use crate::control::protocol::Request;

/// Even `--timeout 0` waits this long for the runner's first answer.
const FIRST_ANSWER: Duration = Duration::from_secs(5);

/// Returns the first status that has `reached` the goal. A timeout will `describe` the last one.
pub fn until(
    runner: &Runner,
    deadline: Option<Instant>,
    reached: impl Fn(&Status) -> bool,
    describe: impl Fn(&Status) -> String,
) -> Result<Status, ClientError> {
    let mut changes = runner.send(&Request::Watch)?;
    let mut status: Status = changes.next(at_least_briefly(deadline))?;
    while !reached(&status) {
        status = changes.next(deadline).map_err(|error| match error {
            ClientError::Timeout => ClientError::Other(format!("timed out: {}", describe(&status))),
            error => error,
        })?;
    }
    Ok(status)
}

/// For a runner that was there when the wait began.
pub fn explain(error: ClientError) -> Failure {
    match error {
        ClientError::NoRunner(_) | ClientError::Gone => {
            Failure::failed("the VM has stopped; its runner's log says why")
        }
        error => error.into(),
    }
}

pub fn state(status: &Status) -> String {
    let reason = output::aside(status.state_reason.as_ref());
    format!("the VM is {}{reason}", status.state.name())
}

pub fn at_least_briefly(deadline: Option<Instant>) -> Option<Instant> {
    deadline.map(|deadline| deadline.max(Instant::now() + FIRST_ANSWER))
}

pub fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
