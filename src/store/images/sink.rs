//! Takes a source's bytes in order: vets the header, sums them, and writes them with holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::failures::{cannot, refusal};
use super::header::{Evidence, SECTOR};
use super::image::create_file;
use super::{document, header, layout, qemu_img};
use crate::api::Failure;
use crate::spec::DiskFormat;

const BLOCK: usize = 4096;
/// Bounds the last sync, which cannot be cancelled, and the dirty pages charged to a container.
const SYNC_EVERY: usize = 64 << 20;

pub struct Sink {
    /// The source, for messages.
    pub name: String,
    pub served_as_page: bool,
    /// `None` only checks the sum.
    output: Option<(File, PathBuf)>,
    sha256: Option<(String, Sha256)>,
    head: Vec<u8>,
    length: u64,
    unsynced: usize,
}

impl Sink {
    pub fn new(name: &str, sha256: Option<&str>, output: Option<&Path>) -> Result<Self, Failure> {
        let create = |path: &Path| create_file(path).map(|file| (file, path.to_owned()));
        Ok(Self {
            name: name.to_owned(),
            served_as_page: false,
            output: output.map(create).transpose()?,
            sha256: sha256.map(|wanted| (wanted.to_owned(), Sha256::new())),
            head: Vec::new(),
            length: 0,
            unsynced: 0,
        })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let had = self.head.len();
        self.head.extend(bytes.iter().take(layout::HEAD - had));
        // Nobody should wait for gigabytes that cannot be used.
        if had < SECTOR && self.head.len() >= SECTOR && self.format()? == DiskFormat::Qcow2 {
            qemu_img::require()?;
        }
        if let Some((_, sum)) = &mut self.sha256 {
            sum.update(bytes);
        }
        self.with_file(|file| write_sparse(file, self.length, bytes))?;
        self.length += bytes.len() as u64;
        self.unsynced += bytes.len();
        if self.unsynced >= SYNC_EVERY {
            self.unsynced = 0;
            self.with_file(File::sync_data)?;
        }
        Ok(())
    }

    /// Passes over zeros up to `offset` unseen, unless the header or the sum needs them.
    pub fn skip_zeros_to(&mut self, offset: u64) {
        if self.sha256.is_none() && self.head.len() == layout::HEAD {
            self.length = self.length.max(offset);
        }
    }

    pub fn restart(&mut self) -> Result<(), Failure> {
        if let Some((_, sum)) = &mut self.sha256 {
            *sum = Sha256::new();
        }
        self.head.clear();
        self.length = 0;
        self.with_file(|file| file.set_len(0))
    }

    /// Whether it could be part of an image without [`Self::finish`] or the checks of a qcow2 image
    /// saying so.
    pub fn may_hide_a_cut(&self) -> bool {
        let is_document = document::as_text(&self.head).is_some() && self.vet_raw().is_err();
        match &self.sha256 {
            _ if is_document => false,
            // A wrong sum would be blamed on the spec.
            Some((wanted, sum)) => hex(&sum.clone().finalize()) != *wanted,
            None => self.format() == Ok(DiskFormat::Raw),
        }
    }

    fn vet_raw(&self) -> Result<(), Failure> {
        let evidence = Evidence {
            length: self.length,
            served_as_page: self.served_as_page,
            has_checksum: self.sha256.is_some(),
        };
        header::vet_raw(&self.head, evidence).map_err(|reason| refusal(&self.name, &reason))
    }

    pub fn finish(self) -> Result<DiskFormat, Failure> {
        let format = self.format()?;
        if format == DiskFormat::Raw {
            self.vet_raw()?;
        }
        self.with_file(|file| file.set_len(self.length))?;
        if let Some((wanted, sum)) = self.sha256 {
            let found = hex(&sum.finalize());
            if found != wanted {
                return Err(Failure::bad_input(format!(
                    "the source {} has the sha256 {found}, but the spec says {wanted}; if the \
                     image was updated, take the new sum from its publisher",
                    self.name
                )));
            }
        }
        Ok(format)
    }

    fn format(&self) -> Result<DiskFormat, Failure> {
        header::source_format(&self.head).map_err(|reason| refusal(&self.name, &reason))
    }

    fn with_file(&self, action: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Failure> {
        match &self.output {
            Some((file, path)) => action(file).map_err(|error| cannot("write", path, &error)),
            None => Ok(()),
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Leaves out each block of the file that would get only zeros.
fn write_sparse(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let write = |from: usize, to: usize| file.write_all_at(&bytes[from..to], offset + from as u64);
    let to_boundary = usize::try_from(offset.wrapping_neg() % BLOCK as u64).unwrap_or_default();
    let (first, rest) = bytes.split_at(to_boundary.min(bytes.len()));
    let (mut unwritten, mut at) = (0, 0);
    for block in std::iter::once(first).chain(rest.chunks(BLOCK)) {
        if *block == [0; BLOCK][..block.len()] {
            write(unwritten, at)?;
            unwritten = at + block.len();
        }
        at += block.len();
    }
    write(unwritten, at)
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
            let mut content = vec![0; SECTOR];
            content.extend(runs.iter().flat_map(|&(byte, count)| vec![byte; count]));
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("copy");
            let sum = hex(&Sha256::digest(&content));
            let mut sink = Sink::new("source", Some(&sum), Some(&path)).unwrap();
            for piece in content.chunks(piece) {
                sink.write(piece).unwrap();
            }
            prop_assert_eq!(sink.finish(), Ok(DiskFormat::Raw));
            prop_assert!(std::fs::read(path).unwrap() == content);
        }
    }
}
