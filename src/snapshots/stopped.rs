//! A snapshot of a stopped VM. Our storage daemon opens its disks, and runs the same jobs as QEMU.

use std::os::unix::net::UnixStream;
use std::time::Instant;

use nix::unistd::{AccessFlags, eaccess};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::daemon::{self, Daemon};
use super::taking::{Report, Taking, Wish};
use super::tenancy;
use crate::api::Failure;
use crate::api::snapshot::Taken;
use crate::api::status::Progress;
use crate::host::{Findings, Settings};
use crate::lifecycle::CallError;
use crate::machine::carried::{Carried, Moment, Origin, Particulars};
use crate::machine::{Device, Machine};
use crate::qemu::snapshot::{bitmaps, jobs, outline};
use crate::qemu::transit::stream::explain;
use crate::qemu::{Qmp, plugging};
use crate::spec::Loaded;
use crate::store::data_dir::{DataDir, TPM_STATE_FILE, lacks_tpm_state};
use crate::store::extra_drives;
use crate::store::images::{Job, TICK};
use crate::store::snapshots::identity;
use crate::supervisor::Survey;
use crate::sys::runtime::wait_for;
use crate::sys::spawn::FIRST_DESCRIPTOR;

pub fn take(
    loaded: &Loaded,
    settings: &Settings,
    wish: &Wish,
    job: &Job,
) -> Result<Report, Failure> {
    if wish.with_memory {
        return Err(Failure::failed(
            "the VM is not running, and so has no memory; start it, or leave out --memory",
        ));
    }
    let has_identity = identity::KEPT
        .iter()
        .any(|it| settings.data_dir.join(it).exists());
    if !has_identity {
        return Err(Failure::failed(format!(
            "no VM is running from this spec, and there is none in {}; name its data directory with --data-dir",
            settings.data_dir.display()
        )));
    }
    let data_dir = tenancy::take(&loaded.spec, settings)?;
    let (survey, machine, mut warnings) = look(loaded, settings)?;
    let mut taking = Taking::begin(wish)?;
    let is_saved = survey
        .stored
        .record
        .as_ref()
        .is_some_and(|it| it.saved().is_some());
    let (daemon, qmp) = open(&machine, &data_dir, is_saved)?;
    if let Err(failure) = copy(&qmp, &machine, &mut taking, job) {
        let _ = wait_for(jobs::end(&qmp));
        (taking.order.tasks.iter()).for_each(|task| _ = wait_for(bitmaps::withdraw(&qmp, task)));
        return Err(daemon.explain(failure));
    }
    daemon.finish(job)?;
    let saved =
        "the VM is saved, and its memory is left out, so the disks are as after a power cut";
    warnings.extend(is_saved.then(|| saved.to_owned()));
    let taken = Taken {
        name: loaded.spec.name.to_string(),
        spec: loaded.text.base64(),
        machine: json!(describe(&survey, &machine).map_err(Failure::failed)?),
        identity: identity::read(&data_dir.path).map_err(Failure::host)?,
        warnings,
        ..Taken::default()
    };
    taking.finish(taken, None, job)
}

/// Of all that a start needs, only the disks matter here. Also returns warnings.
fn look(loaded: &Loaded, settings: &Settings) -> Result<(Survey, Machine, Vec<String>), Failure> {
    let mut survey = Survey::take(&loaded.spec, settings)?;
    let written = Vec::from_iter(survey.spec.disks.iter().filter(|it| !it.read_only));
    let mut findings = Findings(std::mem::take(&mut survey.findings.0));
    (findings.0).retain(|it| {
        written
            .iter()
            .any(|disk| it.subject == "disk" && it.text.contains(&disk.field))
    });
    findings.check()?;
    let mut warnings = Vec::new();
    if survey.spec.use_tpm && lacks_tpm_state(&settings.data_dir) {
        warnings.push(format!(
            "the VM's {TPM_STATE_FILE} is missing, so the snapshot has no TPM"
        ));
    }
    if extra_drives::attach_storage([&survey.spec.extra_args, &[]]) {
        warnings.push("what `extraArgs` attach is left out; list it under spec.vm.disks".into());
    }
    if let Some(disk) = written.iter().find(|it| !it.path.exists()) {
        let (path, field) = (disk.path.display(), &disk.field);
        return Err(Failure::host(format!(
            "disk {path} ({field}) has not been made yet; start the VM once"
        )));
    }
    let machine = survey.machine()?;
    survey
        .leases
        .retain(|id, _| machine.device(id).is_some_and(|it| it.disk().is_some()));
    Ok((survey, machine, warnings))
}

fn describe(survey: &Survey, machine: &Machine) -> Result<Carried, String> {
    let spec = &survey.spec;
    Carried::new(Origin {
        spec,
        machine,
        host: &survey.facts,
        machine_type: machine.record.machine_type.as_deref().unwrap_or_default(),
        discs: spec.cdroms.iter().map(|it| it.image.clone()).collect(),
        particulars: Particulars::default(),
        moment: Moment {
            cpus: spec.cpus.current,
            ram: spec.ram.current.unwrap_or(spec.ram.maximum).0,
            ..Moment::default()
        },
    })
}

/// It writes nothing to a disk but a bitmap, and not even that where a saved guest would then find
/// its disk changed.
fn source(device: &Device, is_saved: bool) -> Option<Value> {
    let disk = device.disk().filter(|it| !it.read_only)?;
    let mut node = plugging::arguments(device.backend.parts.first()?, &mut std::iter::empty());
    let keeps_bitmap = node["driver"] == "qcow2" && eaccess(&disk.path, AccessFlags::W_OK).is_ok();
    node["read-only"] = json!(is_saved || !keeps_bitmap);
    Some(node)
}

fn open(machine: &Machine, data_dir: &DataDir, is_saved: bool) -> Result<(Daemon, Qmp), Failure> {
    let connect = || {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // If this command is killed, a start waits until the disks are closed.
        let lock = data_dir.lock.for_children.try_clone()?;
        std::io::Result::Ok((
            tokio::net::UnixStream::from_std(ours)?,
            vec![theirs.into(), lock.into()],
        ))
    };
    let (socket, descriptors) =
        connect().map_err(|error| Failure::host(format!("cannot make a socket: {error}")))?;
    let channel = format!("socket,id=qmp,fd={FIRST_DESCRIPTOR}");
    let mut arguments = vec![
        "--chardev".into(),
        channel,
        "--monitor".into(),
        "qmp".into(),
    ];
    for node in machine.devices.iter().filter_map(|it| source(it, is_saved)) {
        arguments.extend(["--blockdev".into(), node.to_string()]);
    }
    let daemon = Daemon::start(&arguments, descriptors)?;
    Ok((daemon, Qmp::start(socket, mpsc::channel(1).0, false)))
}

fn copy(qmp: &Qmp, machine: &Machine, taking: &mut Taking, job: &Job) -> Result<(), Failure> {
    let failed =
        |error: CallError| Failure::failed(format!("the snapshot has failed: {}", explain(error)));
    taking.plan(
        wait_for(outline::outline(qmp, machine)).map_err(failed)?,
        job,
    )?;
    let tasks = &taking.order.tasks;
    let begin = async {
        bitmaps::hold_changes(qmp, tasks, str::to_owned).await?;
        for (task, image) in tasks.iter().zip(&taking.images) {
            // Any other would be gone in a moment.
            if task.is_lasting {
                bitmaps::renew(qmp, task).await?;
            }
            jobs::open(qmp, daemon::target(&jobs::target(&task.node), image)).await?;
        }
        jobs::begin(qmp, tasks, str::to_owned).await
    };
    wait_for(begin).map_err(failed)?;
    let began = Instant::now();
    loop {
        let copies = wait_for(jobs::query(qmp, tasks.len())).map_err(failed)?;
        if copies.are_whole {
            return wait_for(jobs::end(qmp)).map_err(failed);
        }
        job.go_on()?;
        let (kind, done, total) = ("snapshot".into(), copies.done, Some(copies.total));
        (job.progress)(Progress { kind, done, total }, "copying");
        std::thread::sleep((began.elapsed() / 16).min(TICK));
    }
}
