//! `vmrunner exec`

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use qapi::{Command, qga};

use super::target::Target;
use super::{args, output, watch};
use crate::api::status::State;
use crate::api::{Exit, Failure};
use crate::control::client::{ClientError, Runner};
use crate::control::protocol::{AGENT_HAS_GONE, Request, agent_in_use};

/// For one reply of the agent, which may hold all the output.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct ExecArgs {
    /// Give up, with exit code 125, after this many seconds (or 5m, 1h)
    #[arg(long, value_name = "SECONDS", value_parser = args::duration)]
    timeout: Option<Duration>,
    /// The program and its arguments. No shell reads them, and stdin is empty
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    target: Target,
}

pub fn exec(args: &ExecArgs) -> Result<ExitCode, Failure> {
    execute(args).map_err(|failure| Failure::new(Exit::ExecFailed, failure))
}

fn execute(args: &ExecArgs) -> Result<ExitCode, Failure> {
    let runner = args.target.find()?;
    // The agent of a paused guest would run the command whenever the guest is resumed.
    let status = runner.glance()?;
    if status.state == State::Paused {
        return Err(Failure::failed(watch::state(&status)));
    }
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let start = qga::guest_exec {
        path: args.command.first().cloned().unwrap_or_default(),
        arg: args.command.get(1..).map(<[_]>::to_vec),
        capture_output: Some(qga::GuestExecCaptureOutput::flag(true)),
        env: None,
        input_data: None,
    };
    let connection = agent_in_use(&status.guest);
    let pid = ask(&runner, connection, &start, deadline)
        .map_err(|error| match error {
            // It may well have run.
            ClientError::Other(text) if text == AGENT_HAS_GONE => Failure::failed(text),
            error => Failure::failed(format!("cannot run `{}`: {error}", start.path)),
        })?
        .pid;
    let mut pause = Duration::from_millis(2);
    let status = loop {
        match ask(
            &runner,
            connection,
            &qga::guest_exec_status { pid },
            deadline,
        ) {
            Ok(status) if status.exited => break status,
            Err(ClientError::Other(text)) if text == AGENT_HAS_GONE => {
                return Err(Failure::failed(text));
            }
            _ if watch::is_past(deadline) => {
                let timeout = args.timeout.unwrap_or_default();
                return Err(Failure::failed(format!(
                    "timed out after {timeout:?}; the command goes on in the guest, as process {pid}"
                )));
            }
            Ok(_) => std::thread::sleep(pause),
            Err(error) => return Err(error.into()),
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    };
    output::write(&mut io::stdout(), &status.out_data.unwrap_or_default())?;
    output::write(&mut io::stderr(), &status.err_data.unwrap_or_default())?;
    for (stream, cut) in [
        ("stdout", status.out_truncated),
        ("stderr", status.err_truncated),
    ] {
        if cut == Some(true) {
            output::warn(format!(
                "the guest agent cut the command's {stream} short; have it write to a file instead"
            ));
        }
    }
    // Windows has wider codes, and none of them may turn into success.
    let code = status
        .exitcode
        .or(status.signal.map(|signal| signal.saturating_add(128)));
    Ok(ExitCode::from(
        code.and_then(|code| u8::try_from(code).ok())
            .unwrap_or(u8::MAX),
    ))
}

fn ask<C: Command>(
    runner: &Runner,
    connection: u64,
    command: &C,
    deadline: Option<Instant>,
) -> Result<C::Ok, ClientError> {
    let left = deadline.map_or(REPLY_TIMEOUT, |deadline| {
        deadline.saturating_duration_since(Instant::now())
    });
    let seconds = left.min(REPLY_TIMEOUT).as_secs() + 1;
    let arguments = serde_json::json!(command);
    let request = Request::Agent {
        name: C::NAME.into(),
        arguments,
        timeout_seconds: seconds.try_into().unwrap_or(1),
        connection: Some(connection),
    };
    runner
        .send(&request)?
        .next(Some(Instant::now() + Duration::from_secs(seconds + 5)))
}
