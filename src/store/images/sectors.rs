//! Finds a partition table that the guest would look for in the wrong place.

use super::image::Image;
use super::layout::GPT_MAGIC;
use super::qcow2::read_up_to;
use crate::spec::{Disk, SectorSize};

pub fn warning(disk: &Disk, image: &Image, backing_files: &[Image]) -> Option<String> {
    let has_gpt = |sector: &SectorSize| {
        let layers = [image].into_iter().chain(backing_files);
        read(layers, sector.bytes().into()).is_some_and(|bytes| bytes == GPT_MAGIC)
    };
    let mut others = SectorSize::ALL
        .into_iter()
        .filter(|it| *it != disk.sector_size);
    let made_for = others
        .find(has_gpt)
        .filter(|_| !has_gpt(&disk.sector_size))?;
    let (made_for, given) = (made_for.bytes(), disk.sector_size.bytes());
    Some(format!(
        "its GPT is made for sectors of {made_for} bytes, but the guest gets sectors of {given} \
         and will find no partition; set `sectorSize: {made_for}`"
    ))
}

fn read<'a>(layers: impl Iterator<Item = &'a Image>, place: u64) -> Option<Vec<u8>> {
    let length = GPT_MAGIC.len() as u64;
    let mut answers = layers.map(|image| match image.qcow2() {
        Some(qcow2) => qcow2.read(&image.file, place, length),
        None => read_up_to(&image.file, place, length).map(Some),
    });
    answers.find_map(Result::transpose)?.ok()
}
