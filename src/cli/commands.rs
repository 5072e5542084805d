//! The commands, as `vmrunner --help` lists them.

use clap::{Parser, Subcommand};

use super::target::Target;
use super::{
    check, cp, doctor, exec, list, plan, requests, resize, restore, run, send_keys, snapshot,
    status, stop, wait,
};

pub const EXAMPLES: &str = "\
Examples:
  vmrunner -c vm.yaml              Run a VM until it is off; Ctrl-C powers it down
  vmrunner -c vm.yaml --detach     Run it in the background
  vmrunner doctor -c vm.yaml       Find out whether this host can run it
  vmrunner status                  See what the only running VM is doing
  vmrunner resize --cpus 4 --wait  Give it more CPUs
  vmrunner stop --name web         Power down one of several
  vmrunner run --help              See a command's options

Exit codes:
  0  The guest powered off, was saved or was handed over; or the command succeeded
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
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the VM until it is off, in the foreground or with --detach
    #[command(
        after_help = "Examples:\n  vmrunner run -c vm.yaml --console\n  vmrunner run -c vm.yaml --paused --gdb 1234"
    )]
    Run(run::RunArgs),
    /// Validate the spec; needs no QEMU and touches nothing
    #[command(after_help = "Example:\n  vmrunner check -c vm.yaml --json")]
    Check(check::CheckArgs),
    /// Print the command lines of QEMU and swtpm; touches nothing
    #[command(
        after_help = "Examples:\n  vmrunner plan -c vm.yaml --accel kvm\n  vmrunner plan --live -c edited.yaml"
    )]
    Plan(plan::PlanArgs),
    /// Check this host, against the spec if one is given
    #[command(after_help = "Example:\n  vmrunner doctor -c vm.yaml")]
    Doctor(doctor::DoctorArgs),
    /// Print the Kubernetes objects that run the VM without an operator
    #[cfg(feature = "kubernetes")]
    #[command(
        after_help = "Example:\n  vmrunner manifest -c vm.yaml --image registry.example/vmrunner | kubectl apply -f -"
    )]
    Manifest(super::manifest::ManifestArgs),
    /// List this user's running VMs, or all of them
    List(list::ListArgs),
    /// Print the log of a VM that was started with `run --detach`
    #[command(after_help = "Example:\n  vmrunner logs --name web --follow")]
    Logs(super::logs::LogsArgs),
    /// Remove a stopped VM; it lists what will go, and asks
    #[command(
        after_help = "Examples:\n  vmrunner rm --name web\n  vmrunner rm -c web.yaml --disks"
    )]
    Rm(super::rm::RmArgs),
    /// Show what a VM is doing, and why
    #[command(after_help = "Example:\n  vmrunner status --name web --json")]
    Status(status::StatusArgs),
    /// Wait until a VM is in a state, or listens on a forwarded port
    #[command(
        after_help = "Examples:\n  vmrunner wait booted --timeout 120\n  vmrunner wait --port 22\n  vmrunner wait applied"
    )]
    Wait(wait::WaitArgs),
    /// Change CPUs or RAM, until the spec's own value next changes
    #[command(after_help = "Example:\n  vmrunner resize --cpus 4 --ram 2Gi --wait")]
    Resize(resize::ResizeArgs),
    /// Power the guest down, and wait until it is off
    #[command(after_help = "Examples:\n  vmrunner stop\n  vmrunner stop --name web --force")]
    Stop(stop::StopArgs),
    /// Write the guest's state to disk, and end the runner; the next run resumes it
    #[command(after_help = "Example:\n  vmrunner save --name web && vmrunner run -c web.yaml")]
    Save(Target),
    /// Move the running guest to a standby, which `run --take-over` starts
    #[command(
        after_help = "Example:\n  vmrunner run -c web.yaml --take-over &\n  vmrunner handover --name web"
    )]
    Handover(Target),
    /// Copy a VM's disks and identity into a new folder, all from one instant
    #[command(
        after_help = "Examples:\n  vmrunner snapshot backups/monday --name web\n  vmrunner snapshot backups/tuesday --base backups/monday -c web.yaml\n  vmrunner snapshot ready --memory"
    )]
    Snapshot(snapshot::SnapshotArgs),
    /// Put a snapshot's disks and identity back, for a stopped VM
    #[command(
        after_help = "Examples:\n  vmrunner restore backups/tuesday -c web.yaml --replace\n  vmrunner restore backups/tuesday -c clone.yaml --as-new"
    )]
    Restore(restore::RestoreArgs),
    /// Reset the guest, as its reset button would
    Reset(Target),
    /// Halt the guest's CPUs
    Pause(Target),
    /// Let a paused guest go on
    Resume(Target),
    /// Attach to the guest's serial port; Ctrl-] detaches
    #[command(after_help = "Example:\n  vmrunner console --name web")]
    Console(Target),
    /// Print the URL of a console for the browser, and serve it until Ctrl-C
    #[command(after_help = "Example:\n  vmrunner view --name web")]
    View(super::view::ViewArgs),
    /// Save the guest's screen as a PNG
    #[command(after_help = "Example:\n  vmrunner screenshot screen.png")]
    Screenshot(requests::ScreenshotArgs),
    /// Send one QMP command, and print what it returns
    #[command(
        after_help = "Example:\n  vmrunner qmp human-monitor-command '{\"command-line\": \"info pci\"}'"
    )]
    Qmp(requests::QmpArgs),
    /// Run a command in the guest, through the guest agent
    #[command(
        after_help = "Examples:\n  vmrunner exec --timeout 600 -- make -C /src test\n  vmrunner exec -i -- sh <setup.sh"
    )]
    Exec(exec::ExecArgs),
    /// Copy a file or a folder to or from the guest, through the guest agent
    #[command(after_help = "Examples:\n  vmrunner cp src :/root\n  vmrunner cp :/var/log/syslog .")]
    Cp(cp::CpArgs),
    /// Press keys on the guest's keyboard
    #[command(
        after_help = "Examples:\n  vmrunner send-keys ctrl-alt-delete\n  vmrunner send-keys --text root enter"
    )]
    SendKeys(send_keys::SendKeysArgs),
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
