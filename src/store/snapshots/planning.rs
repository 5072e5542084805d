//! Decides for each disk whether its changes since a base are known.

use std::os::unix::fs::MetadataExt;

use super::manifest::{Image, Manifest, image_file};
use crate::api::snapshot::{BITMAP_PREFIX, Source, Task};

/// In each disk, and so the number of its snapshots that can be a base. Each takes 2 MiB of memory
/// for a TiB of disk.
const MOST_BITMAPS: usize = 8;

pub struct Plan {
    pub task: Task,
    pub image: Image,
    /// Although there is a base.
    pub why_full: Option<String>,
}

/// A checksum of what the disk's backing files are. It also notes in the disk if one of them can
/// change without a trace.
pub fn foundation(disk: &mut Source) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    for path in &disk.backing_files {
        let about = path.metadata().ok().filter(|it| it.is_file());
        if about.is_none() {
            disk.why_forgetful
                .get_or_insert("it is backed by something that is no file".into());
        }
        let about = about.map(|it| (it.len(), it.mtime(), it.mtime_nsec(), it.ino()));
        checksum.update(format!("{about:?}").as_bytes());
    }
    checksum.finalize()
}

/// For the disk with this index in the snapshot `new`.
pub fn plan(
    disk: &Source,
    index: usize,
    foundation: u32,
    new: &Manifest,
    base: Option<&Manifest>,
) -> Plan {
    let earlier = base.map(|base| earlier_image(disk, foundation, base));
    let why_full = earlier.clone().and_then(Result::err);
    let earlier = earlier.and_then(Result::ok);
    let since = earlier.and_then(|it| it.bitmap.clone());
    // The names sort by their age, and no two disks have the same.
    let bitmap = format!("{BITMAP_PREFIX}{:011}-{}-{index}", new.time, new.id);
    let others = disk
        .bitmaps
        .iter()
        .rev()
        .filter(|(name, _)| Some(*name) != since.as_ref());
    let (sound, broken): (Vec<_>, Vec<_>) = others.partition(|(_, is_sound)| **is_sound);
    let room = MOST_BITMAPS - 1 - usize::from(since.is_some());
    let outdated = sound.into_iter().skip(room).chain(broken);
    Plan {
        task: Task {
            node: disk.node.clone(),
            size: disk.size,
            outdated: outdated.map(|(name, _)| name.clone()).collect(),
            since,
            bitmap: Some(bitmap.clone()),
            is_lasting: disk.why_forgetful.is_none(),
        },
        image: Image {
            id: disk.id.clone(),
            file: image_file(index),
            size: disk.size,
            base_file: earlier.map(|it| it.file.clone()),
            bitmap: Some(bitmap),
            why_forgetful: disk.why_forgetful.clone(),
            foundation,
        },
        why_full,
    }
}

/// By its bitmap, which stays with the disk's content whatever the spec calls it.
fn earlier_image<'a>(
    disk: &Source,
    foundation: u32,
    base: &'a Manifest,
) -> Result<&'a Image, String> {
    let tracked = |it: &'a Image| Some((it, *disk.bitmaps.get(it.bitmap.as_ref()?)?));
    let Some((image, is_sound)) = base.disks.iter().find_map(tracked) else {
        let namesake = base.disks.iter().find(|it| it.id == disk.id);
        return Err(match namesake.map(|it| &it.why_forgetful) {
            None => "the base does not have it".into(),
            Some(Some(why)) => format!(
                "{}, so its changes since the base are not known beyond one run",
                crate::text::printable(why.as_bytes())
            ),
            Some(None) => format!(
                "its changes since the base are not known; the VM has crashed or was restored since, \
                 or the base is not among its last {MOST_BITMAPS} snapshots"
            ),
        });
    };
    if !is_sound {
        Err("the VM has crashed since the base, so not all changes are known".into())
    } else if image.size != disk.size {
        Err("its size has changed since the base".into())
    } else if image.foundation != foundation {
        Err("its backing file has changed since the base".into())
    } else {
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(id: &str) -> Source {
        Source {
            id: id.into(),
            size: 512,
            ..Source::default()
        }
    }

    /// Does to the disk what QEMU would.
    fn take(disk: &mut Source, time: u64, base: Option<&Manifest>) -> (Manifest, Plan) {
        let mut new = Manifest {
            time,
            id: format!("{}{time}", disk.id),
            ..Manifest::default()
        };
        let plan = plan(disk, 0, 0, &new, base);
        disk.bitmaps
            .retain(|name, _| !plan.task.outdated.contains(name));
        disk.bitmaps.insert(plan.task.bitmap.clone().unwrap(), true);
        new.disks.push(plan.image.clone());
        (new, plan)
    }

    #[test]
    fn a_base_that_is_used_outlasts_newer_bitmaps_and_one_that_is_not_does_not() {
        let mut disk = disk("a");
        let (first, _) = take(&mut disk, 9, None);
        let (second, _) = take(&mut disk, 10, Some(&first));
        for time in 11..30 {
            assert_eq!(
                take(&mut disk, time, Some(&first)).1.task.since,
                first.disks[0].bitmap
            );
            assert!(disk.bitmaps.len() <= MOST_BITMAPS);
        }
        assert!(
            take(&mut disk, 30, Some(&second))
                .1
                .why_full
                .unwrap()
                .contains("last 8")
        );
    }

    #[test]
    fn any_doubt_makes_it_full() {
        let mut original = disk("a");
        let (base, _) = take(&mut original, 1, None);
        let why = |disk: &Source, foundation| {
            let plan = plan(disk, 0, foundation, &Manifest::default(), Some(&base));
            assert_eq!((plan.task.since, plan.image.base_file), (None, None));
            plan.why_full.unwrap()
        };
        let mut crashed = original.clone();
        crashed.bitmaps.values_mut().for_each(|it| *it = false);
        assert!(why(&crashed, 0).contains("crashed"));
        assert!(
            why(
                &Source {
                    size: 1024,
                    ..original.clone()
                },
                0
            )
            .contains("size")
        );
        assert!(why(&original, 1).contains("backing file"));
        assert!(why(&disk("b"), 0).contains("does not have it"));
        let mut namesake = disk("a");
        take(&mut namesake, 2, None);
        assert!(why(&namesake, 0).contains("not known"));
    }
}
