//! Does the lifecycle's [`Work`], and holds all that the run has taken of the host.
//!
//! It lives on one thread, which lasts as long as the children: its end would send them SIGTERM.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use super::claim::Claim;
use super::desk::{Desk, Report};
use super::launch::launch;
use super::sockets::Sockets;
use super::survey::Survey;
use super::transit;
use super::transit::standby::{Standby, Turn};
use crate::api::Failure;
use crate::host::Settings;
use crate::lifecycle::{Done, Event, Occupant, Work};
use crate::machine::disk;
use crate::spec::{Disk, DiskFormat, OnTermination, VmSpec};
use crate::store::data_dir::{self, DataDir, Stored};
use crate::store::handover::holder;
use crate::store::handover::quarters::Quarters;
use crate::store::images::{self, Job};
use crate::store::scratch::Scratch;
use crate::store::{disk_list, lock, owner};
use crate::sys::backstop::Backstop;
use crate::sys::spawn::Helper;

pub(super) struct Site {
    desk: Desk,
    sockets: Sockets,
    standby: Standby,
}

impl Site {
    /// Until the queue is closed, and then it lets go of everything.
    pub fn serve(desk: Desk, queue: &mpsc::Receiver<Work>) {
        // First, so that it is released last.
        let mut claim = None;
        let mut site = Self {
            desk,
            sockets: Sockets::default(),
            standby: Standby::default(),
        };
        for work in queue {
            let is_last_of_start = matches!(work, Work::Record(_));
            let result = site.take_on(work, &mut claim);
            let has_started = is_last_of_start && result.is_ok();
            let failed = |failure| Report::Event(Event::Done(Err(failure)));
            site.desk.report(result.unwrap_or_else(failed));
            if let Some(claim) = claim.as_mut().filter(|_| has_started) {
                claim.tidy(site.settings());
                site.sockets.await_http(&site.desk);
            }
        }
    }

    fn settings(&self) -> &Settings {
        &self.desk.run.settings
    }

    fn take_on(&mut self, work: Work, held: &mut Option<Claim>) -> Result<Report, Failure> {
        let done = |done| Report::Event(Event::Done(Ok(done)));
        match (work, &mut *held) {
            (Work::Launch(machine_type), Some(claim)) => self.launch(machine_type, claim),
            (Work::Chore(chore), Some(claim)) => {
                let result = transit::perform(&chore, claim, &mut self.sockets, &self.desk);
                Ok(Report::Event(Event::Chore(chore, result)))
            }
            (Work::StandBack(why), _) => {
                if let Some(mut claim) = held.take() {
                    claim.leave(why, self.settings());
                    claim.await_helpers();
                }
                Ok(done(Done::Nothing))
            }
            (work, Some(claim)) => self.work(work, claim).map(done),
            (Work::Claim, None) => self.try_to_claim(held).map(done),
            (Work::KillLeftovers, None) => {
                for pid in lock::kill_leftovers(&self.settings().data_dir) {
                    tracing::warn!(
                        "process {pid} of an earlier run did not end on SIGTERM; killing it"
                    );
                }
                Ok(done(Done::Nothing))
            }
            (_, None) => Ok(done(Done::Nothing)),
        }
    }

    fn try_to_claim(&mut self, held: &mut Option<Claim>) -> Result<Done, Failure> {
        let run = Arc::clone(&self.desk.run);
        let had_waited = self.standby.has_waited;
        let turn = run.takes_over.then(|| self.standby.look(&run));
        if self.standby.has_waited && !had_waited {
            self.sockets.open_as_standby(&self.desk);
        }
        match turn.transpose() {
            Err(failure) => return Ok(Done::Occupied(Occupant::Unproven(failure.message))),
            Ok(Some(Turn::Wait)) => return Ok(Done::Occupied(Occupant::Runner(String::new()))),
            Ok(Some(Turn::Receive(claim))) => {
                *held = Some(*claim);
                return Ok(Done::Offered);
            }
            Ok(Some(Turn::NoHolder) | None) => {}
        }
        // Before and after the other checks, as a VM that runs fails those too, and less clearly.
        let occupied = || {
            let Some(occupant) = lock::occupant(&run.settings.data_dir) else {
                let unproven = holder::objection(&run.settings).ok()??;
                return Some(Done::Occupied(Occupant::Unproven(unproven)));
            };
            // Nobody should be told to stop a VM that only has the same name.
            let other_spec = owner::check(&run.loaded.spec, &run.settings).err();
            Some(Done::Occupied(
                other_spec.map_or(occupant, Occupant::Runner),
            ))
        };
        match occupied() {
            Some(done) => Ok(done),
            None => (self.claim(held)).or_else(|failure| occupied().ok_or(failure)),
        }
    }

    /// Nothing is written until every check has passed.
    fn claim(&mut self, held: &mut Option<Claim>) -> Result<Done, Failure> {
        let run = Arc::clone(&self.desk.run);
        let (loaded, settings) = (self.standby.latest(&run), &run.settings);
        // First, so that the survey sees a port of the spec that is the same. A holder that has
        // just let go may have it for another moment.
        let http = match self.sockets.bind_http(&self.desk) {
            Err(_) if self.standby.has_waited => None,
            http => http?,
        };
        let mut survey = self.survey(&loaded.spec)?;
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
        // Another runner, of this spec or another, may have come and gone before we had the lock.
        owner::check(&loaded.spec, settings).map_err(Failure::host)?;
        holder::remove_dead(settings).map_err(Failure::host)?;
        if let Some(original) = &settings.copy_of {
            data_dir.fill(data_dir::identity_files(original, loaded.spec.use_tpm)?)?;
        }
        if Stored::read(&data_dir.path)? != survey.stored {
            survey.leases.clear();
            survey = self.survey(&loaded.spec)?;
        }
        (self.sockets).open_as_owner(loaded.spec.name.as_str(), &self.desk)?;
        self.sockets.serve_http(http, &self.desk);
        survey.log(&loaded);

        let needs_work = |(_, disk): &(usize, &Disk)| {
            let facts = survey.facts.disks.get(&disk::id(disk));
            facts.is_some_and(|facts| facts.overlay.is_some()) || images::has_work(disk)
        };
        let disks = survey.spec.disks.iter().enumerate().filter(needs_work);
        let may_change = survey.guest.is_none() || scratch.is_some();
        let disks = Vec::from_iter(disks.filter(|_| may_change).map(|it| it.0));
        let may_move =
            run.takes_over || settings.on_termination(&loaded.spec) == OnTermination::Handover;
        let mut claim = Claim {
            scratch,
            ..Claim::new(loaded, survey, data_dir)
        };
        if may_move && let Err(why) = claim.hold(settings) {
            self.sockets.close();
            return Err(Failure::host(why));
        }
        *held = Some(claim);
        Ok(Done::Claimed(disks))
    }

    fn survey(&self, spec: &VmSpec) -> Result<Survey, Failure> {
        let survey = Survey::take(spec, self.settings())?;
        survey.findings.check().map(|()| survey)
    }

    fn work(&self, work: Work, claim: &mut Claim) -> Result<Done, Failure> {
        let survey = &mut claim.survey;
        match work {
            Work::Claim | Work::KillLeftovers | Work::Launch(_) => {}
            Work::Chore(_) | Work::StandBack(_) => {}
            Work::MakeDisk(index) => {
                let disk = &survey.spec.disks[index];
                let overlay = self.make_disk(disk, index, claim.scratch.as_ref())?;
                claim.made.insert(disk::id(disk), overlay);
            }
            Work::Leave => claim.leave("it was stopped".into(), self.settings()),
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
                owner::remember(self.settings());
                // QEMU has opened its disks and ports by now, and the loop has the disks' leases.
                survey.leases.clear();
                claim.scratch.iter().for_each(Scratch::unlink_disks);
                return Ok(Done::Recorded);
            }
            Work::Store(_) if claim.has_left => {}
            Work::Store(mut record) => {
                record.machine_type.clone_from(&survey.record.machine_type);
                let written = claim.data_dir.write_record(&record);
                return Ok(Done::Stored(written.err().map(|it| it.message)));
            }
            Work::StartBackstop => {
                let qemu = claim.qemu.as_ref();
                match qemu.map_or(Ok(None), |(qemu, _)| Backstop::start(*qemu)) {
                    Ok(backstop) => claim.backstop = backstop,
                    Err(error) => tracing::warn!(
                        "if this runner is killed, its QEMU may hang until the next start \
                         ({error}); QEMU 8.0.4 and later do not"
                    ),
                }
            }
        }
        Ok(Done::Nothing)
    }

    fn launch(&self, machine_type: Option<String>, claim: &mut Claim) -> Result<Report, Failure> {
        let record = &mut claim.survey.record;
        record.machine_type = machine_type.or(record.machine_type.take());
        let (link, launch) = launch(&self.desk.run, claim)?;
        claim.qemu = Some((link.qemu, Arc::clone(&link.connection)));
        Ok(Report::Launched(Box::new(link), Box::new(launch)))
    }

    /// Returns the overlay, in an ephemeral run.
    fn make_disk(
        &self,
        disk: &Disk,
        index: usize,
        scratch: Option<&Scratch>,
    ) -> Result<Option<PathBuf>, Failure> {
        let job = Job {
            account: self.settings().account.as_ref(),
            cancelled: &self.desk.cancelled,
            progress: &|progress, text| self.desk.progress(progress, text),
        };
        match scratch {
            Some(scratch) => images::overlay(disk, &scratch.disk_folder(index)?, &job).map(Some),
            None => disk_list::prepare(disk, &job, self.settings()).map(|()| None),
        }
    }

    fn settle(&self, claim: &mut Claim) -> Result<(), Failure> {
        let Claim {
            survey, data_dir, ..
        } = claim;
        if !claim.made.is_empty() {
            survey.leases.clear();
            *survey = self.survey(&claim.loaded.spec)?;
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
        if survey.spec.use_tpm {
            data_dir.check_room_for_tpm()?;
        }
        // For a guest that arrives it is too early: its old swtpm may still be writing.
        if survey.spec.use_tpm && survey.guest.is_none() {
            data_dir.adopt_tpm_state()?;
        }
        if let Some(account) = &self.settings().account {
            data_dir.give_to(account)?;
            claim
                .scratch
                .iter()
                .try_for_each(|scratch| scratch.give_to(account))?;
        }
        if survey.guest.is_some() {
            let quarters = Quarters::create(self.settings(), None);
            claim.quarters = Some(quarters.map_err(Failure::host)?);
        }
        Ok(())
    }
}
