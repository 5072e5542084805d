//! `vmrunner list`

use clap::Args;
use serde_json::{Value, json};

use super::output;
use super::target::{self, Running};
use crate::api::Failure;
use crate::api::status::State;
use crate::store::known::{self, Known};

#[derive(Args)]
pub struct ListArgs {
    /// Print each VM's status, with the name and runtime directory that reach it
    #[arg(long)]
    json: bool,
    /// List the stopped and saved VMs too
    #[arg(short, long)]
    all: bool,
}

pub fn list(args: &ListArgs) -> Result<(), Failure> {
    let running = target::running();
    let is_listed = |known: &Known| {
        running.iter().any(|vm| match &vm.status {
            Some(status) => status
                .data_dir
                .as_ref()
                .is_some_and(|it| known.is_at(it.as_ref())),
            None => vm.name == known.name && known.is_in_use(),
        })
    };
    let mut others = if args.all { known::all() } else { Vec::new() };
    others.retain(|it| !is_listed(it));
    let running = running.into_iter();
    if args.json {
        let entries = running.map(entry).chain(others.iter().map(other_entry));
        return output::print_json(&entries.collect::<Vec<_>>());
    }
    let head = ["NAME", "STATE", "CPUS", "RAM", "UPTIME", "SPEC"].map(str::to_owned);
    let rows = running.map(row).chain(others.iter().map(other_row));
    output::print(&output::table(&Vec::from_iter(
        [head].into_iter().chain(rows),
    )))
}

/// Of a VM whose runner is not to be found here.
fn state(vm: &Known) -> &'static str {
    match known::saved_state(&vm.data_dir) {
        _ if vm.is_in_use() => State::Unknown.name(),
        Some(_) => "saved",
        None => "stopped",
    }
}

fn other_entry(vm: &Known) -> Value {
    let config = vm.spec().map(|it| it.display().to_string());
    let data_dir = vm.data_dir.display().to_string();
    json!({"name": vm.name, "state": state(vm), "config": config, "dataDir": data_dir})
}

fn other_row(vm: &Known) -> [String; 6] {
    let spec = (vm.spec()).map(|it| output::short_path(&it.display().to_string()));
    let spec = spec.as_deref().unwrap_or("-");
    [&vm.name, state(vm), "-", "-", "-", spec].map(str::to_owned)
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
