//! `vmrunner plan`

use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::args::{HostArgs, SpecArgs};
use super::{cluster, output, preview};
use crate::api::Failure;
use crate::host::{Settings, Verdict};
use crate::qemu::Command;
use crate::spec::Loaded;
use crate::supervisor::Survey;
use crate::sys::runtime::{run_beside, wait_for};

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print {"qemu": [argv], "swtpm": [argv] or null, "helpers": [[argv], ...]}
    #[arg(long)]
    json: bool,
    /// Show instead what the running VM would do if its spec had this file's content
    #[arg(long)]
    live: bool,
    /// With --live, the VM that `list` shows by this name [default: the name in the file]
    #[arg(long, requires = "live")]
    name: Option<String>,
    #[command(flatten)]
    host: HostArgs,
}

pub fn plan(args: &PlanArgs) -> Result<(), Failure> {
    if args.live {
        let (name, runtime_dir) = (args.name.as_deref(), args.host.runtime_dir.as_deref());
        return preview::show(args.spec.path(), name, runtime_dir, args.json);
    }
    let loaded = args.spec.load()?;
    let settings = args.host.settings(&loaded.spec, Some(args.spec.path()))?;
    let (pod, json) = (args.host.pod_name.clone(), args.json);
    run_beside(move || show(&loaded, settings, pod.as_deref(), json))
}

/// What the host lacks is only a warning: a plan is most wanted when the start fails.
pub fn show(
    loaded: &Loaded,
    mut settings: Settings,
    pod: Option<&str>,
    json: bool,
) -> Result<(), Failure> {
    wait_for(cluster::allocate(
        &loaded.spec,
        pod,
        Duration::ZERO,
        &mut settings,
    ));
    let mut survey = Survey::take(&loaded.spec, &settings)?;
    let findings = survey.findings.0.iter();
    let problems = findings.filter(|it| ![Verdict::Fine, Verdict::Note].contains(&it.verdict));
    for text in loaded.warnings.iter().chain(problems.map(|it| &it.text)) {
        output::warn(text);
    }
    let (machine, qemu, swtpm) = survey.plan(&settings)?;
    let helpers = machine.devices.iter().flat_map(|it| &it.backend.helper);
    let helpers = Vec::from_iter(helpers.map(Command::of_helper));
    if json {
        let swtpm = swtpm.map(|swtpm| swtpm.argv);
        let helpers = Vec::from_iter(helpers.iter().map(|it| &it.argv));
        return output::print_json(&json!({"qemu": qemu.argv, "swtpm": swtpm, "helpers": helpers}));
    }
    let commands = swtpm.iter().chain(&helpers).chain([&qemu]);
    let commands = Vec::from_iter(commands.map(Command::readable));
    let (version, name) = (env!("CARGO_PKG_VERSION"), &loaded.spec.name);
    output::print(&format!(
        "# vmrunner {version}, for {name}\n\n{}\n",
        commands.join("\n\n")
    ))
}
