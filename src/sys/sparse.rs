//! Reads a file without its zeros, whether or not they are holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::unistd::{Whence, lseek};

pub const PAGE: usize = 4096;
/// Fits a core's cache.
const PIECE: usize = 64 * PAGE;

pub struct Pages<'a> {
    file: &'a File,
    piece: Vec<u8>,
    next: u64,
}

impl<'a> Pages<'a> {
    pub fn of(file: &'a File) -> Self {
        Self {
            file,
            piece: vec![0; PIECE],
            next: 0,
        }
    }

    /// How far it has come.
    pub fn position(&self) -> u64 {
        self.next
    }

    /// Passes on some more pages, each with its offset. Returns whether any may be left.
    pub fn read(&mut self, mut take: impl FnMut(u64, &[u8])) -> io::Result<bool> {
        let start = match lseek(self.file, self.next.cast_signed(), Whence::SeekData) {
            Err(nix::Error::ENXIO) => return Ok(false),
            data => data?.cast_unsigned() / PAGE as u64 * PAGE as u64,
        };
        let left = self.file.metadata()?.len().saturating_sub(start);
        let piece = &mut self.piece[..usize::try_from(left).unwrap_or(PIECE).min(PIECE)];
        self.file.read_exact_at(piece, start)?;
        self.next = start + piece.len() as u64;
        for (offset, page) in (start..).step_by(PAGE).zip(piece.chunks(PAGE)) {
            if page != &[0; PAGE][..page.len()] {
                take(offset, page);
            }
        }
        Ok(piece.len() == PIECE)
    }
}

/// Into an empty file.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    let (mut pages, mut written) = (Pages::of(from), Ok(()));
    while pages.read(|offset, page| {
        if written.is_ok() {
            written = to.write_all_at(page, offset);
        }
    })? && written.is_ok()
    {}
    written.and_then(|()| to.set_len(from.metadata()?.len()))
}

/// All but its holes.
pub fn bytes_in_use(file: &File) -> u64 {
    file.metadata()
        .map_or(0, |about| about.len().min(about.blocks() * 512))
}
