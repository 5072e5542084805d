//! Runs a command with nothing but `guest-exec`: all input goes first, and all output comes last.

use std::time::Duration;

use super::agent::{Agent, GLANCE, Trouble};
use super::process::{self, Ended, MOST_KEPT, Process};
use super::script::output_of;
use super::streamed::ending;
use super::streams::{Input, Streams};
use crate::cli::output;

/// In base64, it has to fit into one request to the runner.
const MOST_INPUT: usize = 2 << 20;

/// `why` is what stands in the way of streaming.
pub fn run(
    agent: &Agent,
    words: &[String],
    streams: &mut Streams,
    why: &str,
) -> Result<u8, Trouble> {
    let input = (streams.input.as_mut()).map(|input| read_all(agent, input, why));
    let command = process::command(words, input.transpose()?);
    let process = Process::start(agent, &command).map_err(|trouble| match trouble {
        Trouble::Refused(_) => Trouble::Failed(format!("cannot run `{}`: {trouble}", command.path)),
        // It may well have run.
        trouble => trouble,
    })?;
    let most = MOST_KEPT >> 20;
    output::warn(format!(
        "{why}, so output comes only at the command's end, and at most {most} MiB of it"
    ));
    let (ended, result) = match process.wait(Duration::ZERO) {
        Ok(ended) => (ended, Ok(())),
        Err(trouble @ (Trouble::Interrupted | Trouble::TimedOut)) => match end(agent, &process) {
            Ok(ended) => (ended, Err(trouble)),
            Err(why) => {
                output::warn(format!(
                    "the command's output is lost, and it may go on in the guest, as process {}: \
                     {why}",
                    process.pid
                ));
                return Err(trouble);
            }
        },
        Err(trouble) => return Err(trouble),
    };
    for (output, bytes) in streams.outputs.iter_mut().zip([ended.stdout, ended.stderr]) {
        output.deliver(&bytes, agent)?;
    }
    result?;
    match ended.is_cut {
        true => Err(Trouble::Failed(format!(
            "the guest agent cut the output short at {most} MiB; the command's exit code was {}",
            ended.code
        ))),
        false => Ok(ended.code),
    }
}

fn read_all(agent: &Agent, input: &mut Input, why: &str) -> Result<Vec<u8>, Trouble> {
    let mut bytes = Vec::new();
    while !input.has_ended {
        agent.may_go_on()?;
        input.wait(GLANCE);
        bytes.extend(input.take(agent.portion())?);
        if bytes.len() > MOST_INPUT {
            return Err(Trouble::Failed(format!(
                "{why}, so at most {} MiB of input can be passed; nothing was run",
                MOST_INPUT >> 20
            )));
        }
    }
    Ok(bytes)
}

fn end(agent: &Agent, process: &Process) -> Result<Ended, Trouble> {
    agent.wind_down();
    let pid = process.pid.to_string();
    let run = |words: &[&str]| output_of(agent, &process::command(words, None));
    let ended = match ending(process.pid, "none", "", false).run(agent) {
        Err(Trouble::Refused(_)) if agent.is_windows => {
            run(&["taskkill", "/T", "/F", "/PID", &pid])
        }
        Err(Trouble::Refused(_)) => run(&["kill", "-KILL", &pid]),
        ended => ended,
    };
    match ended {
        Ok(_) => process.wait(Duration::ZERO),
        Err(trouble) => process.look()?.ok_or(trouble),
    }
}
