//! `vmrunner check`

use clap::Args;

use super::{SpecArgs, output};
use crate::api::Failure;
use crate::spec::LogLevel;
use crate::sys::log;

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print the spec with its defaults filled in and its secrets hidden
    #[arg(long)]
    json: bool,
}

pub fn check(args: &CheckArgs) -> Result<(), Failure> {
    let loaded = args.spec.load()?;
    loaded
        .warnings
        .iter()
        .for_each(|warning| log::complain(LogLevel::Warn, warning));
    let spec = &loaded.spec;
    if args.json {
        return output::print_json(spec);
    }
    let summary = crate::machine::summary(spec);
    output::print(&format!(
        "{} is valid: {}: {summary}\n",
        args.spec.config.display(),
        spec.name
    ))
}
