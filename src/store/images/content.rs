//! Takes an image's bytes in order, once they are unpacked: vets the header, and writes with holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::failures::{cannot, refusal};
use super::header::{Format, SECTOR};
use super::image::create_file;
use super::{header, layout, qemu_img};
use crate::api::Failure;
use crate::spec::DiskFormat;
use crate::sys::files::begin_writeback;

const BLOCK: usize = 4096;
/// So that the storage works while the next bytes are unpacked.
const WRITE_BACK_EVERY: u64 = 4 << 20;
/// Bounds the last sync, which cannot be cancelled, and the dirty pages charged to a container.
const SYNC_EVERY: u64 = 64 << 20;

pub struct Content {
    name: String,
    /// `None` writes nothing.
    output: Option<(File, PathBuf)>,
    /// In this format the file becomes the disk. Any other is gone again before it is worth a sync.
    pub lasting_format: Option<DiskFormat>,
    pub is_synced: bool,
    pub head: Vec<u8>,
    pub length: u64,
    written: u64,
}

impl Content {
    pub fn new(name: &str, output: Option<&Path>) -> Result<Self, Failure> {
        let create = |path: &Path| create_file(path).map(|file| (file, path.to_owned()));
        Ok(Self {
            name: name.to_owned(),
            output: output.map(create).transpose()?,
            lasting_format: None,
            is_synced: false,
            head: Vec::new(),
            length: 0,
            written: 0,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let had = self.head.len();
        self.head.extend(bytes.iter().take(layout::HEAD - had));
        // Nobody should wait for gigabytes that cannot be used.
        if had < SECTOR && self.head.len() >= SECTOR {
            let format = self.format()?;
            self.is_synced |= Some(format) == self.lasting_format.map(Format::Disk);
            if format != Format::RAW {
                qemu_img::require()?;
            }
        }
        let before = self.written;
        self.written += self.with_file(|file| write_sparse(file, self.length, bytes))?;
        self.length += bytes.len() as u64;
        let is_due = |every: u64| self.is_synced && before / every < self.written / every;
        self.with_file(|file| {
            if is_due(SYNC_EVERY) {
                file.sync_data()?;
            } else if is_due(WRITE_BACK_EVERY) {
                begin_writeback(file);
            }
            Ok(())
        })
    }

    pub fn restart(&mut self) -> Result<(), Failure> {
        self.head.clear();
        self.length = 0;
        self.with_file(|file| file.set_len(0))
    }

    /// Gives the file the zeros at its end.
    pub fn finish(&self) -> Result<(), Failure> {
        self.with_file(|file| file.set_len(self.length))
    }

    /// As far as the head tells.
    pub fn format(&self) -> Result<Format, Failure> {
        header::source_format(&self.head).map_err(|reason| refusal(&self.name, &reason))
    }

    fn with_file<T: Default>(
        &self,
        action: impl FnOnce(&File) -> io::Result<T>,
    ) -> Result<T, Failure> {
        match &self.output {
            Some((file, path)) => action(file).map_err(|error| cannot("write", path, &error)),
            None => Ok(T::default()),
        }
    }
}

/// Leaves out each block of the file that would get only zeros. Returns how much it wrote.
pub fn write_sparse(file: &File, offset: u64, bytes: &[u8]) -> io::Result<u64> {
    static ZEROS: [u8; BLOCK] = [0; BLOCK];
    let write = |from: usize, to: usize| {
        let written = file.write_all_at(&bytes[from..to], offset + from as u64);
        written.map(|()| (to - from) as u64)
    };
    let to_boundary = usize::try_from(offset.wrapping_neg() % BLOCK as u64).unwrap_or_default();
    let (first, rest) = bytes.split_at(to_boundary.min(bytes.len()));
    let (mut unwritten, mut at, mut count) = (0, 0, 0);
    for block in std::iter::once(first).chain(rest.chunks(BLOCK)) {
        if *block == ZEROS[..block.len()] {
            count += write(unwritten, at)?;
            unwritten = at + block.len();
        }
        at += block.len();
    }
    Ok(count + write(unwritten, at)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn any_runs_of_zeros_in_any_pieces_read_back(
            runs in prop::collection::vec((0..2u8, 1..3 * BLOCK), 1..8),
            piece in 100..5 * BLOCK,
        ) {
            let mut bytes = vec![0; SECTOR];
            bytes.extend(runs.iter().flat_map(|&(byte, count)| vec![byte; count]));
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("copy");
            let mut content = Content::new("source", Some(&path)).unwrap();
            for piece in bytes.chunks(piece) {
                content.write(piece).unwrap();
            }
            content.finish().unwrap();
            prop_assert!(std::fs::read(path).unwrap() == bytes);
        }
    }
}
