//! `vmrunner check`

use clap::Args;

use super::args::SpecArgs;
use super::output;
use crate::api::Failure;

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
    loaded.warnings.iter().for_each(output::warn);
    let spec = &loaded.spec;
    if args.json {
        return output::print_json(spec);
    }
    let summary = crate::machine::summary(spec);
    output::print(&format!(
        "{} is valid: {}: {summary}\n",
        args.spec.path().display(),
        spec.name
    ))
}
