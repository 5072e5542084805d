//! All that `doctor` finds out for one spec: the survey of a start, and then what a start only
//! learns by going ahead.

use std::fs;
use std::net::SocketAddr;

use super::survey::{Survey, blocked_way};
use super::trial::try_start;
use crate::api::Exit;
use crate::host::{Findings, Settings, Verdict, firmware, ports, programs, runtime_dir};
use crate::lifecycle::Occupant;
use crate::machine::firmware::{VARIABLES_FILE, lacking_certificates};
use crate::spec::{Loaded, VmSpec};
use crate::store::{lock, outlook};

/// It blocks, and changes nothing.
pub fn examine(loaded: &Loaded, settings: &Settings, listen: Option<SocketAddr>) -> Findings {
    let (spec, mut findings) = (&loaded.spec, Findings::default());
    programs::try_out(spec, &settings.qemu, &settings.swtpm, &mut findings);
    for warning in &loaded.warnings {
        findings.warn("spec", warning);
    }
    // Held, so that the survey sees a port of the spec that is the same.
    let listener = listen.map(ports::listen_on);
    match &listener {
        Some(Ok(_)) => findings.fine("port", "the address of --listen is free"),
        Some(Err(failure)) => findings.fail("port", &failure.message),
        None => {}
    }
    let mut survey = Survey::take(spec, settings);
    match &mut survey {
        Ok(survey) => findings.0.append(&mut survey.findings.0),
        Err(failure) => findings.add("data", Verdict::Failure(failure.exit), &failure.message),
    }
    if let Some(text) = blocked_way(spec, settings) {
        findings.0.retain(|finding| finding.subject != "saving");
        findings.add("saving", Verdict::Failure(Exit::BadInput), text);
    }
    if let Some(Occupant::Runner(message)) = lock::occupant(&settings.data_dir) {
        let all = &mut findings.0;
        all.retain(|finding| (finding.subject, finding.verdict) != ("data", Verdict::Fine));
        findings.fail("data", message);
    } else if runtime_dir::connect(&settings.runtime_dir).is_ok() {
        findings.fail("runtime", runtime_dir::in_use(&settings.runtime_dir));
    }
    if let Ok(mut survey) = survey {
        // A start must not find its disks taken by us.
        survey.leases.clear();
        look_ahead(&survey.spec, settings, &survey, &mut findings);
    }
    findings
}

fn look_ahead(spec: &VmSpec, settings: &Settings, survey: &Survey, findings: &mut Findings) {
    let template = survey.variables_template.as_ref();
    let fresh = template.and_then(|path| firmware::read_template(path).ok());
    let writes = outlook::Writes {
        uuid: survey.facts.uuid.is_none(),
        variables: fresh.as_ref().map(|store| store.len() as u64),
        tpm: spec.use_tpm,
        record: survey.stored.record.as_ref() != Some(&survey.record),
    };
    outlook::check_room(&settings.data_dir, &writes, findings);

    if spec.firmware.is_secure() {
        let own = settings.identity_dir().join(VARIABLES_FILE);
        let has_keys = survey.stored.variables.is_some_and(|it| it.has_keys);
        let store = fresh.or_else(|| has_keys.then(|| fs::read(&own).ok())?);
        let path = template.unwrap_or(&own);
        if let Some(text) = store.and_then(|store| lacking_certificates(&store, path)) {
            findings.warn("firmware", text);
        }
    }
    if let Some((state, guest)) =
        (survey.guest.iter()).find_map(|it| Some((it.state.as_ref()?, it)))
    {
        match state.verify(|_| true) {
            Ok(()) => findings.fine("saved", format!("{} is whole", state.files[0].display())),
            Err(why) => findings.fail("saved", guest.incoming.explain(&why)),
        }
    }
    if findings.check().is_ok() {
        try_start(spec, settings, survey, findings);
    }
}
