//! `vmrunner doctor`

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::args::{DEFAULT_CONFIG, HostArgs};
use super::run::listen_address;
use super::{cluster, output, view};
use crate::api::Failure;
use crate::host::{Findings, Verdict, spec_file};
use crate::snapshots::Daemon;
use crate::spec::Loaded;
use crate::supervisor;
use crate::sys::log::{self, GREEN, RED, YELLOW};
use crate::sys::runtime::{run_beside, wait_for};

/// Checked where no spec is given: the defaults, and then what a spec may ask for beyond them.
const PLAIN: &str = "vm: {}";
const FULL: &str =
    "vm: {useTpm: true, firmware: secure, networks: [{tap: {}}], displays: [{spice: {}}]}";

#[derive(Args)]
pub struct DoctorArgs {
    /// The spec to check the host against [default: /etc/opt/vmrunner/config.yaml, if it exists]
    #[arg(short, long, value_name = "FILE", env = "VMRUNNER_CONFIG")]
    config: Option<PathBuf>,
    /// Check that `run` could serve its metrics here: HOST:PORT, or :PORT for all addresses
    #[arg(long, value_name = "ADDR", env = "VMRUNNER_LISTEN", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    host: HostArgs,
}

pub fn doctor(args: DoctorArgs) -> Result<(), Failure> {
    run_beside(move || report(&args))
}

fn report(args: &DoctorArgs) -> Result<(), Failure> {
    let default = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
    let mut findings = match args.config.as_deref().or(default) {
        Some(path) => examine(&spec_file::load(path)?, Some(path), args)?,
        None => examine_without_spec(args)?,
    };
    for (command, need) in [
        ("snapshot", Daemon::require()),
        ("view", view::require(view::NOVNC.as_ref())),
    ] {
        // The VM runs without them, so they are no warning.
        let text = need.map_or_else(
            |lack| lack.message,
            |()| "what it needs is installed".into(),
        );
        findings.add(command, Verdict::Note, text);
    }
    let lines = findings.0.iter().map(|finding| {
        let (mark, colour) = match finding.verdict {
            Verdict::Fine | Verdict::Note => ("ok  ", GREEN),
            Verdict::Warning => ("warn", YELLOW),
            Verdict::Failure(_) => ("FAIL", RED),
        };
        format!(
            "{}  {:8}  {}\n",
            log::paint(mark, colour, &io::stdout()),
            finding.subject,
            finding.text.replace("\n  ", " | ")
        )
    });
    output::print(&lines.collect::<String>())?;
    findings.check().map_err(|failure| {
        let text = "the VM could not start on this host; mend the lines marked FAIL";
        Failure::new(failure.exit, text)
    })
}

fn examine(loaded: &Loaded, config: Option<&Path>, args: &DoctorArgs) -> Result<Findings, Failure> {
    let (spec, pod) = (&loaded.spec, args.host.pod_name.as_deref());
    let mut settings = args.host.settings(spec, config)?;
    settings.own_ports.extend(args.listen.map(|it| it.port()));
    wait_for(cluster::allocate(spec, pod, Duration::ZERO, &mut settings));
    let mut findings = supervisor::examine(loaded, &settings, args.listen);
    wait_for(cluster::review(spec, pod, &mut findings));
    Ok(findings)
}

/// Only what a spec with the defaults needs can fail.
fn examine_without_spec(args: &DoctorArgs) -> Result<Findings, Failure> {
    let fails = |verdict| matches!(verdict, Verdict::Failure(_));
    let mut fatal = examine(&spec_file::example("NAME", PLAIN)?, None, args)?.0;
    fatal.retain(|finding| fails(finding.verdict));
    let mut findings = examine(&spec_file::example("NAME", FULL)?, None, args)?.0;
    findings.retain(|finding| fatal.iter().all(|known| known.text != finding.text));
    for finding in findings.iter_mut().filter(|finding| fails(finding.verdict)) {
        finding.verdict = Verdict::Warning;
        finding.text = format!("only if a spec needs it: {}", finding.text);
    }
    findings.extend(fatal);
    Ok(Findings(findings))
}
