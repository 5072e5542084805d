//! Does the lifecycle's [`Work`], and holds all that the run has taken of the host.
//!
//! It lives on one thread, which lasts as long as the children: its end would send them SIGTERM.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use tokio::sync::mpsc::Sender;

use super::launch::{Link, launch};
use super::run::{Listeners, Run};
use super::survey::Survey;
use crate::api::Failure;
use crate::host::Verdict;
use crate::host::ports::listen_on;
use crate::host::runtime_dir::RuntimeDir;
use crate::lifecycle::{Done, Event, Launch, Occupant, Work};
use crate::machine::{DeviceId, disk};
use crate::spec::DiskFormat;
use crate::store::data_dir::{self, DataDir, Stored};
use crate::store::images::{self, Job};
use crate::store::scratch::Scratch;
use crate::store::{lock, owner};
use crate::sys::backstop::Backstop;
use crate::sys::reaper::Process;
use crate::sys::spawn::Helper;

/// What the site sends to the loop. The sockets come before the event that tells of them.
pub(super) enum Report {
    Listeners(Listeners),
    Launched(Box<Link>, Box<Launch>),
    Event(Event),
}

pub(super) struct Site {
    pub run: Arc<Run>,
    pub reports: Sender<Report>,
    pub cancelled: Arc<AtomicBool>,
}

/// Released in this order.
struct Claim {
    backstop: Option<Backstop>,
    qemu: Option<Process>,
    survey: Survey,
    /// Each disk that was worked on, with its overlay if it got one.
    made: BTreeMap<DeviceId, Option<PathBuf>>,
    _runtime_dir: RuntimeDir,
    data_dir: DataDir,
    scratch: Option<Scratch>,
}

impl Site {
    /// Until the queue is closed, and then it lets go of everything.
    pub fn serve(self, queue: &mpsc::Receiver<Work>) {
        let done = |done| Report::Event(Event::Done(Ok(done)));
        let mut claim = None;
        for work in queue {
            let result = match (work, &mut claim) {
                (Work::Launch(machine_type), Some(claim)) => self.launch(machine_type, claim),
                (work, Some(claim)) => self.work(work, claim).map(done),
                (Work::Leave, None) => break,
                (work, None) => self.work_unclaimed(&work, &mut claim).map(done),
            };
            self.report(result.unwrap_or_else(|failure| Report::Event(Event::Done(Err(failure)))));
        }
    }

    fn report(&self, report: Report) {
        let _ = self.reports.blocking_send(report);
    }

    fn work_unclaimed(&self, work: &Work, claim: &mut Option<Claim>) -> Result<Done, Failure> {
        let directory = &self.run.settings.data_dir;
        if *work == Work::KillLeftovers {
            for pid in lock::kill_leftovers(directory) {
                tracing::warn!(
                    "process {pid} of an earlier run did not end on SIGTERM; killing it"
                );
            }
            return Ok(Done::Nothing);
        }
        // Before and after the other checks, as a VM that runs fails those too, and less clearly.
        let occupied = || {
            let occupant = lock::occupant(directory)?;
            // Nobody should be told to stop a VM that only has the same name.
            let other_spec = owner::check(&self.run.loaded.spec, &self.run.settings).err();
            Some(Done::Occupied(
                other_spec.map_or(occupant, Occupant::Runner),
            ))
        };
        match occupied() {
            Some(done) => Ok(done),
            None => self
                .claim(claim)
                .or_else(|failure| occupied().ok_or(failure)),
        }
    }

    /// Nothing is written until every check has passed.
    fn claim(&self, claim: &mut Option<Claim>) -> Result<Done, Failure> {
        let Run {
            loaded,
            settings,
            listen,
            ..
        } = &*self.run;
        // First, so that the survey sees a port of the spec that is the same.
        let http = listen.map(listen_on).transpose()?;
        let survey = self.survey()?;
        let scratch = settings
            .scratch
            .as_deref()
            .map(Scratch::create)
            .transpose()?;
        let Some(data_dir) = DataDir::lock(&settings.data_dir)? else {
            let occupant = lock::occupant(&settings.data_dir);
            return Ok(Done::Occupied(
                occupant.unwrap_or_else(|| lock::leftover(&settings.data_dir)),
            ));
        };
        // Another spec may have come and gone before we had the lock.
        owner::check(&loaded.spec, settings).map_err(Failure::host)?;
        if let Some(original) = &settings.copy_of {
            data_dir.fill(data_dir::identity_files(original, loaded.spec.use_tpm)?)?;
        }
        let (mut runtime_dir, control) = RuntimeDir::open(&settings.runtime_dir)?;
        if let Some(file) = owner::file_behind(&self.run.config) {
            runtime_dir.link_spec(&file);
        }
        let name = loaded.spec.name.as_str();
        match runtime_dir.register(name, scratch.is_some()) {
            Some(known_as) if known_as != name => {
                tracing::info!("reach this run with --name {known_as}")
            }
            Some(_) => {}
            None => tracing::debug!("`vmrunner list` will not show this VM; use --runtime-dir"),
        }
        self.report(Report::Listeners(Listeners { control, http }));

        let warnings = survey.findings.texts(Verdict::Warning);
        survey
            .findings
            .texts(Verdict::Note)
            .for_each(|text| tracing::info!("{text}"));
        loaded
            .warnings
            .iter()
            .chain(warnings)
            .for_each(|text| tracing::warn!("{text}"));
        let needs_work = |index: &usize| {
            let disk = &loaded.spec.disks[*index];
            let facts = survey.facts.disks.get(&disk::id(disk));
            facts.is_some_and(|facts| facts.overlay.is_some()) || images::has_work(disk)
        };
        let disks = (0..loaded.spec.disks.len()).filter(needs_work).collect();
        *claim = Some(Claim {
            backstop: None,
            qemu: None,
            survey,
            made: BTreeMap::new(),
            _runtime_dir: runtime_dir,
            data_dir,
            scratch,
        });
        Ok(Done::Claimed(disks))
    }

    fn survey(&self) -> Result<Survey, Failure> {
        let survey = Survey::take(&self.run.loaded.spec, &self.run.settings)?;
        survey.findings.check().map(|()| survey)
    }

    fn work(&self, work: Work, claim: &mut Claim) -> Result<Done, Failure> {
        let survey = &mut claim.survey;
        match work {
            Work::Claim | Work::KillLeftovers | Work::Launch(_) => {}
            Work::MakeDisk(index) => {
                let overlay = self.make_disk(index, claim.scratch.as_ref())?;
                claim
                    .made
                    .insert(disk::id(&self.run.loaded.spec.disks[index]), overlay);
            }
            Work::Leave => claim.data_dir.lock.leave(),
            Work::Settle => self.settle(claim)?,
            Work::ListMachineTypes => {
                let answer = Helper::default().ask(&survey.facts.qemu, &["-machine", "help"]);
                return Ok(Done::MachineTypes(answer.unwrap_or_default().1));
            }
            Work::Record(machine_type) => {
                survey.record.machine_type = Some(machine_type);
                if survey.stored.record.as_ref() != Some(&survey.record) {
                    claim.data_dir.write_record(&survey.record)?;
                }
                claim.data_dir.mark_finished();
                owner::remember(&self.run.settings);
                // QEMU has opened its disks and ports by now, and the loop has the disks' leases.
                survey.leases.clear();
                claim.scratch.iter().for_each(Scratch::unlink_disks);
                return Ok(Done::Recorded);
            }
            Work::Store(mut record) => {
                record.machine_type.clone_from(&survey.record.machine_type);
                let written = claim.data_dir.write_record(&record);
                return Ok(Done::Stored(written.err().map(|it| it.message)));
            }
            Work::StartBackstop => match claim.qemu.map_or(Ok(None), Backstop::start) {
                Ok(backstop) => claim.backstop = backstop,
                Err(error) => tracing::warn!(
                    "if this runner is killed, its QEMU may hang until the next start ({error}); \
                     QEMU 8.0.4 and later do not"
                ),
            },
        }
        Ok(Done::Nothing)
    }

    fn launch(&self, machine_type: Option<String>, claim: &mut Claim) -> Result<Report, Failure> {
        let record = &mut claim.survey.record;
        record.machine_type = machine_type.or(record.machine_type.take());
        let (link, launch) = launch(&self.run, &mut claim.survey, &claim.data_dir)?;
        claim.qemu = Some(link.qemu);
        Ok(Report::Launched(Box::new(link), Box::new(launch)))
    }

    /// Returns the overlay, in an ephemeral run.
    fn make_disk(
        &self,
        index: usize,
        scratch: Option<&Scratch>,
    ) -> Result<Option<PathBuf>, Failure> {
        let disk = &self.run.loaded.spec.disks[index];
        let job = Job {
            account: self.run.settings.account.as_ref(),
            cancelled: &self.cancelled,
            progress: &|progress, text| {
                self.report(Report::Event(Event::Progress(progress, text.into())))
            },
        };
        match scratch {
            Some(scratch) => images::overlay(disk, &scratch.disk_folder(index)?, &job).map(Some),
            None => images::prepare(disk, &job).map(|()| None),
        }
    }

    fn settle(&self, claim: &mut Claim) -> Result<(), Failure> {
        let Claim {
            survey, data_dir, ..
        } = claim;
        // Another runner may have come and gone before we had the lock.
        if !claim.made.is_empty() || Stored::read(&data_dir.path)? != survey.stored {
            survey.leases.clear();
            *survey = self.survey()?;
        }
        for (id, facts) in &mut survey.facts.disks {
            facts.overlay = claim.made.remove(id).flatten();
            if let Some(overlay) = &facts.overlay {
                facts.size = images::size_of(overlay, DiskFormat::Qcow2);
            }
        }
        if survey.stored == Stored::default() {
            data_dir.mark_unfinished();
        }
        if survey.facts.uuid.is_none() {
            survey.facts.uuid = Some(data_dir.create_uuid()?);
        }
        if let Some(template) = &survey.variables_template {
            data_dir.create_variables(template)?;
        }
        if self.run.loaded.spec.use_tpm {
            data_dir.check_room_for_tpm()?;
        }
        if let Some(account) = &self.run.settings.account {
            data_dir.give_to(account)?;
            claim
                .scratch
                .iter()
                .try_for_each(|scratch| scratch.give_to(account))?;
        }
        Ok(())
    }
}
