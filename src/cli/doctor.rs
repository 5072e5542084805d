//! `vmrunner doctor`

use std::io;
use std::path::{Path, PathBuf};

use clap::Args;

use super::args::{DEFAULT_CONFIG, HostArgs};
use super::output;
use crate::api::Failure;
use crate::host::{Findings, Verdict, programs, spec_file};
use crate::lifecycle::Occupant;
use crate::spec::{self, Loaded};
use crate::store::lock;
use crate::supervisor::Survey;
use crate::sys::log::{self, GREEN, RED, YELLOW};
use crate::sys::runtime::run_beside;

/// Checked where no spec is given: the defaults, and then what a spec may ask for beyond them.
const PLAIN: &str = "vm: {}";
const FULL: &str =
    "vm: {useTpm: true, firmware: secure, networks: [{tap: {}}], displays: [{spice: {}}]}";

#[derive(Args)]
pub struct DoctorArgs {
    /// The spec to check the host against [default: /etc/opt/vmrunner/config.yaml, if it exists]
    #[arg(short, long, value_name = "FILE", env = "VMRUNNER_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    host: HostArgs,
}

pub fn doctor(args: DoctorArgs) -> Result<(), Failure> {
    run_beside(move || report(&args))
}

fn report(args: &DoctorArgs) -> Result<(), Failure> {
    let default = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
    let findings = match args.config.as_deref().or(default) {
        Some(path) => examine(&spec_file::load(path)?, Some(path), &args.host)?,
        None => examine_without_spec(&args.host)?,
    };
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
            finding.text
        )
    });
    output::print(&lines.collect::<String>())?;
    findings.check().map_err(|_| {
        Failure::host("the VM could not start on this host; mend the lines marked FAIL")
    })
}

fn examine(loaded: &Loaded, config: Option<&Path>, host: &HostArgs) -> Result<Findings, Failure> {
    let settings = host.settings(&loaded.spec, config)?;
    let mut findings = Findings::default();
    programs::try_out(&loaded.spec, &settings.qemu, &settings.swtpm, &mut findings);
    loaded
        .warnings
        .iter()
        .for_each(|warning| findings.warn("spec", warning));
    match Survey::take(&loaded.spec, &settings) {
        Ok(survey) => findings.0.extend(survey.findings.0),
        Err(failure) => findings.fail("data", failure.message),
    }
    if let Some(Occupant::Runner(message)) = lock::occupant(&settings.data_dir) {
        findings
            .0
            .retain(|finding| (finding.subject, finding.verdict) != ("data", Verdict::Fine));
        findings.fail("data", message);
    }
    Ok(findings)
}

/// Only what a spec with the defaults needs can fail.
fn examine_without_spec(host: &HostArgs) -> Result<Findings, Failure> {
    let fails = |verdict| matches!(verdict, Verdict::Failure(_));
    let mut fatal = examine(&example(PLAIN)?, None, host)?.0;
    fatal.retain(|finding| fails(finding.verdict));
    let mut findings = examine(&example(FULL)?, None, host)?.0;
    findings.retain(|finding| fatal.iter().all(|known| known.text != finding.text));
    for finding in findings.iter_mut().filter(|finding| fails(finding.verdict)) {
        finding.verdict = Verdict::Warning;
        finding.text = format!("only if a spec needs it: {}", finding.text);
    }
    findings.extend(fatal);
    Ok(Findings(findings))
}

fn example(body: &str) -> Result<Loaded, Failure> {
    struct Text(String);
    impl spec::Files for Text {
        fn read(&self, _: &Path, _: usize) -> io::Result<Vec<u8>> {
            Ok(self.0.clone().into_bytes())
        }
    }
    let head =
        "apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, metadata: {name: NAME}";
    Ok(spec::load(
        Path::new("example"),
        Path::new("/"),
        &Text(format!("{{{head}, spec: {{{body}}}}}")),
    )?)
}
