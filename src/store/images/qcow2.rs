//! Reads as much of a qcow2 image as the checks need. QEMU's `docs/interop/qcow2` has the format.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use miniz_oxide::inflate::decompress_to_vec_with_limit;

pub const MAGIC: &[u8] = b"QFI\xfb";

const CORRUPT: u64 = 1 << 1;
const DATA_FILE: u64 = 1 << 2;
const NOT_ZLIB: u64 = 1 << 3;
const SUBCLUSTERS: u64 = 1 << 4;
const KNOWN_FEATURES: u64 = (1 << 5) - 1;

const BACKING_FORMAT_NAME: u32 = 0xe279_2aca;
const DATA_FILE_NAME: u32 = 0x4441_5441;

const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const ZEROS: u64 = 1;
const LARGEST_L1_TABLE: u64 = 32 << 20;

pub struct Qcow2 {
    pub size: u64,
    pub encrypted: bool,
    pub has_bitmaps: bool,
    features: u64,
    cluster_bits: u32,
    header_length: u32,
    /// These two are an offset and a number of bytes.
    backing_name: (u64, u64),
    l1_table: (u64, u64),
    refcount_table: u64,
}

/// The other files that an image names, as it spells them.
#[derive(Default)]
pub struct References {
    pub backing_file: Option<PathBuf>,
    pub backing_format: Option<Vec<u8>>,
    pub data_file: Option<PathBuf>,
}

enum Cluster {
    Unallocated,
    Zeros,
    At(u64),
    /// From this offset into the sector that starts at the second.
    Compressed(u64, u64),
}

impl Qcow2 {
    /// `None` for anything else, and for a header that QEMU would refuse.
    pub fn parse(head: &[u8]) -> Option<Self> {
        let (features, header_length) = match word(head, 4).filter(|_| head.starts_with(MAGIC))? {
            2 => (0, 72),
            3 => (long(head, 72)?, word(head, 100).filter(|it| *it >= 104)?),
            _ => return None,
        };
        let header = Self {
            size: long(head, 24)?,
            encrypted: word(head, 32)? != 0,
            has_bitmaps: header_length > 72 && long(head, 88)? & 1 != 0,
            features,
            cluster_bits: word(head, 20).filter(|bits| (9..=21).contains(bits))?,
            header_length,
            backing_name: (long(head, 8)?, word(head, 16)?.into()),
            l1_table: (long(head, 40)?, u64::from(word(head, 36)?) * 8),
            refcount_table: long(head, 48)?,
        };
        header.is_sound().then_some(header)
    }

    fn is_sound(&self) -> bool {
        let cluster = self.cluster();
        let is_table = |offset: u64| offset & !OFFSET == 0 && offset.is_multiple_of(cluster);
        let least_l1_table = self.size.div_ceil(self.l2_entries() * cluster) * 8;
        self.features & !KNOWN_FEATURES == 0
            && u64::from(self.header_length) <= cluster
            && self.backing_name.0 <= cluster
            && is_table(self.l1_table.0)
            && is_table(self.refcount_table)
            && (least_l1_table..=LARGEST_L1_TABLE).contains(&self.l1_table.1)
    }

    pub fn has_backing_file(&self) -> bool {
        self.backing_name.0 != 0
    }

    pub fn has_data_file(&self) -> bool {
        self.features & DATA_FILE != 0
    }

    pub fn is_marked_corrupt(&self) -> bool {
        self.features & CORRUPT != 0
    }

    pub fn references(&self, file: &File) -> io::Result<References> {
        let mut references = References::default();
        if !self.has_backing_file() && !self.has_data_file() {
            return Ok(references);
        }
        let path = |name: &[u8]| (!name.is_empty()).then(|| OsStr::from_bytes(name).into());
        let first = read_up_to(file, 0, self.cluster())?;
        let mut at = u64::from(self.header_length);
        while let Some(extension) = slice(&first, at, 8)
            && let (Some(kind @ 1..), Some(length)) = (word(extension, 0), word(extension, 4))
            && let Some(content) = slice(&first, at + 8, length.into())
        {
            match kind {
                BACKING_FORMAT_NAME => references.backing_format = Some(content.to_vec()),
                DATA_FILE_NAME if self.has_data_file() => references.data_file = path(content),
                _ => {}
            }
            at += 8 + u64::from(length).next_multiple_of(8);
        }
        if self.has_backing_file() {
            let (at, length) = self.backing_name;
            references.backing_file = slice(&first, at, length).and_then(path);
        }
        Ok(references)
    }

    /// What the header alone can tell of [`Self::is_cut_short`].
    pub fn lacks_tables(&self, length: u64) -> bool {
        self.l1_table.0 + self.l1_table.1 > length || self.refcount_table >= length
    }

    /// Whether the file ends before its content does, which QEMU would read as zeros.
    /// `qemu-img check` overlooks anything less than a cluster.
    pub fn is_cut_short(&self, file: &File, length: u64) -> io::Result<bool> {
        if self.lacks_tables(length) {
            return Ok(true);
        }
        let cluster = self.cluster();
        let l1_table = read_up_to(file, self.l1_table.0, self.l1_table.1)?;
        let l2_tables = entries(&l1_table, 8).map(|(index, entry)| (index, entry & OFFSET));
        let l2_tables = l2_tables.filter(|(_, offset)| *offset != 0);
        for (count, (l1_index, offset)) in (1..).zip(l2_tables) {
            // The count bounds the work, where entries repeat one table.
            if offset + cluster > length || count * cluster > length {
                return Ok(true);
            }
            let l2_table = read_up_to(file, offset, cluster)?;
            for (l2_index, entry) in entries(&l2_table, self.l2_entry_bytes().into()) {
                let place = (l1_index * self.l2_entries() + l2_index) * cluster;
                let end = match self.locate(entry) {
                    // Only the subclusters in use need be there.
                    Cluster::At(_) if self.features & SUBCLUSTERS != 0 => 0,
                    Cluster::At(offset) => offset + cluster.min(self.size.saturating_sub(place)),
                    Cluster::Compressed(offset, last_sector) => offset.max(last_sector) + 1,
                    Cluster::Unallocated | Cluster::Zeros => 0,
                };
                if end > length {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// What the guest reads at `place`, within one sector. `None` is up to the backing file.
    pub fn read(&self, file: &File, place: u64, length: u64) -> io::Result<Option<Vec<u8>>> {
        if self.encrypted || self.has_data_file() {
            return Err(ErrorKind::Unsupported.into());
        }
        let entry = |at| {
            let entry = long(&read_up_to(file, at, 8)?, 0);
            entry.ok_or(io::Error::from(ErrorKind::UnexpectedEof))
        };
        let (index, within) = (place / self.cluster(), place % self.cluster());
        let l2_table = entry(self.l1_table.0 + index / self.l2_entries() * 8)? & OFFSET;
        if l2_table == 0 {
            return Ok(None);
        }
        let at = l2_table + index % self.l2_entries() * u64::from(self.l2_entry_bytes());
        match self.locate(entry(at)?) {
            Cluster::Unallocated => Ok(None),
            Cluster::Zeros => Ok(Some(Vec::new())),
            Cluster::At(offset) => read_up_to(file, offset + within, length).map(Some),
            Cluster::Compressed(..) if self.features & NOT_ZLIB != 0 => {
                Err(ErrorKind::Unsupported.into())
            }
            Cluster::Compressed(offset, last_sector) => {
                let packed = read_up_to(file, offset, last_sector + 512 - offset)?;
                let enough = usize::try_from(within + length).unwrap_or_default();
                let start = decompress_to_vec_with_limit(&packed, enough)
                    .unwrap_or_else(|stopped| stopped.output);
                Ok(Some(slice(&start, within, length).unwrap_or(&[]).to_vec()))
            }
        }
    }

    fn locate(&self, entry: u64) -> Cluster {
        if entry & COMPRESSED != 0 {
            let offset_bits = 62 - (self.cluster_bits - 8);
            let offset = entry & ((1 << offset_bits) - 1);
            let further_sectors = (entry & (COMPRESSED - 1)) >> offset_bits;
            return Cluster::Compressed(offset, (offset / 512 + further_sectors) * 512);
        }
        match entry & OFFSET {
            _ if entry & ZEROS != 0 => Cluster::Zeros,
            0 => Cluster::Unallocated,
            offset => Cluster::At(offset),
        }
    }

    fn cluster(&self) -> u64 {
        1 << self.cluster_bits
    }

    fn l2_entry_bytes(&self) -> u8 {
        if self.features & SUBCLUSTERS == 0 {
            8
        } else {
            16
        }
    }

    fn l2_entries(&self) -> u64 {
        self.cluster() / u64::from(self.l2_entry_bytes())
    }
}

/// Fewer bytes where the file ends.
pub fn read_up_to(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(length).map_err(io::Error::other)?];
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

fn entries(table: &[u8], width: usize) -> impl Iterator<Item = (u64, u64)> {
    (0..).zip(table.chunks(width).filter_map(|entry| long(entry, 0)))
}

fn slice(bytes: &[u8], at: u64, length: u64) -> Option<&[u8]> {
    let rest = bytes.get(usize::try_from(at).ok()?..)?;
    rest.get(..usize::try_from(length).ok()?)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn long(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An empty image of 1 MiB with clusters of 512 bytes, and with one byte changed.
    pub fn image(at: usize, byte: u8) -> Vec<u8> {
        let mut image = [MAGIC, &[0; 2044]].concat();
        let header = [
            (7, 3),
            (23, 9),
            (29, 16),
            (39, 32),
            (46, 2),
            (54, 4),
            (103, 104),
        ];
        for (at, byte) in header.into_iter().chain([(at, byte)]) {
            image[at] = byte;
        }
        image
    }

    proptest! {
        #[test]
        fn no_damage_causes_a_panic(
            header in prop::collection::vec((4..112usize, any::<u8>()), 0..3),
            tables in prop::collection::vec(any::<u8>(), 512),
        ) {
            let mut bytes = image(512 + 6, 6);
            bytes[1536..].copy_from_slice(&tables);
            header.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            let file = crate::sys::files::memory_file("image", &bytes).unwrap();
            if let Some(qcow2) = Qcow2::parse(&bytes) {
                prop_assert!(qcow2.references(&file).is_ok());
                prop_assert!(qcow2.is_cut_short(&file, 2048).is_ok());
                let _ = qcow2.read(&file, 4096, 8);
            }
        }
    }
}
