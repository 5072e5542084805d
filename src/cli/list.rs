//! `vmrunner list`

use clap::Args;
use serde_json::{Value, json};

use super::output;
use super::target::{self, Running};
use crate::api::Failure;
use crate::api::status::State;

#[derive(Args)]
pub struct ListArgs {
    /// Print each VM's status, with the name and runtime directory that reach it
    #[arg(long)]
    json: bool,
}

pub fn list(args: &ListArgs) -> Result<(), Failure> {
    let running = target::running().into_iter();
    if args.json {
        return output::print_json(&running.map(entry).collect::<Vec<_>>());
    }
    let head = ["NAME", "STATE", "CPUS", "RAM", "UPTIME", "SPEC"].map(str::to_owned);
    let rows: Vec<_> = [head].into_iter().chain(running.map(row)).collect();
    output::print(&output::table(&rows))
}

fn entry(vm: Running) -> Value {
    let unknown = || json!({"state": State::Unknown});
    let mut entry = vm.status.map_or_else(unknown, |status| json!(status));
    entry["name"] = vm.name.into();
    entry["runtimeDir"] = vm.runner.0.display().to_string().into();
    entry
}

fn row(vm: Running) -> [String; 6] {
    let Some(status) = vm.status else {
        return [&vm.name, State::Unknown.name(), "-", "-", "-", "-"].map(str::to_owned);
    };
    let (cpus, ram) = (status.cpus, status.ram);
    [
        vm.name,
        status.state.name().to_owned(),
        format!("{}/{}", cpus.current, cpus.maximum),
        format!("{}/{}", output::ram(ram.current), output::ram(ram.maximum)),
        output::time_span(output::epoch_seconds().saturating_sub(status.start_time)),
        output::short_path(&status.config),
    ]
}
