//! `vmrunner manifest`: the Kubernetes objects that run a spec without an operator.

use super::{SpecArgs, output};
use crate::api::Failure;
use crate::kube::manifest::{Options, Workload};
use crate::machine::memory;
use crate::spec::LogLevel;
use crate::sys::log;

#[derive(clap::Args)]
pub struct ManifestArgs {
    #[command(flatten)]
    spec: SpecArgs,
    #[command(flatten)]
    options: Options,
}

pub fn manifest(args: &ManifestArgs) -> Result<(), Failure> {
    let loaded = args.spec.load()?;
    let workload = Workload::new(&loaded.spec, memory::footprint(&loaded.spec), &args.options)?;
    for warning in loaded.warnings.iter().chain(&workload.warnings) {
        log::complain(LogLevel::Warn, warning);
    }
    output::print(&workload.to_yaml())
}
