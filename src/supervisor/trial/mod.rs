//! For `doctor`: has the real QEMU build the planned machine, with stand-ins for all that the VM
//! owns. That finds what only QEMU knows, and what `run` therefore learns from its last words.

mod children;
mod stand_ins;

use std::fs;
use std::io;
use std::path::Path;

use self::children::Refusal;
use super::survey::Survey;
use crate::api::{Exit, Failure};
use crate::host::{Findings, Settings, Verdict, programs};
use crate::machine::Machine;
use crate::machine::firmware::VARIABLES_FILE;
use crate::machine::record::{Record, nearest_machine_type};
use crate::qemu::arguments::{self, Extras};
use crate::qemu::extra_args::{Sorted, may_provide_ram};
use crate::spec::VmSpec;
use crate::store::data_dir::{DataDir, TPM_STATE_FILE};
use crate::store::scratch::Scratch;
use crate::sys::spawn::Helper;

/// For a survey without failures. It blocks.
pub fn try_start(spec: &VmSpec, settings: &Settings, survey: &Survey, findings: &mut Findings) {
    let extra = [&spec.extra_args[..], &settings.extras.arguments].concat();
    let sorted = Sorted::new(&extra);
    if let Err(text) = programs::check_arguments(&survey.facts.qemu, &extra, &sorted) {
        return findings.add("start", Verdict::Failure(Exit::Failed), text);
    }
    match build(spec, settings, survey, &sorted, findings) {
        Ok(None) => findings.fine("start", "QEMU has built this machine in a trial"),
        Ok(Some(Refusal { failure, .. })) => {
            findings.add("start", Verdict::Failure(failure.exit), failure.message)
        }
        Err(failure) => findings.warn("start", format!("QEMU was not tried: {failure}")),
    }
    // Only the names, as a value may be a secret.
    let names = sorted.left_out.iter().filter_map(|option| option.first());
    let names = names.map(|name| {
        if name.starts_with('-') {
            name
        } else {
            "a file"
        }
    });
    let names = names.collect::<Vec<_>>().join(", ");
    if !names.is_empty() {
        let text = format!("these extra arguments were not tried, as they may write: {names}");
        findings.warn("start", text);
    }
}

fn build(
    spec: &VmSpec,
    settings: &Settings,
    survey: &Survey,
    extra: &Sorted,
    findings: &mut Findings,
) -> Result<Option<Refusal>, Failure> {
    let place = Scratch::new_path();
    let _scratch = Scratch::create(&place)?;
    let copy = copy_identity(settings, survey, &place.join("data"))?;
    let mut facts = survey.facts.clone();
    facts.data_dir.clone_from(&copy.path);
    facts.uuid.get_or_insert_default();
    let mut extras = Extras {
        gdb_port: None,
        arguments: extra.harmless.concat(),
        ..settings.extras.clone()
    };
    if may_provide_ram(&extra.left_out.concat()) {
        extras.arguments.extend(["-m".into(), "128M".into()]);
    }
    let attempt = |mut record: Record| {
        let mut machine = Machine::new(spec, &facts, &mut record).map_err(Failure::bad_input)?;
        machine.board.extra_args.clear();
        stand_ins::put_into(&mut machine);
        let qemu = arguments::qemu(&machine, &facts, &extras);
        let swtpm = arguments::swtpm(&machine, &facts, false);
        children::run(&qemu, swtpm.as_ref(), &copy.path, settings.account.as_ref())
            .map_err(Failure::host)
    };

    let mut record = survey.record.clone();
    let refusal = attempt(record.clone())?;
    let is_dropped = spec.machine_type.is_none()
        && survey.guest.is_none()
        && (refusal.as_ref()).is_some_and(|refusal| refusal.blames_machine_type);
    let Some(dropped) = record.machine_type.take().filter(|_| is_dropped) else {
        return Ok(refusal);
    };
    let help = Helper::default().ask(&facts.qemu, &["-machine", "help"]);
    let help = help.unwrap_or_default().1;
    let Some(nearest) = nearest_machine_type(&dropped, &help) else {
        return Ok(refusal);
    };
    let text = format!(
        "this QEMU lacks the VM's machine type {dropped}; a start will use {nearest}, which the \
         guest may see as new hardware"
    );
    findings.warn("start", text);
    record.machine_type = Some(nearest.to_owned());
    attempt(record)
}

fn copy_identity(settings: &Settings, survey: &Survey, to: &Path) -> Result<DataDir, Failure> {
    let copy = DataDir::lock(to)?;
    let copy = copy.ok_or_else(|| Failure::host(format!("{} is in use", to.display())))?;
    for name in [VARIABLES_FILE, TPM_STATE_FILE] {
        let original = settings.identity_dir().join(name);
        if original.is_file() {
            let cannot = |error: io::Error| format!("cannot copy {}: {error}", original.display());
            fs::copy(&original, to.join(name)).map_err(|error| Failure::host(cannot(error)))?;
        }
    }
    if let Some(template) = &survey.variables_template {
        copy.create_variables(template)?;
    }
    if let Some(account) = &settings.account {
        copy.give_to(account)?;
    }
    Ok(copy)
}
