//! `vmrunner rm`

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};

use super::args::PlaceArgs;
use super::output;
use crate::api::Failure;
use crate::host::spec_file;
use crate::spec::Bytes;
use crate::store::removal::Removal;
use crate::store::{known, owner};
use crate::text::printable;

/// It takes no variables and has no default, so that the command line says which VM goes.
#[derive(Args)]
#[command(group(ArgGroup::new("vm").required(true).multiple(true)))]
pub struct RmArgs {
    /// The VM that `list --all` shows by this name
    #[arg(long, group = "vm", conflicts_with_all = ["config", "data_dir"])]
    name: Option<String>,
    /// The VM of this spec
    #[arg(short, long, value_name = "FILE", group = "vm")]
    config: Option<PathBuf>,
    /// The VM with this data directory
    #[arg(long, value_name = "DIR", group = "vm")]
    data_dir: Option<PathBuf>,
    /// Also remove the image files that the runner has made for it, unless another VM uses them
    #[arg(long)]
    disks: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

pub fn rm(args: &RmArgs) -> Result<(), Failure> {
    let data_dir = find(args)?;
    let removal = Removal::plan(&data_dir, args.config.as_deref())?;
    output::print(&describe(&removal, &data_dir, args.disks))?;
    if !args.yes {
        confirm()?;
    }
    let left = removal.carry_out(args.disks)?;
    if !left.is_empty() {
        let names = left.iter().filter_map(|it| it.file_name());
        let names = Vec::from_iter(names.map(|it| printable(it.as_encoded_bytes())));
        let text = format!("{} stays, as it still holds", shown(&data_dir));
        output::warn(format!("{text} {}", names.join(", ")));
    }
    output::print("The VM is removed.\n")
}

fn find(args: &RmArgs) -> Result<PathBuf, Failure> {
    if let Some(config) = &args.config {
        let spec = spec_file::load(config)?.spec;
        let by_spec = || Ok::<_, Failure>(PlaceArgs::default().settings(&spec, config)?.data_dir);
        let data_dir = args.data_dir.clone().map_or_else(by_spec, Ok)?;
        // A start may take over the directory of a spec that has moved. Removing it takes more.
        let is_another = |it: &PathBuf| owner::file_behind(it) != owner::file_behind(config);
        return match owner::spec_of(&data_dir).filter(is_another) {
            None => Ok(data_dir),
            Some(other) => Err(Failure::failed(format!(
                "the VM in {} has last run from another spec, {}; if you do mean it, choose it by \
                 --name or --data-dir alone",
                shown(&data_dir),
                shown(&other)
            ))),
        };
    }
    if let Some(data_dir) = &args.data_dir {
        return Ok(data_dir.clone());
    }
    let name = args.name.as_deref().unwrap_or_default();
    let named = known::all().into_iter().filter(|vm| vm.name == name);
    match &Vec::from_iter(named.map(|vm| vm.data_dir))[..] {
        [only] => Ok(only.clone()),
        [] => Err(Failure::failed(format!(
            "no VM named `{name}` has a data directory; `vmrunner list --all` shows this user's VMs"
        ))),
        several => Err(Failure::failed(format!(
            "several VMs are named `{name}`: {}; choose one with --data-dir",
            Vec::from_iter(several.iter().map(|it| shown(it))).join(", ")
        ))),
    }
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

fn describe(removal: &Removal, data_dir: &Path, with_images: bool) -> String {
    let identity = match removal.has_tpm {
        true => {
            "its identity, with the TPM's keys; what is sealed with them cannot be opened again"
        }
        false => "its identity",
    };
    let mut going = vec![[shown(data_dir), identity.to_owned()]];
    going.extend((removal.state.iter()).map(|it| [shown(it), "its saved guest".into()]));
    let own_logs = removal.logs.iter().filter(|it| !it.is_shared);
    going.extend(own_logs.map(|it| [shown(&it.folder), "its log".into()]));
    let mut staying = Vec::new();
    for image in &removal.images {
        let path = shown(&image.path);
        match &image.reason_to_stay {
            Some(why) => staying.push([path, why.clone()]),
            None if with_images => {
                going.push([
                    path,
                    format!("a disk that holds {} MiB", image.bytes.div_ceil(Bytes::MIB)),
                ]);
            }
            None => staying.push([path, "a disk, which would go with --disks".into()]),
        }
    }
    let section = |(title, rows): (&str, Vec<[String; 2]>)| {
        let indented = rows
            .into_iter()
            .map(|[path, what]| [format!("  {path}"), what]);
        let table = output::table(&Vec::from_iter(indented));
        (!table.is_empty()).then(|| format!("{title}\n{table}"))
    };
    let sections = [("This goes for good:", going), ("This stays:", staying)];
    sections.into_iter().filter_map(section).collect()
}

fn confirm() -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        let text = "nothing was removed, as there is no terminal to ask on; add --yes";
        return Err(Failure::bad_input(text));
    }
    output::write(&mut io::stderr(), b"Remove it? [y/N] ")?;
    let mut answer = String::new();
    let _ = io::stdin().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::failed("nothing was removed")),
    }
}
