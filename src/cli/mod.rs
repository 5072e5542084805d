//! The command line: arguments here and in [`args`], and one short file for each command.

mod args;
mod check;
mod console;
mod doctor;
mod exec;
mod generate;
mod list;
#[cfg(feature = "kubernetes")]
mod manifest;
mod output;
mod parse;
mod plan;
mod requests;
mod resize;
mod run;
mod status;
mod stop;
mod target;
mod wait;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

pub use self::args::SpecArgs;
use self::target::Target;
use crate::api::{Exit, Failure};
use crate::control::protocol::Request;
use crate::spec::LogLevel;
use crate::sys::backstop;
use crate::sys::log;

const EXAMPLES: &str = "\
Examples:
  vmrunner -c vm.yaml              Run a VM until it is off; Ctrl-C powers it down
  vmrunner doctor -c vm.yaml       Find out whether this host can run it
  vmrunner status                  See what the only running VM is doing
  vmrunner resize --cpus 4 --wait  Give it more CPUs
  vmrunner stop --name web         Power down one of several
  vmrunner run --help              See a command's options

Exit codes:
  0  The guest powered off, or the command succeeded
  1  QEMU or swtpm failed; or no runner, a refusal or a timeout
  2  Bad spec or bad arguments
  3  The host is not ready
  4  The guest did not power off in time, and was stopped by force";

/// Runs one QEMU virtual machine from a spec, follows edits to it, and powers it down gracefully
#[derive(Parser)]
#[command(name = "vmrunner", version, after_help = EXAMPLES)]
#[command(
    override_usage = "vmrunner COMMAND [OPTIONS]\n       vmrunner [OPTIONS]    the same as `vmrunner run`"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the VM in the foreground until it is off
    #[command(
        after_help = "Examples:\n  vmrunner run -c vm.yaml --console\n  vmrunner run -c vm.yaml --paused --gdb 1234"
    )]
    Run(run::RunArgs),
    /// Validate the spec; needs no QEMU and touches nothing
    #[command(after_help = "Example:\n  vmrunner check -c vm.yaml --json")]
    Check(check::CheckArgs),
    /// Print the command lines of QEMU and swtpm; touches nothing
    #[command(after_help = "Example:\n  vmrunner plan -c vm.yaml --accel kvm")]
    Plan(plan::PlanArgs),
    /// Check this host, against the spec if one is given
    #[command(after_help = "Example:\n  vmrunner doctor -c vm.yaml")]
    Doctor(doctor::DoctorArgs),
    /// Print the Kubernetes objects that run the VM without an operator
    #[cfg(feature = "kubernetes")]
    #[command(
        after_help = "Example:\n  vmrunner manifest -c vm.yaml --image registry.example/vmrunner | kubectl apply -f -"
    )]
    Manifest(manifest::ManifestArgs),
    /// List this user's running VMs
    List(list::ListArgs),
    /// Show what a VM is doing, and why
    #[command(after_help = "Example:\n  vmrunner status --name web --json")]
    Status(status::StatusArgs),
    /// Wait until a VM is in a state, or listens on a forwarded port
    #[command(
        after_help = "Examples:\n  vmrunner wait booted --timeout 120\n  vmrunner wait --port 22"
    )]
    Wait(wait::WaitArgs),
    /// Change CPUs or RAM, until the spec's own value next changes
    #[command(after_help = "Example:\n  vmrunner resize --cpus 4 --ram 2Gi --wait")]
    Resize(resize::ResizeArgs),
    /// Power the guest down, and wait until it is off
    #[command(after_help = "Examples:\n  vmrunner stop\n  vmrunner stop --name web --force")]
    Stop(stop::StopArgs),
    /// Reset the guest, as its reset button would
    Reset(Target),
    /// Halt the guest's CPUs
    Pause(Target),
    /// Let a paused guest go on
    Resume(Target),
    /// Attach to the guest's serial port; Ctrl-] detaches
    #[command(after_help = "Example:\n  vmrunner console --name web")]
    Console(Target),
    /// Save the guest's screen as a PNG
    #[command(after_help = "Example:\n  vmrunner screenshot screen.png")]
    Screenshot(requests::ScreenshotArgs),
    /// Send one QMP command, and print what it returns
    #[command(
        after_help = "Example:\n  vmrunner qmp human-monitor-command '{\"command-line\": \"info pci\"}'"
    )]
    Qmp(requests::QmpArgs),
    /// Run a command in the guest, through the guest agent
    #[command(after_help = "Example:\n  vmrunner exec --timeout 600 -- sh -c 'make test'")]
    Exec(exec::ExecArgs),
    /// Exit with 0 if the VM is live or ready, for a container's probes
    Probe(requests::ProbeArgs),
    /// Print the JSON Schema of the manifest
    #[command(after_help = "Example:\n  vmrunner schema > vmrunner.schema.json")]
    Schema,
    /// Print shell completions
    #[command(after_help = "Example:\n  source <(vmrunner completions bash)")]
    Completions {
        /// The shell that is to read them
        shell: clap_complete::Shell,
    },
    /// Print the man page
    #[command(after_help = "Example:\n  vmrunner man | man -l -")]
    Man,
}

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if words
        .get(1)
        .is_some_and(|first| first == backstop::ARGUMENT)
    {
        return backstop::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let is_exec = words.get(1).is_some_and(|first| first == "exec");
    let command = match parse::parse(words) {
        Ok(command) => command,
        // Exit code 2 could be taken for the guest command's own.
        Err(error) if is_exec && error.use_stderr() => {
            let _ = error.print();
            return ExitCode::from(Exit::ExecFailed as u8);
        }
        Err(error) => error.exit(),
    };
    dispatch(command).unwrap_or_else(|failure| {
        log::complain(LogLevel::Error, &failure.message);
        ExitCode::from(failure.exit as u8)
    })
}

fn dispatch(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Exec(args) => return exec::exec(&args),
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::check(&args),
        Command::Plan(args) => plan::plan(&args),
        Command::Doctor(args) => doctor::doctor(args),
        #[cfg(feature = "kubernetes")]
        Command::Manifest(args) => manifest::manifest(&args),
        Command::List(args) => list::list(&args),
        Command::Status(args) => status::status(&args),
        Command::Wait(args) => wait::wait(&args),
        Command::Resize(args) => resize::resize(&args),
        Command::Stop(args) => stop::stop(&args),
        Command::Reset(target) => Ok(target.find()?.tell(&Request::Reset)?),
        Command::Pause(target) => requests::pause(&target, true),
        Command::Resume(target) => requests::pause(&target, false),
        Command::Console(target) => console::console(&target),
        Command::Screenshot(args) => requests::screenshot(&args),
        Command::Qmp(args) => requests::qmp(&args),
        Command::Probe(args) => requests::probe(&args),
        Command::Schema => output::print_json(&crate::spec::schema()),
        Command::Completions { shell } => generate::completions(shell),
        Command::Man => generate::man(),
    }
    .map(|()| ExitCode::SUCCESS)
}
