//! `vmrunner restore`

use std::path::PathBuf;

use clap::Args;

use super::args::{PlaceArgs, SpecArgs};
use super::{job, output};
use crate::api::Failure;
use crate::snapshots::restoring::{self, Wish};

#[derive(Args)]
pub struct RestoreArgs {
    /// The snapshot
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    spec: SpecArgs,
    /// Overwrite the disks and the identity that the VM has now
    #[arg(long)]
    replace: bool,
    /// Make another machine, with a new UUID, new MACs and a new TPM, which boots
    #[arg(long)]
    as_new: bool,
    #[command(flatten)]
    place: PlaceArgs,
}

pub fn restore(args: RestoreArgs) -> Result<(), Failure> {
    let (name, report) = job::run(move |job| {
        let spec = args.spec.load()?.spec;
        let wish = Wish {
            folder: &args.folder,
            spec: &spec,
            settings: &args.place.settings(&spec, args.spec.path())?,
            may_replace: args.replace,
            as_new: args.as_new,
        };
        Ok((spec.name.clone(), restoring::restore(&wish, job)?))
    })?;
    report.warnings.iter().for_each(output::warn);
    let next = if report.will_resume {
        "resumes the guest"
    } else {
        "boots it"
    };
    output::print(&format!(
        "{name} is restored; the next `vmrunner run` {next}.\n"
    ))
}
