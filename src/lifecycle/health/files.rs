//! Notices when a file that the VM depends on is deleted or replaced, or its storage hangs.
//!
//! QEMU and swtpm go on with what they have open, so the guest shows nothing of it, and the loss
//! becomes final when they exit.

use std::collections::VecDeque;
use std::path::PathBuf;

use super::stalls::{PATIENCE, stalled};
use crate::api::{Ailment, AilmentKind};
use crate::lifecycle::event::{Action, Step, Time};
use crate::lifecycle::observation::{Kept, Sighting};
use crate::lifecycle::pace::Pace;
use crate::machine::disk::Attached;

#[derive(Debug)]
struct File {
    kept: Kept,
    first: Option<Sighting>,
    is_lost: bool,
}

#[derive(Debug, Default)]
pub struct Files {
    files: Vec<File>,
    look: Pace,
    /// What the look under way has yet to tell of, in order.
    awaited: VecDeque<PathBuf>,
    /// When the first of them counts as hung. `None` once it does.
    overdue_at: Option<Time>,
}

impl Files {
    pub fn new(kept: Vec<Kept>) -> Self {
        let mut files = Self::default();
        kept.into_iter().for_each(|kept| files.keep(kept));
        files
    }

    fn keep(&mut self, kept: Kept) {
        self.files.push(File {
            kept,
            first: None,
            is_lost: false,
        });
        self.look.hurry();
    }

    pub fn keep_disks(&mut self, disks: &[Attached], step: &mut Step) {
        let writable = || disks.iter().filter(|disk| !disk.read_only);
        let known = self.files.iter().filter_map(|file| match &file.kept {
            Kept::Disk(disk) => Some(disk),
            _ => None,
        });
        if known.eq(writable()) {
            return;
        }
        let wanted: Vec<_> = writable().cloned().map(Kept::Disk).collect();
        (self.files).retain(|it| !matches!(it.kept, Kept::Disk(_)) || wanted.contains(&it.kept));
        for kept in wanted {
            if self.files.iter().all(|file| file.kept != kept) {
                self.keep(kept);
            }
        }
        let paths = self.files.iter().map(|file| file.kept.path().to_owned());
        step.act(Action::WatchFiles(paths.collect()));
    }

    pub fn look_again(&mut self) {
        self.look.hurry();
    }

    pub fn is_examining(&self) -> bool {
        self.overdue_at.is_some()
    }

    pub fn seen(&mut self, sighting: Sighting, now: Time) {
        let Some(path) = self.awaited.pop_front() else {
            return;
        };
        self.overdue_at = self.awaited.front().map(|_| now + PATIENCE);
        if self.awaited.is_empty() {
            self.look.finished();
        }
        for file in self.files.iter_mut().filter(|it| it.kept.path() == path) {
            file.is_lost = match (sighting, &file.kept) {
                (Sighting::Unclear, _) => file.is_lost,
                (Sighting::Gone, _) => true,
                (Sighting::There(..), Kept::Data(_)) => false,
                (Sighting::There(..), _) => *file.first.get_or_insert(sighting) != sighting,
            };
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        self.overdue_at.take_if(|at| *at <= step.now);
        if self.files.is_empty() {
            self.look.cancel();
        } else if self.look.take(step.now) {
            let paths = self.files.iter().map(|file| file.kept.path().to_owned());
            self.awaited = paths.collect();
            self.overdue_at = Some(step.now + PATIENCE);
            step.act(Action::LookAtFiles(self.awaited.clone().into()));
        }
    }

    pub fn ailments(&self) -> Vec<Ailment> {
        let hung = self.awaited.front().filter(|_| self.overdue_at.is_none());
        let hung = (self.files.iter()).find(|it| hung.is_some_and(|path| it.kept.path() == path));
        let mut found: Vec<_> = hung.map(|file| hangs(&file.kept)).into_iter().collect();
        for file in self.files.iter().filter(|file| file.is_lost) {
            let ailment = lost(&file.kept);
            found.extend((!ailment.is_among(&found)).then_some(ailment));
        }
        found
    }

    pub fn next(&self) -> Option<Time> {
        self.overdue_at.or(self.look.next())
    }
}

fn folder(kept: &Kept) -> String {
    let folder = kept.path().parent().unwrap_or(kept.path());
    folder.display().to_string()
}

fn hangs(kept: &Kept) -> Ailment {
    if let Kept::Disk(disk) = kept {
        return stalled(disk);
    }
    let folder = folder(kept);
    let text = format!("the storage of {folder} does not answer; check what holds it");
    AilmentKind::DirectoryStalled.of(folder, text)
}

fn lost(kept: &Kept) -> Ailment {
    const RESCUE: &str = "QEMU still has it open, under /proc/PID/fd";
    let (path, folder) = (kept.path().display(), folder(kept));
    match kept {
        Kept::Disk(Attached { label, .. }) => AilmentKind::DiskLost.of(
            label,
            format!(
                "disk {label} was deleted, moved or replaced under the running VM ({path}); do not \
                 stop the VM before the file is back, or you have paused the guest and copied its \
                 disk: {RESCUE}"
            ),
        ),
        Kept::ControlSocket(_) => AilmentKind::RuntimeDirectoryLost.of(
            &folder,
            format!(
                "the control socket {path} is gone, so no command reaches this VM; SIGTERM still \
                 powers it down"
            ),
        ),
        Kept::OpenData(_) | Kept::Data(_) => AilmentKind::DataDirectoryLost.of(
            &folder,
            format!(
                "the data directory {folder} was deleted, moved or changed under the running VM \
                 ({path} is gone or another file), so the next start may have a new UUID, firmware \
                 variables and TPM; move it back, or else have the guest save its recovery keys \
                 now, and restore the directory from a backup after the VM has stopped"
            ),
        ),
    }
}
