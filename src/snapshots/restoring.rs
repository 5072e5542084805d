//! Puts a snapshot's disks and identity back.
//!
//! Everything is checked first, and then written beside its place. Next, a marker takes the place of
//! the record, so that the VM refuses to start while it is half old and half new. The real record
//! is the last thing to be written.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::placing::{Budget, Placement};
use super::tenancy;
use crate::api::Failure;
use crate::host::Settings;
use crate::machine::carried::Carried;
use crate::machine::record::{Record, RecordError, Restoring};
use crate::qemu::snapshot::pages;
use crate::spec::VmSpec;
use crate::store::data_dir::{
    DataDir, RECORD_FILE, TPM_STATE_FILE, UUID_FILE, read_if_present, unwritable,
};
use crate::store::images::{FileId, Image, Job, qemu_img};
use crate::store::saved::{self, State};
use crate::store::snapshots::manifest::{DEVICES_FILE, Hardware, RAM_FILE};
use crate::store::snapshots::{Snapshot, identity};
use crate::store::{marks, owner};
use crate::sys::files::{Replacement, check_writable, sync_parent, write_atomically};

pub struct Wish<'a> {
    pub folder: &'a Path,
    pub spec: &'a VmSpec,
    pub settings: &'a Settings,
    pub may_replace: bool,
    pub as_new: bool,
}

pub struct Report {
    pub will_resume: bool,
    pub warnings: Vec<String>,
}

struct Restore<'a> {
    wish: &'a Wish<'a>,
    snapshot: Snapshot,
    hardware: Hardware<Carried>,
    /// The data directory's new files, but for the record.
    files: BTreeMap<&'static str, Vec<u8>>,
    record: Option<Record>,
    /// For a guest that is to be resumed.
    guest: Option<Carried>,
}

pub fn restore(wish: &Wish, job: &Job) -> Result<Report, Failure> {
    let restore = Restore::read(wish)?;
    tenancy::check_vacant(wish.spec, wish.settings)?;
    drop(restore.check(job)?);
    restore.verify(job)?;
    let data_dir = tenancy::take(wish.spec, wish.settings)?;
    // That has taken a while.
    let disks = restore.check(job)?;
    restore.carry_out(disks, &data_dir, job)?;
    Ok(Report {
        will_resume: restore.guest.is_some(),
        warnings: restore.warnings(),
    })
}

impl<'a> Restore<'a> {
    fn read(wish: &'a Wish<'a>) -> Result<Self, Failure> {
        let snapshot = Snapshot::open(wish.folder)?;
        let (hardware, mut files) = (snapshot.hardware()?, snapshot.identity()?);
        let record = files
            .remove(RECORD_FILE)
            .map(|json| Record::parse(&json))
            .transpose();
        let unusable = |why: RecordError| {
            let (name, why) = (
                format!("{}/{RECORD_FILE}", identity::FOLDER),
                why.to_string(),
            );
            snapshot.damaged(&name, crate::text::printable(why.as_bytes()))
        };
        let mut record = record.map_err(unusable)?;
        record.iter_mut().for_each(|it| it.set_saved(None));
        if wish.as_new {
            if let Some(field) = hardware.machine.shared_identity(wish.spec) {
                let text = format!(
                    "--as-new makes another machine, but {field} is the snapshot's; remove it from the spec"
                );
                return Err(Failure::bad_input(text));
            }
            files.remove(TPM_STATE_FILE);
            files.insert(UUID_FILE, format!("{}\n", Uuid::new_v4()).into());
            record.iter_mut().for_each(Record::forget_macs);
        }
        let guest = (snapshot.manifest.memory && !wish.as_new)
            .then(|| hardware.machine.confined(wish.spec));
        let guest = guest.transpose().map_err(|lack| {
            Failure::bad_input(format!(
                "the snapshot's guest cannot be resumed without {lack}, which the spec lacks; add it, or use --as-new, which boots"
            ))
        })?;
        Ok(Self {
            wish,
            snapshot,
            hardware,
            files,
            record,
            guest,
        })
    }

    /// Changes nothing.
    fn check(&self, job: &Job) -> Result<Vec<Placement<'a>>, Failure> {
        let Wish { spec, settings, .. } = self.wish;
        let (machine, images) = (&self.hardware.machine, self.snapshot.images());
        let (places, mut budget) = (machine.places(spec), Budget::default());
        let data_dir = &settings.data_dir;
        check_writable(data_dir).map_err(|error| unwritable(data_dir, &error))?;
        let identity = self.files.values().map(|it| it.len() as u64).sum();
        budget.take(data_dir, identity, 0)?;
        if let Some(guest) = &self.guest {
            marks::check_read_only(guest, &self.hardware.marks, &settings.node()).map_err(|why| Failure::host(format!("the snapshot's guest cannot be resumed: {why}, or use --as-new, which boots")))?;
            budget.take(&settings.save_dir, self.memory_in_use()?, 0)?;
        }
        let mut disks = Vec::new();
        for disk in machine.writable_disks() {
            let Some((place, image)) = places.get(&disk.id).zip(images.get(&disk.id)) else {
                return Err(Failure::bad_input(format!(
                    "the spec has no writable disk for the snapshot's {}; add one by that name or path",
                    disk.title()
                )));
            };
            disks.push(Placement::check(place, image, &mut budget, job)?);
        }
        self.check_apart(&disks)?;
        self.check_consent(&disks).map(|()| disks)
    }

    fn memory_in_use(&self) -> Result<u64, Failure> {
        let size = |name| Ok(crate::sys::sparse::bytes_in_use(&self.snapshot.file(name)?));
        [RAM_FILE, DEVICES_FILE].into_iter().map(size).sum()
    }

    fn check_apart(&self, disks: &[Placement]) -> Result<(), Failure> {
        let data_dir = self.wish.settings.data_dir.canonicalize().ok();
        let images = self
            .snapshot
            .chain()
            .flat_map(|it| it.images().into_values());
        let mut seen = Vec::from_iter(images.map(|it| FileId::at(&it)));
        for path in disks.iter().map(|it| &it.path).chain(&data_dir) {
            let is_inside = self.snapshot.chain().any(|it| path.starts_with(&it.folder));
            if is_inside || seen.contains(&FileId::at(path)) {
                return Err(Failure::bad_input(format!(
                    "{} is part of the snapshot, or stands for two disks; give it a place of its own",
                    path.display()
                )));
            }
            seen.push(FileId::at(path));
        }
        Ok(())
    }

    /// What the data directory has now.
    fn old_record(&self) -> Option<Result<Record, RecordError>> {
        let json = read_if_present(&self.wish.settings.data_dir.join(RECORD_FILE));
        Some(Record::parse(&json.ok()??))
    }

    /// What an unfinished restore has begun to overwrite is lost already.
    fn check_consent(&self, disks: &[Placement]) -> Result<(), Failure> {
        let begun = match self.old_record() {
            Some(Err(RecordError::Restoring(marker)))
                if marker.snapshot == self.snapshot.folder =>
            {
                Some(marker.disks)
            }
            _ => None,
        };
        let names =
            identity::all_names().filter(|it| identity::is_worth_keeping(it) && begun.is_none());
        let files = names.map(|name| self.wish.settings.data_dir.join(name));
        let files = files.filter(|it| it.symlink_metadata().is_ok());
        let disks = disks
            .iter()
            .filter(|it| it.overwrites())
            .map(|it| it.path.clone());
        let disks = disks.filter(|path| !begun.iter().flatten().any(|it| it == path));
        let lost = String::from_iter(disks.chain(files).map(|it| format!("\n  {}", it.display())));
        match lost.is_empty() || self.wish.may_replace {
            true => Ok(()),
            false => Err(Failure::bad_input(format!(
                "the restore would replace these files for good; add --replace if that is meant:{lost}"
            ))),
        }
    }

    fn verify(&self, job: &Job) -> Result<(), Failure> {
        self.snapshot.verify(job)?;
        // A checksum says nothing of an image that was made with its damage.
        for (disk, path) in self
            .snapshot
            .manifest
            .disks
            .iter()
            .map(|it| (it, self.snapshot.folder.join(&it.file)))
        {
            let image = Image::open(&path, crate::spec::DiskFormat::Qcow2)?;
            if let Some(words) = qemu_img::damage(&image, job)? {
                return Err(self.snapshot.damaged(&disk.file, words));
            }
        }
        Ok(())
    }

    fn carry_out(
        &self,
        mut disks: Vec<Placement>,
        data_dir: &DataDir,
        job: &Job,
    ) -> Result<(), Failure> {
        let settings = self.wish.settings;
        let path = |name: &str| data_dir.path.join(name);
        let state = self
            .guest
            .as_ref()
            .map(|it| self.write_state(it))
            .transpose()?;
        let draft = |(name, content): (&&str, &Vec<u8>)| {
            Replacement::write(&path(name), "", content)
                .map_err(|error| unwritable(&path(name), &error))
        };
        let files = self
            .files
            .iter()
            .map(draft)
            .collect::<Result<Vec<_>, _>>()?;
        (disks.iter_mut()).try_for_each(|it| it.stage(settings.account.as_ref(), job))?;
        job.go_on()?;

        let old_record = self.old_record().and_then(Result::ok);
        let voided = old_record
            .as_ref()
            .and_then(Record::saved)
            .map(|it| State::find(it, settings));
        let marker = Restoring {
            snapshot: self.snapshot.folder.clone(),
            disks: disks.iter().map(|it| it.path.clone()).collect(),
        };
        let marked = write_atomically(&path(RECORD_FILE), marker.to_json().as_bytes());
        marked.map_err(|error| unwritable(&path(RECORD_FILE), &error))?;
        voided
            .into_iter()
            .flatten()
            .for_each(|file| _ = fs::remove_file(file));
        self.replace(disks, files, state, data_dir, job)
            .map_err(|failure| {
                let text =
                    format!("{failure}\n  the VM will not start until this restore is repeated");
                Failure::new(failure.exit, text)
            })
    }

    fn write_state(&self, guest: &Carried) -> Result<saved::Draft, Failure> {
        let (folder, name) = (&self.wish.settings.save_dir, self.wish.spec.name.as_str());
        let (devices, ram) = (
            self.snapshot.file(DEVICES_FILE)?,
            self.snapshot.file(RAM_FILE)?,
        );
        let mut state = saved::Draft::create(folder, name, guest.uuid, self.memory_in_use()?)
            .map_err(Failure::host)?;
        let whole = pages::join(&devices, &ram, self.hardware.ram_place.unwrap_or_default());
        state.fill(whole).map(|()| state).map_err(Failure::host)
    }

    fn replace(
        &self,
        mut disks: Vec<Placement>,
        files: Vec<Replacement>,
        state: Option<saved::Draft>,
        data_dir: &DataDir,
        job: &Job,
    ) -> Result<(), Failure> {
        // The others make room.
        disks.sort_by_key(Placement::is_in_place);
        disks
            .into_iter()
            .try_for_each(|it| it.commit(self.wish.settings, job))?;
        let failed = |error| unwritable(&data_dir.path, &error);
        files
            .into_iter()
            .try_for_each(Replacement::publish)
            .map_err(failed)?;
        let remove = |path: PathBuf| match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| sync_parent(&path)).map_err(failed),
        };
        // Keys are not given up for nothing.
        let is_kept =
            |name: &str| name == RECORD_FILE || (name == TPM_STATE_FILE && !self.wish.as_new);
        let is_stale = |name: &&str| !is_kept(name) && !self.files.contains_key(name);
        identity::all_names()
            .filter(is_stale)
            .try_for_each(|name| remove(data_dir.path.join(name)))?;
        owner::remember(self.wish.settings);
        match (state.zip(self.guest.as_ref()), &self.record) {
            (Some((state, guest)), _) => {
                let (mut record, mut settings) = (guest.record.clone(), self.wish.settings.clone());
                settings
                    .extras
                    .arguments
                    .clone_from(&self.hardware.arguments);
                record.set_saved(Some(
                    state.describe(guest, &settings).map_err(Failure::host)?,
                ));
                state.keep();
                data_dir.write_record(&record)
            }
            (None, Some(record)) => data_dir.write_record(record),
            (None, None) => remove(data_dir.path.join(RECORD_FILE)),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let (spec, machine) = (self.wish.spec, &self.hardware.machine);
        let places = machine.places(spec);
        let others = spec
            .disks
            .iter()
            .filter(|it| !it.read_only && !places.values().any(|place| place == it));
        let others = others.map(|it| {
            format!(
                "disk {} ({}) is not in the snapshot, and stays as it is",
                it.path.display(),
                it.field
            )
        });
        let other_uuid = spec
            .machine_uuid
            .filter(|it| *it != machine.uuid && !self.wish.as_new);
        let other_uuid = other_uuid.map(|_| {
            format!(
                "the spec's machineUuid is not the snapshot's, which is {}",
                machine.uuid
            )
        });
        let guessed = machine
            .writable_disks()
            .filter(|it| machine.own_disk(&it.id, spec).is_none());
        let guessed = guessed.filter_map(|it| {
            let path = places.get(&it.id)?.path.display();
            Some(format!(
                "the snapshot's {} is now {path}, by its place in the list",
                it.title()
            ))
        });
        let has_other_tpm = !self.files.contains_key(TPM_STATE_FILE)
            && self.wish.settings.data_dir.join(TPM_STATE_FILE).exists();
        let tpm = has_other_tpm
            .then(|| "the snapshot has no TPM, so the VM keeps the one that it had".to_owned());
        others.chain(guessed).chain(other_uuid).chain(tpm).collect()
    }
}
