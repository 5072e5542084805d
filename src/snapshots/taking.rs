//! What a snapshot of a running VM and one of a stopped VM have in common.

use std::fs::File;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::daemon::Daemon;
use crate::api::Failure;
use crate::api::snapshot::{Order, Outline, Taken};
use crate::host::node::Node;
use crate::machine::carried::Carried;
use crate::spec::{Bytes, DiskFormat};
use crate::store::data_dir::UUID_FILE;
use crate::store::images::{Job, qemu_img};
use crate::store::snapshots::manifest::{Base, HARDWARE_FILE, Hardware, Manifest, SPEC_FILE};
use crate::store::snapshots::{Draft, Snapshot, identity, planning};
use crate::store::{marks, versioned};
use crate::sys::files::begin_writeback;

const WRITEBACK_PERIOD: Duration = Duration::from_millis(100);

pub struct Wish {
    pub folder: PathBuf,
    pub base: Option<PathBuf>,
    pub with_memory: bool,
}

pub struct Report {
    pub manifest: Manifest,
    pub warnings: Vec<String>,
}

pub(super) struct Taking {
    /// It ends first, as NFS removes no folder with an open file.
    writeback: Option<Sender<()>>,
    pub draft: Draft,
    pub order: Order,
    /// For each of the order's tasks.
    pub images: Vec<PathBuf>,
    base: Option<Snapshot>,
    warnings: Vec<String>,
}

impl Taking {
    pub fn begin(wish: &Wish) -> Result<Self, Failure> {
        Daemon::require()?;
        qemu_img::require()
            .map_err(|lack| Failure::host(format!("no snapshot can be taken, as {lack}")))?;
        let base = wish.base.as_deref().map(Snapshot::open).transpose()?;
        let mut draft = Draft::create(&wish.folder)?;
        draft.manifest.memory = wish.with_memory;
        let id = u64::from_str_radix(&draft.manifest.id, 16).unwrap_or_default();
        Ok(Self {
            draft,
            order: Order {
                id,
                with_memory: wish.with_memory,
                tasks: Vec::new(),
            },
            images: Vec::new(),
            base,
            warnings: Vec::new(),
            writeback: None,
        })
    }

    /// Makes an empty image for each disk.
    pub fn plan(&mut self, outline: Outline, job: &Job) -> Result<(), Failure> {
        if let Some(path) = outline.left_out.first().filter(|_| self.order.with_memory) {
            return Err(Failure::failed(format!(
                "the guest's memory would not fit {}, which raw arguments attach and no snapshot holds; list it under spec.vm.disks, or leave out --memory",
                path.display()
            )));
        }
        let way = self.draft.way_to(
            self.base
                .as_ref()
                .map_or(&self.draft.folder, |it| &it.folder),
        );
        if self
            .base
            .take_if(|it| !it.has_room_above(&self.draft.folder, &way))
            .is_some()
        {
            self.warnings
                .push("this snapshot is a full one, as QEMU could not open a longer chain".into());
        }
        let base = self.base.as_ref().map(|it| &it.manifest);
        for (index, mut disk) in outline.disks.into_iter().enumerate() {
            let foundation = planning::foundation(&mut disk);
            let plan = planning::plan(&disk, index, foundation, &self.draft.manifest, base);
            let full = |why| format!("disk {} is copied in full: {why}", disk.label);
            self.warnings.extend(plan.why_full.map(full));
            let backing = plan.image.base_file.as_ref().map(|file| way.join(file));
            let backing = backing.as_deref().map(|path| (path, DiskFormat::Qcow2));
            let path = self.draft.reserve(&plan.image.file);
            qemu_img::create(&path, Bytes(disk.size), backing, job).map_err(Failure::failed)?;
            self.images.push(path);
            self.order.tasks.push(plan.task);
            self.draft.manifest.disks.push(plan.image);
        }
        self.writeback = Some(write_back(self.images.clone()));
        let manifest = &mut self.draft.manifest;
        let is_needed = manifest.disks.iter().any(|it| it.base_file.is_some());
        manifest.base = (base.filter(|_| is_needed)).map(|it| Base {
            id: it.id.clone(),
            folder: way,
        });
        self.warnings.extend(outline.left_out.iter().map(|path| {
            format!(
                "{} is left out, as raw arguments attach it; list it under spec.vm.disks",
                path.display()
            )
        }));
        Ok(())
    }

    /// Once nothing has the images open.
    pub fn finish(
        mut self,
        taken: Taken,
        ram_place: Option<u64>,
        job: &Job,
    ) -> Result<Report, Failure> {
        self.writeback = None;
        let draft = &mut self.draft;
        let decode = |text: &String| BASE64_STANDARD.decode(text).map_err(Failure::failed);
        // The one that counts, also where the spec gives it.
        let uuid = taken.machine["uuid"]
            .as_str()
            .filter(|it| it.contains(|c| !"0-".contains(c)));
        for name in identity::KEPT {
            let content = match uuid.filter(|_| name == UUID_FILE) {
                Some(uuid) => Some(format!("{uuid}\n").into()),
                None => taken.identity.get(name).map(decode).transpose()?,
            };
            if let Some(content) = content {
                draft.write(&format!("{}/{name}", identity::FOLDER), &content)?;
            }
        }
        draft.write(SPEC_FILE, &decode(&taken.spec)?)?;
        // The runner may be of another release.
        let machine = Carried::deserialize(&taken.machine).ok();
        let guest = machine.as_ref().filter(|_| self.order.with_memory);
        let hardware = Hardware {
            marks: guest
                .map(|it| marks::take_read_only(it, &Node::this(None)))
                .unwrap_or_default(),
            machine: taken.machine,
            arguments: taken.arguments,
            ram_place,
        };
        let json = match &machine {
            Some(machine) => versioned::encode_with(machine, &hardware),
            None => versioned::encode(&hardware),
        };
        draft.write(HARDWARE_FILE, &json.map_err(Failure::failed)?)?;
        (draft.manifest.name, draft.manifest.frozen) = (taken.name, taken.is_frozen);
        self.warnings.extend(taken.warnings);
        Ok(Report {
            manifest: self.draft.close(job)?,
            warnings: self.warnings,
        })
    }
}

/// Has the storage work while the disks are copied, until the result is dropped. The kernel would
/// leave it all to the final sync. Nothing waits for the thread, as the storage may hang.
fn write_back(images: Vec<PathBuf>) -> Sender<()> {
    let (owner, dropped) = mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || {
        while dropped.recv_timeout(WRITEBACK_PERIOD) == Err(RecvTimeoutError::Timeout) {
            (images.iter().flat_map(File::open)).for_each(|file| begin_writeback(&file));
        }
    });
    owner
}
