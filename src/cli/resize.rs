//! `vmrunner resize`

use std::time::{Duration, Instant};

use clap::{ArgGroup, Args};

use super::target::Target;
use super::{args, output, status, watch};
use crate::api::Failure;
use crate::api::status::{Level, Status};
use crate::control::protocol::Request;
use crate::spec::Bytes;

#[derive(Args)]
#[command(group(ArgGroup::new("size").args(["cpus", "ram"]).required(true).multiple(true)))]
pub struct ResizeArgs {
    /// How many CPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// How much RAM, such as 2Gi
    #[arg(long, value_name = "QUANTITY", value_parser = Bytes::parse_ram)]
    ram: Option<Bytes>,
    /// Return once the guest has it
    #[arg(long)]
    wait: bool,
    /// With --wait, give up after this many seconds; the target stays
    #[arg(long, value_name = "SECONDS", value_parser = args::duration, default_value = "120", requires = "wait")]
    timeout: Duration,
    #[command(flatten)]
    target: Target,
}

/// CPUs or RAM: what was asked for, and how far the VM is.
struct Progress<'a> {
    label: &'static str,
    asked: u64,
    level: &'a Level,
    show: fn(u64) -> String,
}

impl ResizeArgs {
    fn progress<'a>(&self, status: &'a Status) -> impl Iterator<Item = Progress<'a>> + use<'a> {
        let cpus = self.cpus.map(|count| Progress {
            label: "CPUs",
            asked: count.into(),
            level: &status.cpus,
            show: |count| count.to_string(),
        });
        let ram = self.ram.map(|bytes| Progress {
            label: "RAM",
            asked: bytes.0,
            level: &status.ram,
            show: output::ram,
        });
        cpus.into_iter().chain(ram)
    }

    fn describe(&self, status: &Status) -> String {
        let line = |one: Progress| format!("{}: {}", one.label, status::level(one.level, one.show));
        let lines: Vec<_> = self.progress(status).map(line).collect();
        lines.join(", ")
    }

    /// Why waiting will not help.
    fn obstacle(&self, status: &Status) -> Option<String> {
        let why = self.progress(status).find_map(|one| match one.level {
            level if level.desired != one.asked => Some("the target was changed meanwhile"),
            level => level
                .needs_restart
                .then_some("this run cannot reach the target"),
        })?;
        Some(format!("{why}: {}", self.describe(status)))
    }
}

pub fn resize(args: &ResizeArgs) -> Result<(), Failure> {
    let runner = args.target.find()?;
    runner.tell(&Request::Resize {
        cpus: args.cpus,
        ram: args.ram.map(|ram| ram.0),
    })?;
    if !args.wait {
        if let Some(text) = args.obstacle(&runner.glance()?) {
            output::warn(text);
        }
        return Ok(());
    }
    let settled = |status: &Status| {
        args.obstacle(status).is_some()
            || args.progress(status).all(|one| one.level.reason.is_none())
    };
    let deadline = Some(Instant::now() + args.timeout);
    let status = watch::until(&runner, deadline, settled, |status| args.describe(status))
        .map_err(watch::explain)?;
    match args.obstacle(&status) {
        Some(text) => Err(Failure::failed(text)),
        None => output::print(&(args.describe(&status) + "\n")),
    }
}
