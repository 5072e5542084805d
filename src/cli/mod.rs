//! The command line: [`commands`] lists the commands, and each has one short file.

mod advice;
mod args;
mod check;
mod cluster;
mod commands;
mod console;
mod cp;
mod detach;
mod doctor;
mod exec;
mod generate;
mod guest;
mod interrupts;
mod job;
mod leave;
mod list;
mod logs;
#[cfg(feature = "kubernetes")]
mod manifest;
mod output;
mod parse;
mod plan;
mod preview;
mod requests;
mod resize;
mod restore;
mod rm;
mod run;
mod send_keys;
mod serve;
mod snapshot;
mod status;
mod stop;
mod target;
mod view;
mod wait;
mod watch;

use std::process::ExitCode;

use self::commands::Command;
use crate::api::{Exit, Failure};
use crate::control::protocol::Request;
use crate::spec::LogLevel;
use crate::sys::{backstop, log, stderr};

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    let first = words.get(1).cloned().unwrap_or_default();
    if first == backstop::ARGUMENT {
        return backstop::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let command = match parse::parse(words) {
        Ok(command) => command,
        // Exit code 2 could be taken for the guest command's own.
        Err(error) if first == "exec" && error.use_stderr() => {
            let _ = error.print();
            return ExitCode::from(Exit::ExecFailed as u8);
        }
        Err(error) => error.exit(),
    };
    let code = dispatch(command).unwrap_or_else(|failure| {
        log::complain(LogLevel::Error, &failure.message);
        ExitCode::from(failure.exit as u8)
    });
    stderr::finish();
    code
}

fn dispatch(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Exec(args) => return exec::exec(&args),
        Command::Run(args) => return run::run(args),
        Command::Check(args) => check::check(&args),
        Command::Plan(args) => plan::plan(&args),
        Command::Doctor(args) => doctor::doctor(args),
        #[cfg(feature = "kubernetes")]
        Command::Manifest(args) => manifest::manifest(&args),
        Command::List(args) => list::list(&args),
        Command::Logs(args) => logs::logs(&args),
        Command::Rm(args) => rm::rm(&args),
        Command::Status(args) => status::status(&args),
        Command::Wait(args) => wait::wait(&args),
        Command::Resize(args) => resize::resize(&args),
        Command::Stop(args) => stop::stop(&args),
        Command::Save(target) => leave::leave(&target, &Request::Save),
        Command::Handover(target) => leave::leave(&target, &Request::Handover),
        Command::Snapshot(args) => snapshot::snapshot(args),
        Command::Restore(args) => restore::restore(args),
        Command::Reset(target) => Ok(target.find()?.tell(&Request::Reset)?),
        Command::Pause(target) => requests::pause(&target, true),
        Command::Resume(target) => requests::pause(&target, false),
        Command::Console(target) => console::console(&target),
        Command::View(args) => view::view(args),
        Command::Screenshot(args) => requests::screenshot(&args),
        Command::Qmp(args) => requests::qmp(&args),
        Command::Cp(args) => cp::cp(&args),
        Command::SendKeys(args) => send_keys::send_keys(&args),
        Command::Probe(args) => requests::probe(&args),
        Command::Schema => output::print_json(&crate::spec::schema()),
        Command::Completions { shell } => generate::completions(shell),
        Command::Man => generate::man(),
    }
    .map(|()| ExitCode::SUCCESS)
}
