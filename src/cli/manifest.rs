//! `vmrunner manifest`: the Kubernetes objects that run a spec without an operator.

use super::args::SpecArgs;
use super::output;
use crate::api::Failure;
use crate::kube::manifest::{Options, Workload};
use crate::machine::ram_sizes;

#[derive(clap::Args)]
pub struct ManifestArgs {
    #[command(flatten)]
    spec: SpecArgs,
    #[command(flatten)]
    options: Options,
}

pub fn manifest(args: &ManifestArgs) -> Result<(), Failure> {
    let loaded = args.spec.load()?;
    let workload = Workload::new(
        &loaded.spec,
        ram_sizes::footprint(&loaded.spec),
        &args.options,
    )?;
    for warning in loaded.warnings.iter().chain(&workload.warnings) {
        output::warn(warning);
    }
    output::print(&workload.to_yaml())
}
