//! Enough about a disk to notice that it has changed, or is another one. QEMU notices neither.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde::{Deserialize, Serialize};

use super::images::{self, Image};
use crate::api::Failure;
use crate::host::disk::device_folder;
use crate::host::node::Node;
use crate::machine::DeviceId;
use crate::machine::carried::{Carried, CarriedDisk};

const PIECE: u64 = 64 << 10;
/// Of a block device, which has no time of its last change.
const SPREAD_PIECES: u64 = 256;

/// Of the disk's own file, and then of its backing files.
pub type Marks = Vec<Mark>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    length: u64,
    /// As the guest sees it.
    size: u64,
    /// A checksum of some of its content.
    sample: u32,
    place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Place {
    File {
        inode: u64,
        /// In seconds and nanoseconds.
        modified: (i64, i64),
    },
    Device {
        /// Tells it from all other devices of that boot of that host.
        local_name: String,
        /// What other hosts know it by.
        global_name: Option<String>,
        /// Of sectors, as that host has counted them.
        changes: Option<u64>,
    },
}

pub fn take(disk: &CarriedDisk, path: &Path, node: &Node) -> Result<Marks, Failure> {
    let chain = images::whole_chain(path, disk.format)?;
    let mark = |image: &Image| {
        Mark::of(image, node).map_err(|error| {
            Failure::host(format!("cannot read {}: {error}", image.path.display()))
        })
    };
    chain.iter().map(mark).collect()
}

pub fn take_all(machine: &Carried, node: &Node) -> Result<BTreeMap<DeviceId, Marks>, String> {
    let marks = |disk: CarriedDisk| match take(&disk, &disk.path, node) {
        Ok(marks) => Ok((disk.id, marks)),
        Err(failure) => Err(failure.message),
    };
    machine.all_disks().into_iter().map(marks).collect()
}

/// For a disk that nothing should have written to since.
pub fn change(before: &Marks, now: &Marks) -> Option<String> {
    let mut pairs = before.iter().zip(now).enumerate();
    let change = pairs.find_map(|(depth, (old, new))| {
        let subject = if depth == 0 { "it" } else { "its backing file" };
        Some(format!("{subject} {}", old.change(new)?))
    });
    change.or((before.len() != now.len()).then(|| "it has other backing files".into()))
}

/// For a snapshot, which does not hold these disks. One that cannot be read has none.
pub fn take_read_only(machine: &Carried, node: &Node) -> BTreeMap<DeviceId, Marks> {
    let disks = machine.disks.iter().filter(|it| it.read_only);
    disks
        .filter_map(|it| Some((it.id.clone(), take(it, &it.path, node).ok()?)))
        .collect()
}

/// The guest has cached what they held. A copy will do.
pub fn check_read_only(
    machine: &Carried,
    before: &BTreeMap<DeviceId, Marks>,
    node: &Node,
) -> Result<(), String> {
    let content =
        |marks: &Marks| Vec::from_iter(marks.iter().map(|it| (it.length, it.size, it.sample)));
    for disk in machine.disks.iter().filter(|it| it.read_only) {
        let now = take(disk, &disk.path, node).map_err(|it| it.message)?;
        if before
            .get(&disk.id)
            .is_some_and(|before| content(before) != content(&now))
        {
            let (path, field) = (disk.path.display(), &disk.field);
            return Err(format!(
                "disk {path} ({field}) has changed since the snapshot; put the old one there"
            ));
        }
    }
    Ok(())
}

/// For a disk that its holder may be writing to.
pub fn is_same(disk: &CarriedDisk, theirs: &Marks, ours: &Marks, shares_kernel: bool) -> bool {
    let is_same = |(depth, (theirs, ours)): (usize, (&Mark, &Mark))| {
        // A copy will do for what nobody writes to.
        let is_copy = (depth > 0 || disk.read_only) && theirs.sample == ours.sample;
        (disk.is_raw_argument || theirs.size == ours.size)
            && (is_copy || theirs.place.is(&ours.place, shares_kernel))
    };
    theirs.len() == ours.len() && theirs.iter().zip(ours).enumerate().all(is_same)
}

impl Mark {
    fn of(image: &Image, node: &Node) -> std::io::Result<Self> {
        let about = image.file.metadata()?;
        let mut offsets = vec![0];
        let place = if image.is_device {
            // Another host may have written to it, past this one's cache.
            let _ = posix_fadvise(&image.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
            offsets.extend(partitions(&image.file).flat_map(|start| [start, start + PIECE]));
            let step = image.length.div_ceil(SPREAD_PIECES).next_multiple_of(PIECE);
            offsets.extend((1..SPREAD_PIECES).map(|index| index * step));
            offsets.push(image.length.saturating_sub(PIECE));
            Place::of_device(&device_folder(about.rdev()), node)
        } else {
            Place::File {
                inode: about.ino(),
                modified: (about.mtime(), about.mtime_nsec()),
            }
        };
        let mut sample = crc32fast::Hasher::new();
        for offset in offsets.into_iter().filter(|it| *it < image.length) {
            let mut piece = vec![0; PIECE.min(image.length - offset).try_into().unwrap_or(0)];
            image.file.read_exact_at(&mut piece, offset)?;
            sample.update(&piece);
        }
        Ok(Self {
            length: image.length,
            size: image.size,
            sample: sample.finalize(),
            place,
        })
    }

    fn change(&self, now: &Self) -> Option<String> {
        match (&self.place, &now.place) {
            _ if self.length != now.length => {
                Some(format!("has {} bytes, and had {}", now.length, self.length))
            }
            _ if self.sample != now.sample => Some("has other content".into()),
            (Place::File { modified: old, .. }, Place::File { modified, .. }) => {
                let (seconds, nanoseconds) = old;
                (old != modified).then(|| {
                    format!(
                        "was modified, or copied without its time (@{seconds}.{nanoseconds:09})"
                    )
                })
            }
            (
                Place::Device {
                    local_name: old_name,
                    changes: old,
                    ..
                },
                Place::Device {
                    local_name,
                    changes,
                    ..
                },
            ) => (old_name == local_name && old != changes).then(|| "was written to".into()),
            _ => Some("was a file and is a device, or the reverse".into()),
        }
    }
}

impl Place {
    fn of_device(folder: &Path, node: &Node) -> Self {
        let read = |name: &str| {
            Some(
                fs::read_to_string(folder.join(name))
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        let counters = read("stat").unwrap_or_default();
        let counter = |index| counters.split_whitespace().nth(index)?.parse::<u64>().ok();
        let names = [node.boot.clone(), read("dev"), read("diskseq")];
        Self::Device {
            local_name: names.map(Option::unwrap_or_default).join(" "),
            global_name: ["dm/uuid", "wwid", "device/wwid"]
                .into_iter()
                .find_map(read),
            // Written and discarded.
            changes: counter(6).map(|written| written + counter(13).unwrap_or(0)),
        }
    }

    fn is(&self, ours: &Self, shares_kernel: bool) -> bool {
        match (self, ours) {
            // A copy that was made with the whole host has the inode, but has fallen behind.
            (
                Self::File {
                    inode: theirs,
                    modified: then,
                },
                Self::File { inode, modified },
            ) => theirs == inode && then <= modified,
            (
                Self::Device {
                    local_name: their_local,
                    global_name: theirs,
                    ..
                },
                Self::Device {
                    local_name,
                    global_name,
                    ..
                },
            ) => match (theirs, global_name) {
                (Some(theirs), Some(ours)) => theirs == ours,
                _ => !shares_kernel || their_local == local_name,
            },
            _ => false,
        }
    }
}

/// Where they may begin, by an MBR or a GPT. A file system notes every mount there.
fn partitions(device: &File) -> impl Iterator<Item = u64> {
    let mut head = vec![0; 32 << 10];
    let _ = device.read_exact_at(&mut head, 0);
    let number = |at: usize, bytes: usize| {
        let digits = head[at..at + bytes].iter().rev();
        digits.fold(0, |number: u64, byte| number << 8 | u64::from(*byte))
    };
    let mut starts = Vec::new();
    for sector in [512, 4096] {
        let sectors: Vec<_> = match head[sector..].starts_with(b"EFI PART") {
            true => (0..128)
                .map(|it| number(2 * sector + 128 * it + 32, 6))
                .collect(),
            false => (0..4).map(|it| number(454 + 16 * it, 4)).collect(),
        };
        starts.extend(sectors.into_iter().map(|it| it * sector as u64));
    }
    starts.into_iter().filter(|start| *start > 0)
}
