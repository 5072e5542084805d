//! `vmrunner snapshot`

use std::path::{Path, PathBuf};

use clap::Args;

use super::args::PlaceArgs;
use super::target::Target;
use super::{job, output};
use crate::api::Failure;
use crate::control::client::Runner;
use crate::host::spec_file;
use crate::snapshots::taking::{Report, Wish};
use crate::snapshots::{live, merging, stopped};
use crate::store::data_dir::RECORD_FILE;
use crate::store::images::{FileId, Job};

#[derive(Args)]
pub struct SnapshotArgs {
    /// The folder to write, which must be new or empty
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Keep the running guest's RAM and devices too; it is paused meanwhile
    #[arg(long)]
    memory: bool,
    /// Copy only what has changed since this snapshot, where that is known
    #[arg(long, value_name = "EARLIER")]
    base: Option<PathBuf>,
    /// Copy no VM, but this snapshot and its bases into one that needs no base
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["memory", "base"])]
    merge: Option<PathBuf>,
    /// Print the snapshot's snapshot.json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    place: PlaceArgs,
}

pub fn snapshot(args: SnapshotArgs) -> Result<(), Failure> {
    let (folder, json) = (args.folder.clone(), args.json);
    let Report { manifest, warnings } = job::run(move |job| {
        take(&args, job).map_err(|failure| match job.go_on() {
            Ok(()) => failure,
            Err(_) => Failure::failed("the snapshot was cancelled"),
        })
    })?;
    warnings.iter().for_each(output::warn);
    if json {
        return output::print_json(&manifest);
    }
    let kind = if manifest.base.is_some() {
        "an incremental"
    } else {
        "a full"
    };
    let with = match (manifest.memory, manifest.frozen) {
        (true, _) => ", with memory",
        (_, true) => ", with its file systems frozen",
        _ => "",
    };
    let name = crate::text::printable(manifest.name.as_bytes());
    output::print(&format!(
        "{} is {kind} snapshot of {name}{with}.\n",
        folder.display()
    ))
}

fn take(args: &SnapshotArgs, job: &Job) -> Result<Report, Failure> {
    if let Some(from) = &args.merge {
        return merging::merge(from, &args.folder, job);
    }
    let wish = Wish {
        folder: args.folder.clone(),
        base: args.base.clone(),
        with_memory: args.memory,
    };
    match (running(args)?, args.target.spec()) {
        (Some(runner), _) => live::take(&runner, &wish, job),
        (None, Some(config)) => {
            let loaded = spec_file::load(&config)?;
            stopped::take(
                &loaded,
                &args.place.settings(&loaded.spec, &config)?,
                &wish,
                job,
            )
        }
        (None, None) => {
            let text = format!(
                "{}; for a stopped VM, name its spec with -c",
                args.target.absence()
            );
            Err(Failure::failed(text))
        }
    }
}

/// A backup must not be of a throwaway run that happens to have the same spec.
fn running(args: &SnapshotArgs) -> Result<Option<Runner>, Failure> {
    let Some(runner) = args.target.look()? else {
        return Ok(None);
    };
    let own = runner.glance()?.data_dir;
    let is_own = |given: &Path| {
        own.as_ref()
            .is_some_and(|it| FileId::at(it.as_ref()) == FileId::at(given))
    };
    let config = args.target.spec().filter(|_| args.target.is_by_spec());
    match (args.place.data_dir.as_deref(), &own, config) {
        (Some(given), _, Some(_)) if !is_own(given) => Ok(None),
        (Some(given), Some(own), None) if !is_own(given) => Err(Failure::failed(format!(
            "that VM's data directory is {own}; leave out --data-dir"
        ))),
        (None, None, Some(config)) => {
            let lasting = args
                .place
                .settings(&spec_file::load(&config)?.spec, &config)?
                .data_dir;
            match lasting.join(RECORD_FILE).exists() {
                true => Err(Failure::failed(format!(
                    "this spec has both an ephemeral run and a stopped VM in {}; end that run, or \
                     choose it with --name or --runtime-dir",
                    lasting.display()
                ))),
                false => Ok(Some(runner)),
            }
        }
        _ => Ok(Some(runner)),
    }
}
