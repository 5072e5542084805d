//! `vmrunner exec`

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;

use super::args;
use super::guest::agent::{Agent, Trouble};
use super::guest::job;
use super::guest::streams::{Input, Output, Streams};
use super::interrupts::Interrupts;
use super::target::Target;
use crate::api::{Exit, Failure};

/// As for a local command that SIGPIPE ends.
const OUTPUT_CLOSED: u8 = 141;

#[derive(Args)]
pub struct ExecArgs {
    /// Pass stdin on; without this, the command's stdin is empty
    #[arg(short, long)]
    interactive: bool,
    /// End the command, and exit with 125, after this many seconds (or 5m, 1h)
    #[arg(long, value_name = "SECONDS", value_parser = args::duration)]
    timeout: Option<Duration>,
    /// The program and its arguments, which no shell interprets
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    target: Target,
}

pub fn exec(args: &ExecArgs) -> Result<ExitCode, Failure> {
    let code = execute(args).map_err(|failure| Failure::new(Exit::ExecFailed, failure));
    code.map(ExitCode::from)
}

fn execute(args: &ExecArgs) -> Result<u8, Failure> {
    let runner = args.target.find()?;
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let mut streams = Streams {
        input: args.interactive.then(|| Input::from(stdin.as_fd())),
        outputs: [stdout.as_fd(), stderr.as_fd()].map(Output::to),
    };
    Interrupts::held_during(|interrupts| {
        let agent = Agent::of(runner, args.timeout, interrupts)?;
        match job::run(&agent, &args.command, &mut streams) {
            Err(Trouble::OutputClosed) => Ok(OUTPUT_CLOSED),
            Err(Trouble::TimedOut) => Err(Failure::failed(format!(
                "timed out after {:?}",
                args.timeout.unwrap_or_default()
            ))),
            result => Ok(result?),
        }
    })
}
