//! What a raw disk's first bytes say about its sectors and its length.

use crate::spec::SectorSize;

/// Reaches past the entries of a GPT and the first descriptor of a CD image.
pub const HEAD: usize = 36 << 10;
pub const GPT_MAGIC: &[u8] = b"EFI PART";

/// Up to the end of the last partition, or of a CD image's volume.
pub fn least_length(head: &[u8]) -> u64 {
    let gpt = SectorSize::ALL.map(|sector| gpt_end(head, sector.bytes().into()));
    // A disk may hold a table for either size, or what is left of an earlier one.
    let partitions = gpt.into_iter().flatten().min().or_else(|| mbr_end(head));
    partitions.or_else(|| iso_length(head)).unwrap_or(0)
}

pub fn has_boot_sector(head: &[u8]) -> bool {
    head.get(510..512) == Some(b"\x55\xaa")
}

pub fn iso_length(head: &[u8]) -> Option<u64> {
    let volume = head
        .get(32 << 10..)
        .filter(|it| it.get(1..6) == Some(b"CD001"))?;
    let is_primary = volume.first() == Some(&1);
    Some(if is_primary {
        word(volume, 80)? * 2048
    } else {
        0
    })
}

fn gpt_end(head: &[u8], sector: u64) -> Option<u64> {
    let from = |block: u64| head.get(usize::try_from(block.checked_mul(sector)?).ok()?..);
    let header = from(1).filter(|header| header.starts_with(GPT_MAGIC))?;
    let [count, width] = [80, 84].map(|at| usize::try_from(word(header, at)?).ok());
    let entries = from(long(header, 72)?)?.chunks_exact(width.filter(|it| *it >= 128)?);
    let used = entries.take(count?).filter(|it| it[..16] != [0; 16]);
    let last_block = used.filter_map(|entry| long(entry, 40)).max()?;
    Some(last_block.saturating_add(1).saturating_mul(sector))
}

fn mbr_end(head: &[u8]) -> Option<u64> {
    const PROTECTS_GPT: u8 = 0xee;
    let entries = head.get(446..510)?.chunks_exact(16);
    // A file system's boot sector has code in this place.
    if !has_boot_sector(head) || entries.clone().any(|entry| entry[0] & 0x7f != 0) {
        return None;
    }
    let used = entries.filter(|entry| ![0, PROTECTS_GPT].contains(&entry[4]));
    let ends = used.filter_map(|entry| Some((word(entry, 8)? + word(entry, 12)?) * 512));
    ends.max()
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

fn long(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}
