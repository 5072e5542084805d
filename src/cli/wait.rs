//! `vmrunner wait`

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::Value;

use super::args;
use super::target::Target;
use super::watch::{self, at_least_briefly, is_past};
use crate::api::status::{State, Status};
use crate::api::{DeviceState, DeviceStatus, Failure, Protocol};
use crate::control::client::{ClientError, Runner};
use crate::control::protocol::Request;

/// Between looks for a runner that is not there yet, or a port that is not.
const RETRY: Duration = Duration::from_millis(100);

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
    /// Every edit that has been saved by now has had its effect
    Applied,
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
            Self::Applied => status.state != State::Starting,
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
    /// Give up if this process ends before the VM is there, such as `$!` after `vmrunner &`
    #[arg(long, value_name = "PID")]
    pid: Option<u32>,
    #[command(flatten)]
    target: Target,
}

pub fn wait(args: &WaitArgs) -> Result<(), Failure> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let Some(runner) = await_state(args, deadline)? else {
        return Ok(());
    };
    if args.state == Some(Goal::Applied) {
        await_changes(&runner, deadline)?;
    }
    args.port
        .map_or(Ok(()), |port| await_port(&runner, port, deadline))
}

fn await_changes(runner: &Runner, deadline: Option<Instant>) -> Result<(), Failure> {
    let reread = runner.send(&Request::Reread);
    let reread = reread.and_then(|mut it| it.next::<Value>(at_least_briefly(deadline)));
    reread.map_err(watch::explain)?;
    let is_over = |it: &Status| it.pending.is_empty() || it.state == State::Stopping;
    let status = watch::until(runner, deadline, is_over, |it| it.pending.join("; "));
    let obstacles = obstacles(&status.map_err(watch::explain)?);
    match obstacles.is_empty() {
        true => Ok(()),
        false => Err(Failure::failed(obstacles.join("\n"))),
    }
}

/// What waiting will not mend.
fn obstacles(status: &Status) -> Vec<String> {
    let stopping = (status.state == State::Stopping).then(|| watch::state(status));
    let invalid = (status.spec_error.as_ref()).map(|why| format!("the spec is invalid: {why}"));
    let levels = [("CPUs", &status.cpus), ("RAM", &status.ram)].into_iter();
    let levels = levels.filter_map(|(what, it)| {
        Some(format!(
            "{what}: {}",
            it.reason.as_ref().filter(|_| it.needs_restart)?
        ))
    });
    let is_stuck =
        |it: &&DeviceStatus| matches!(it.state, DeviceState::Failed | DeviceState::NeedsRestart);
    let devices = status
        .devices
        .iter()
        .filter(is_stuck)
        .map(DeviceStatus::sentence);
    let paths = status.restart_required.join(", ");
    let waiting = (!paths.is_empty()).then(|| format!("these changes wait for a restart: {paths}"));
    let first = stopping.into_iter().chain(invalid).chain(levels);
    first.chain(devices).chain(waiting).collect()
}

/// Returns the runner, if it is still there. `starting` and `stopping` can be too short to be
/// seen, so a runner that appears or ends during the wait has met them.
fn await_state(args: &WaitArgs, deadline: Option<Instant>) -> Result<Option<Runner>, Failure> {
    let (target, goal) = (&args.target, args.state);
    let describe = |status: &Status| match goal {
        Some(Goal::Booted) => watch::state(status) + ", and no guest agent answers",
        _ => watch::state(status),
    };
    let (began, mut is_new) = (Instant::now(), false);
    loop {
        let reached = |status: &Status| {
            goal.is_none_or(|goal| goal.is_met_by(status) || (is_new && goal == Goal::Starting))
        };
        let runner = target.look()?;
        let result = (runner.as_ref()).map(|it| watch::until(it, deadline, reached, describe));
        match (result, goal) {
            (Some(Ok(_)), _) => return Ok(runner),
            (None | Some(Err(ClientError::NoRunner(_))), Some(Goal::Stopped))
            | (Some(Err(ClientError::Gone)), Some(Goal::Stopping | Goal::Stopped)) => {
                return Ok(None);
            }
            (None | Some(Err(ClientError::NoRunner(_))), _) => {}
            (Some(Err(error)), _) => return Err(watch::explain(error)),
        }
        if let Some(pid) = args.pid.filter(|pid| has_ended(*pid)) {
            let absence = target.absence();
            return Err(Failure::failed(format!(
                "process {pid} has ended, and {absence}"
            )));
        }
        if is_past(deadline) {
            return Err(Failure::failed(format!("timed out: {}", target.absence())));
        }
        // A runner that has just been started is there in a few milliseconds.
        std::thread::sleep((began.elapsed() / 4).clamp(RETRY / 50, RETRY));
        is_new = true;
    }
}

/// Unlike a signal, this also knows a process that its parent has not collected yet.
fn has_ended(pid: u32) -> bool {
    let program = std::fs::read_link(format!("/proc/{pid}/exe"));
    program.is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

fn await_port(runner: &Runner, guest_port: u16, deadline: Option<Instant>) -> Result<(), Failure> {
    // Its end tells that this VM has gone, even if another takes the runtime directory at once.
    let mut changes = runner.send(&Request::Watch).map_err(watch::explain)?;
    loop {
        let answer = runner
            .send(&Request::Port { guest_port })
            .and_then(|mut answer| answer.next(at_least_briefly(deadline)));
        match answer {
            Ok(true) => return Ok(()),
            Ok(false) if !is_past(deadline) => {
                let change = changes.next::<Status>(Some(Instant::now() + RETRY * 3));
                if let Err(gone @ ClientError::Gone) = change {
                    return Err(watch::explain(gone));
                }
            }
            Ok(false) | Err(ClientError::Timeout) => {
                let hint = destination(runner, guest_port).map(|address| {
                    format!(
                        " of {address}, where the forward leads; if the guest has another \
                         address, write it in the user network's `guestAddress`"
                    )
                });
                return Err(Failure::failed(format!(
                    "timed out: nothing in the guest listens on port {guest_port}{}",
                    hint.unwrap_or_default()
                )));
            }
            Err(error) => return Err(watch::explain(error)),
        }
    }
}

fn destination(runner: &Runner, guest_port: u16) -> Option<Ipv4Addr> {
    let mut answer = runner.send(&Request::Watch).ok()?;
    let status: Status = answer.next(Some(Instant::now() + RETRY * 10)).ok()?;
    let mut forwards = status.forwards.iter();
    let forward = forwards.find(|it| it.guest_port == guest_port && it.protocol == Protocol::Tcp);
    forward?.guest_address
}
