//! What QEMU reports of its disks without pausing the guest.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::{Ailment, AilmentKind};
use crate::lifecycle::event::Time;
use crate::machine::disk::Attached;

/// A disk counts as mended after this long without an error.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Faults {
    /// QEMU's words, by block node. It never opens such an image again.
    corrupt: BTreeMap<String, String>,
    failing: BTreeMap<String, (String, Time)>,
}

impl Faults {
    pub fn corrupted(&mut self, node: String, why: String) {
        self.corrupt.entry(node).or_insert(why);
    }

    pub fn is_corrupt(&self, node: &str) -> bool {
        self.corrupt.contains_key(node)
    }

    pub fn failed(&mut self, node: String, why: String, now: Time) {
        self.failing.insert(node, (why, now));
    }

    /// The name of a disk that has gone may be given to another. QEMU's own names start with `#`.
    pub fn keep_to(&mut self, disks: &[Attached]) {
        let stays =
            |node: &str| !node.starts_with("disk") || disks.iter().any(|it| it.node == node);
        self.corrupt.retain(|node, _| stays(node));
        self.failing.retain(|node, _| stays(node));
    }

    pub fn forget(&mut self, now: Time) {
        self.failing.retain(|_, (_, at)| now < *at + QUIET);
    }

    pub fn ailments(&self, disks: &[Attached]) -> Vec<Ailment> {
        let find = |node: &str| disks.iter().find(|disk| disk.node == node);
        let corrupt = self.corrupt.iter().map(|(node, why)| {
            let (label, image) = match find(node) {
                Some(disk) => (disk.label.as_str(), disk.path.display().to_string()),
                None => ("with a backing file", "IMAGE".into()),
            };
            let text = format!(
                "the image of disk {label} is corrupt ({why}); stop the VM, copy the image, and \
                 run `qemu-img check -r all {image}`"
            );
            AilmentKind::DiskCorrupt.of(label, text)
        });
        let failing = self.failing.iter().filter_map(|(node, (why, _))| {
            let Attached { label, path, .. } = find(node).filter(|_| !self.is_corrupt(node))?;
            let text = format!(
                "the guest gets errors from disk {label} ({why}); check {} and its storage",
                path.display()
            );
            Some(AilmentKind::DiskFailing.of(label, text))
        });
        corrupt.chain(failing).collect()
    }

    pub fn next(&self) -> Option<Time> {
        self.failing.values().map(|(_, at)| *at + QUIET).min()
    }
}
