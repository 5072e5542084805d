//! `vmrunner wait`

use std::time::{Duration, Instant};

use clap::{ArgGroup, Args, ValueEnum};

use super::{Target, args, output};
use crate::api::Failure;
use crate::api::status::{State, Status};
use crate::control::client::{ClientError, Runner};
use crate::control::protocol::Request;

/// Between looks for a runner that is not there yet, or a port that is not.
const RETRY: Duration = Duration::from_millis(100);
/// Even `--timeout 0` waits this long for the runner's first answer.
const FIRST_ANSWER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Goal {
    /// The runner is preparing disks or QEMU
    Starting,
    /// The guest's CPUs run
    Running,
    /// They are halted
    Paused,
    /// The guest has been asked to power off
    Stopping,
    /// The guest agent has answered
    Booted,
    /// The runner has exited, or never ran
    Stopped,
}

impl Goal {
    fn is_met_by(self, status: &Status) -> bool {
        match self {
            Self::Starting => status.state == State::Starting,
            Self::Running => status.state == State::Running,
            Self::Paused => status.state == State::Paused,
            Self::Stopping => status.state == State::Stopping,
            Self::Booted => status.guest.booted,
            Self::Stopped => false,
        }
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("goal").args(["state", "port"]).required(true).multiple(true)))]
pub struct WaitArgs {
    /// For all but `stopped`, the runner may start later
    state: Option<Goal>,
    /// Wait until something in the guest listens on this forwarded guest port
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Give up, with exit code 1, after this many seconds (or 5m, 1h)
    #[arg(long, value_name = "SECONDS", value_parser = args::duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

pub fn wait(args: &WaitArgs) -> Result<(), Failure> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    match (await_state(&args.target, args.state, deadline)?, args.port) {
        (Some(runner), Some(port)) => await_port(&runner, port, deadline),
        _ => Ok(()),
    }
}

fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Returns the runner, if it is still there. `starting` and `stopping` can be too short to be
/// seen, so a runner that appears or ends during the wait has met them.
fn await_state(
    target: &Target,
    goal: Option<Goal>,
    deadline: Option<Instant>,
) -> Result<Option<Runner>, Failure> {
    let mut is_new = false;
    loop {
        let reached = |status: &Status| {
            goal.is_none_or(|goal| goal.is_met_by(status) || (is_new && goal == Goal::Starting))
        };
        let runner = target.look()?;
        let result = match &runner {
            Some(runner) => until(runner, deadline, reached),
            None => Err(Unmet::NoRunner),
        };
        match (result, goal) {
            (Ok(_), _) => return Ok(runner),
            (Err(Unmet::NoRunner), Some(Goal::Stopped))
            | (Err(Unmet::Exited), Some(Goal::Stopping | Goal::Stopped)) => return Ok(None),
            (Err(Unmet::NoRunner), _) if is_past(deadline) => {
                return Err(Failure::failed(format!("timed out: {}", target.absence())));
            }
            (Err(Unmet::NoRunner), _) => std::thread::sleep(RETRY),
            (Err(unmet), Some(Goal::Booted)) => {
                let no_agent = |status: &Status| state(status) + ", and no guest agent answers";
                return Err(unmet.explain(no_agent));
            }
            (Err(unmet), _) => return Err(unmet.explain(state)),
        }
        is_new = true;
    }
}

fn await_port(runner: &Runner, guest_port: u16, deadline: Option<Instant>) -> Result<(), Failure> {
    loop {
        let answer = runner
            .send(&Request::Port { guest_port })
            .and_then(|mut answer| answer.next(at_least_briefly(deadline)));
        match answer {
            Ok(true) => return Ok(()),
            Ok(false) if !is_past(deadline) => std::thread::sleep(RETRY * 3),
            Ok(false) | Err(ClientError::Timeout) => {
                return Err(Failure::failed(format!(
                    "timed out: nothing in the guest listens on port {guest_port}"
                )));
            }
            Err(error) => return Err(Unmet::from(error).explain(state)),
        }
    }
}

pub fn state(status: &Status) -> String {
    let reason = output::aside(status.state_reason.as_ref());
    format!("the VM is {}{reason}", status.state.name())
}

pub enum Unmet {
    NoRunner,
    Exited,
    /// With the last status.
    TimedOut(Box<Status>),
    Other(ClientError),
}

impl From<ClientError> for Unmet {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::NoRunner(_) => Self::NoRunner,
            ClientError::Gone => Self::Exited,
            error => Self::Other(error),
        }
    }
}

impl Unmet {
    pub fn explain(self, describe: impl Fn(&Status) -> String) -> Failure {
        Failure::failed(match self {
            Self::NoRunner | Self::Exited => {
                "the VM has stopped; its runner's log says why".to_owned()
            }
            Self::TimedOut(status) => format!("timed out: {}", describe(&status)),
            Self::Other(error) => error.to_string(),
        })
    }
}

fn at_least_briefly(deadline: Option<Instant>) -> Option<Instant> {
    deadline.map(|deadline| deadline.max(Instant::now() + FIRST_ANSWER))
}

/// Returns the first status that has `reached` the goal.
pub fn until(
    runner: &Runner,
    deadline: Option<Instant>,
    reached: impl Fn(&Status) -> bool,
) -> Result<Status, Unmet> {
    let mut changes = runner.send(&Request::Watch)?;
    let mut status: Status = changes.next(at_least_briefly(deadline))?;
    while !reached(&status) {
        status = match changes.next(deadline) {
            Err(ClientError::Timeout) => return Err(Unmet::TimedOut(Box::new(status))),
            next => next?,
        };
    }
    Ok(status)
}
