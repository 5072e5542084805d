//! The commands that are one request: `pause`, `resume`, `screenshot`, `qmp` and `probe`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use serde_json::Value;

use super::target::Target;
use super::{output, watch};
use crate::api::Failure;
use crate::api::status::{State, Status};
use crate::control::protocol::Request;

pub fn pause(target: &Target, paused: bool) -> Result<(), Failure> {
    let runner = target.find()?;
    let (request, goal) = if paused {
        (Request::Pause, State::Paused)
    } else {
        (Request::Resume, State::Running)
    };
    runner.tell(&request)?;
    let deadline = Instant::now() + Duration::from_secs(20);
    let reached = |status: &Status| status.state == goal;
    watch::until(&runner, Some(deadline), reached, watch::state).map_err(watch::explain)?;
    Ok(())
}

#[derive(Args)]
pub struct ScreenshotArgs {
    /// Where to write the PNG; `-` is stdout
    file: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub fn screenshot(args: &ScreenshotArgs) -> Result<(), Failure> {
    let to_stdout = args.file == Path::new("-");
    if to_stdout && io::stdout().is_terminal() {
        let text = "a PNG would garble the terminal; name a file, or redirect stdout";
        return Err(Failure::bad_input(text));
    }
    let encoded: String = args.target.find()?.ask(&Request::Screenshot)?;
    let image = BASE64_STANDARD.decode(encoded).map_err(Failure::failed)?;
    if to_stdout {
        return output::write(&mut io::stdout(), &image);
    }
    std::fs::write(&args.file, image)
        .map_err(|error| Failure::failed(format!("cannot write {}: {error}", args.file.display())))
}

#[derive(Args)]
pub struct QmpArgs {
    /// Such as query-status; query-commands lists them all
    command: String,
    /// Its arguments, as a JSON object
    #[arg(value_name = "JSON", default_value = "{}", value_parser = json_object)]
    arguments: Value,
    #[command(flatten)]
    target: Target,
}

fn json_object(text: &str) -> Result<Value, String> {
    serde_json::from_str(text)
        .map(Value::Object)
        .map_err(|error| format!("expected a JSON object: {error}"))
}

pub fn qmp(args: &QmpArgs) -> Result<(), Failure> {
    let request = Request::Qmp {
        name: args.command.clone(),
        arguments: args.arguments.clone(),
    };
    output::print_json(&args.target.find()?.ask::<Value>(&request)?)
}

#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    /// The runner and QEMU answer, as for /healthz
    Live,
    /// The guest's CPUs run, as for /readyz
    Ready,
}

#[derive(Args)]
pub struct ProbeArgs {
    /// What to ask
    probe: Probe,
    #[command(flatten)]
    target: Target,
}

pub fn probe(args: &ProbeArgs) -> Result<(), Failure> {
    Ok(args.target.find()?.tell(&match args.probe {
        Probe::Live => Request::Live,
        Probe::Ready => Request::Ready,
    })?)
}
