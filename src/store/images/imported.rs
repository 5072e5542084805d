//! Reads as much of a VMDK, VDI, VHDX or VHD image as shows that it is whole and names no other
//! file. qemu-img would open the files that a VMDK names, and reads a missing end as zeros.

use std::io;

use super::header::{Imported, SECTOR};
use super::image::Image;
use super::qcow2::read_up_to;

const SECTOR_BYTES: u64 = SECTOR as u64;

#[derive(Debug)]
pub enum Flaw {
    HasParent,
    HasExtents,
    Cut,
    Damaged,
    Unreadable(io::Error),
}

pub fn vet(format: Imported, image: &Image) -> Result<(), Flaw> {
    match format {
        Imported::Vmdk => vmdk(image),
        Imported::Vdi => vdi(image),
        Imported::Vhdx => vhdx(image),
        Imported::Vhd => vhd(image),
    }
}

fn vmdk(image: &Image) -> Result<(), Flaw> {
    /// QEMU looks for a parent in these bytes, wherever the header says that the descriptor is.
    const DESCRIPTOR: u64 = 20 * SECTOR_BYTES;
    const IN_FOOTER: u64 = u64::MAX;
    let mut header = read(image, 0, SECTOR_BYTES)?;
    // With no capacity, QEMU takes the descriptor for a list of files. With no descriptor, it is
    // one file of such a list.
    let descriptor = number::<8>(&header, 28);
    require(number::<8>(&header, 12) != 0, Flaw::HasExtents)?;
    require(descriptor != 0, Flaw::HasExtents)?;
    let text = |sector: u64| {
        let at = sector.saturating_mul(SECTOR_BYTES).min(image.length);
        let bytes = read_up_to(&image.file, at, DESCRIPTOR).map_err(Flaw::Unreadable)?;
        let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(text).into_owned())
    };
    let (usual, named) = (text(1)?, text(descriptor)?);
    require(!has_parent(&usual) && !has_parent(&named), Flaw::HasParent)?;
    let is_extent = |line: &&str| {
        let access = line.split_whitespace().next().unwrap_or_default();
        ["RW", "RDONLY", "NOACCESS"].contains(&access)
    };
    let extents = named.lines().filter(is_extent).count();
    require(extents == 1, Flaw::HasExtents)?;

    if number::<8>(&header, 56) == IN_FOOTER {
        let at = image.length.saturating_sub(2 * SECTOR_BYTES);
        header = read(image, at, SECTOR_BYTES)?;
        require(header.starts_with(b"KDMV"), Flaw::Cut)?;
    }
    vmdk_grains(image, &header)
}

fn has_parent(descriptor: &str) -> bool {
    let after = |key| descriptor.split(key).skip(1);
    let is_none = |id: &str| {
        let id = id.trim_start_matches([' ', '=', '"']).get(..8);
        id.is_some_and(|id| id.eq_ignore_ascii_case("ffffffff"))
    };
    after("parentFileNameHint").any(|name| !name.starts_with("=\"\""))
        || !after("parentCID").all(is_none)
}

/// Follows the directory and its tables to the grain that lies last in the file.
fn vmdk_grains(image: &Image, header: &[u8]) -> Result<(), Flaw> {
    const LARGEST_DIRECTORY: u64 = 8 << 20;
    /// Stands for zeros, as 0 does.
    const ZEROS: u64 = 1;
    let [capacity, grain, directory] = [12, 20, 56].map(|at| number::<8>(header, at));
    let per_table = number::<4>(header, 44);
    let is_sound = (1..=512).contains(&per_table) && (1..=1 << 21).contains(&grain);
    require(is_sound, Flaw::Damaged)?;
    let tables = capacity.div_ceil(grain * per_table);
    require(tables <= LARGEST_DIRECTORY / 4, Flaw::Damaged)?;
    let directory = read(image, directory.saturating_mul(SECTOR_BYTES), tables * 4)?;
    let (mut last, mut bytes_read) = ((0, 0), 0);
    for (index, table) in entries(&directory).filter(|(_, sector)| *sector > ZEROS) {
        // Bounds the work, where entries repeat one table.
        bytes_read += per_table * 4;
        require(bytes_read <= image.length, Flaw::Damaged)?;
        let table = read(image, table * SECTOR_BYTES, per_table * 4)?;
        let grains = entries(&table).map(|(within, sector)| (sector, index * per_table + within));
        last = grains.fold(last, Ord::max);
    }
    let (start, index) = (last.0 * SECTOR_BYTES, last.1);
    let length = match number::<2>(header, 77) {
        _ if last.0 <= ZEROS => return Ok(()),
        0 => grain.min(capacity.saturating_sub(index * grain)) * SECTOR_BYTES,
        // A compressed one starts with its place and its length.
        _ => 12 + number::<4>(&read(image, start, 12)?, 8),
    };
    require(start + length <= image.length, Flaw::Cut)
}

fn entries(table: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    (0..).zip(table.chunks_exact(4).map(|entry| number::<4>(entry, 0)))
}

fn vdi(image: &Image) -> Result<(), Flaw> {
    const DYNAMIC: u64 = 1;
    const FIXED: u64 = 2;
    let header = read(image, 0, SECTOR_BYTES)?;
    let [kind, data, block, blocks] =
        [0x4c, 0x158, 0x178, 0x184].map(|at| number::<4>(&header, at));
    let parent_ids = &header[0x1a8..0x1c8];
    let is_alone = [DYNAMIC, FIXED].contains(&kind) && parent_ids.iter().all(|byte| *byte == 0);
    require(is_alone, Flaw::HasParent)?;
    require(data + block * blocks <= image.length, Flaw::Cut)
}

fn vhd(image: &Image) -> Result<(), Flaw> {
    const FIXED: u8 = 2;
    const DYNAMIC: u8 = 3;
    const DIFFERENCING: u8 = 4;
    let content = image.length.saturating_sub(SECTOR_BYTES);
    let footer = read(image, content, SECTOR_BYTES)?;
    require(footer.starts_with(b"conectix"), Flaw::Cut)?;
    // All but a fixed one start with a copy, which is the one that QEMU reads.
    let has_copy = image.head.starts_with(b"conectix");
    let first = if has_copy { &image.head } else { &footer };
    let size = number::<8>(first, 48).swap_bytes();
    match (first.get(63).copied(), has_copy) {
        (Some(DIFFERENCING), _) => Err(Flaw::HasParent),
        (Some(DYNAMIC), true) => Ok(()),
        (Some(FIXED), false) => require(size <= content, Flaw::Cut),
        _ => Err(Flaw::Damaged),
    }
}

/// QEMU itself refuses one whose blocks lie beyond its end.
fn vhdx(image: &Image) -> Result<(), Flaw> {
    const REGIONS: u64 = 192 << 10;
    const TABLE: u64 = 64 << 10;
    const METADATA: uuid::Uuid = uuid::Uuid::from_u128(0x8b7ca206_4790_4b9a_b8fe_575f050f886e);
    const PARAMETERS: uuid::Uuid = uuid::Uuid::from_u128(0xcaa16737_fa36_4d43_b3b6_33f0aa44e76b);
    const HAS_PARENT: u64 = 1 << 1;
    let find = |table: u64, first_entry: usize, id: uuid::Uuid| {
        let table = read(image, table, TABLE)?;
        let mut entries = table[first_entry..].chunks_exact(32);
        let entry = entries.find(|entry| entry.starts_with(&id.to_bytes_le()));
        entry.map(<[u8]>::to_vec).ok_or(Flaw::Damaged)
    };
    let metadata = number::<8>(&find(REGIONS, 16, METADATA)?, 16);
    let parameters = number::<4>(&find(metadata, 32, PARAMETERS)?, 16);
    let flags = number::<4>(&read(image, metadata + parameters, 8)?, 4);
    require(flags & HAS_PARENT == 0, Flaw::HasParent)
}

fn require(holds: bool, flaw: Flaw) -> Result<(), Flaw> {
    holds.then_some(()).ok_or(flaw)
}

/// All of `length`.
fn read(image: &Image, at: u64, length: u64) -> Result<Vec<u8>, Flaw> {
    require(at.saturating_add(length) <= image.length, Flaw::Cut)?;
    let bytes = read_up_to(&image.file, at, length).map_err(Flaw::Unreadable)?;
    require(bytes.len() as u64 == length, Flaw::Cut).map(|()| bytes)
}

/// Of `WIDTH` bytes, the lowest first.
fn number<const WIDTH: usize>(bytes: &[u8], at: usize) -> u64 {
    let field = bytes.iter().skip(at).take(WIDTH).rev();
    field.fold(0, |value, byte| value << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_parent_is_found_however_it_is_spelled() {
        assert!(!has_parent("CID=1\nparentCID=ffffffff\n"));
        assert!(!has_parent("parentCID=FFFFFFFF\nparentFileNameHint=\"\"\n"));
        for text in [
            "parentCID=0000abcd\n",
            "parentCID=ffffffff\nparentFileNameHint=\"base.vmdk\"",
            // QEMU finds the word anywhere, and skips the next two bytes unseen.
            "parentCID=ffffffff\n# parentFileNameHint: base.vmdk\"",
        ] {
            assert!(has_parent(text), "{text}");
        }
    }

    proptest! {
        #[test]
        fn no_header_causes_a_panic(
            fields in prop::collection::vec(prop_oneof![Just(0), Just(1), Just(u32::MAX), 0..600u32], 128),
        ) {
            let mut bytes = Vec::from_iter(fields.iter().flat_map(|it| it.to_le_bytes()));
            bytes.extend(b"RW 1 SPARSE\0");
            bytes.extend(bytes.repeat(8));
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            let image = Image::open_raw(file.path()).unwrap();
            for format in [Imported::Vmdk, Imported::Vdi, Imported::Vhdx, Imported::Vhd] {
                let _ = vet(format, &image);
            }
            let _ = vmdk_grains(&image, &bytes);
        }
    }
}
