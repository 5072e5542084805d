//! Whether a volume can take a disk. It refuses only what is sure to fail.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use nix::sys::statfs::{
    EXT4_SUPER_MAGIC, MSDOS_SUPER_MAGIC, Statfs, TMPFS_MAGIC, XFS_SUPER_MAGIC, statfs,
};
use nix::unistd::{Whence, geteuid, lseek};

use super::image::Image;
use crate::api::Failure;
use crate::spec::{Bytes, DiskFormat};

const BLOCK: usize = 4096;
/// The header and the first tables.
const EMPTY_QCOW2: u64 = 192 << 10;

/// For a file in `folder` that is made from `source`, or empty. Returns a warning.
pub fn check(
    folder: &Path,
    format: DiskFormat,
    source: Option<&Image>,
) -> Result<Option<String>, Failure> {
    // Some file systems give no figures.
    let Some(volume) = statfs(folder).ok().filter(|volume| volume.blocks() > 0) else {
        return Ok(None);
    };
    let free = free_on(&volume);
    let lack = |what: &str| {
        let (folder, free) = (folder.display(), Bytes(free));
        format!("{folder} has {free} free, {what}; free some space, or use a larger volume")
    };
    let least = match format {
        DiskFormat::Raw => 1,
        DiskFormat::Qcow2 => EMPTY_QCOW2,
    };
    if volume.files() > 0 && volume.files_free() == 0 {
        return Err(Failure::host(lack("but no room for another file")));
    } else if free < least {
        return Err(Failure::host(lack("so there is no room to make it")));
    }
    let Some(source) = source.filter(|source| holds_more_than(source, free)) else {
        return Ok(None);
    };
    // Others may compress, and a conversion drops a qcow2 image's snapshots.
    let plain = [
        EXT4_SUPER_MAGIC,
        XFS_SUPER_MAGIC,
        TMPFS_MAGIC,
        MSDOS_SUPER_MAGIC,
    ];
    let is_copied = [format, DiskFormat::Raw].contains(&source.format);
    if is_copied && plain.contains(&volume.filesystem_type()) {
        return Err(Failure::host(lack("so there is no room for its source")));
    }
    Ok(Some(lack("which may be too little for its source")))
}

/// In bytes, on the volume that has this path or would have it, and which volume that is. `None` if
/// it gives no figures.
pub fn free(path: &Path) -> Option<(u64, u64)> {
    let place = path.ancestors().find(|it| it.exists())?;
    let volume = statfs(place).ok().filter(|volume| volume.blocks() > 0)?;
    Some((free_on(&volume), place.metadata().ok()?.dev()))
}

fn free_on(volume: &Statfs) -> u64 {
    let blocks = match geteuid().is_root() {
        true => volume.blocks_free(),
        false => volume.blocks_available(),
    };
    blocks.saturating_mul(block_size(volume))
}

/// For a raw file, which has its whole length from the start.
pub fn check_length(place: &Path, size: Bytes) -> Result<(), Failure> {
    let limit = statfs(place).map_or(u64::MAX, |volume| match volume.filesystem_type() {
        EXT4_SUPER_MAGIC => block_size(&volume).saturating_mul(u32::MAX.into()),
        MSDOS_SUPER_MAGIC => u32::MAX.into(),
        _ => u64::MAX,
    });
    if size.0 <= limit {
        return Ok(());
    }
    Err(Failure::host(format!(
        "its file system takes no file of {size}; lower `size`, or use another volume"
    )))
}

fn block_size(volume: &Statfs) -> u64 {
    volume.block_size().try_into().unwrap_or(1)
}

/// Blocks of zeros are not copied, so where it matters, the others are counted.
fn holds_more_than(source: &Image, limit: u64) -> bool {
    let file = &source.file;
    let allocated = file.metadata().map_or(0, |about| about.blocks() * 512);
    let (mut at, mut counted, mut piece) = (0, 0, vec![0; 64 * BLOCK]);
    while allocated > limit
        && counted <= limit
        && let Ok(data) = lseek(file, at, Whence::SeekData)
        && let Ok(length @ 1..) = file.read_at(&mut piece, data.cast_unsigned())
    {
        let blocks = piece[..length].chunks_exact(BLOCK);
        counted += (blocks.filter(|block| **block != [0; BLOCK]).count() * BLOCK) as u64;
        at = data + (length as u64).cast_signed();
    }
    counted > limit
}
