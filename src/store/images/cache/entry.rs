//! One file of the cache: a download as it was served, then a label, then the label's length.
//!
//! It gets its name in one step, and is never changed. It is not synced, as every use checks it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::api::Failure;
use crate::store::images::content::write_sparse;
use crate::store::images::edition::Edition;
use crate::store::images::image::create_file;
use crate::store::images::job::Meter;
use crate::store::images::qcow2::read_up_to;
use crate::store::images::room;
use crate::store::images::staging::Staging;
use crate::store::versioned;
use crate::sys::files::begin_writeback;

const PIECE: usize = 256 << 10;
const LOOK_AT_ROOM_EVERY: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Label {
    length: u64,
    crc32: u32,
    edition: Edition,
}

/// It stays readable when the cache is emptied.
pub struct Entry {
    file: File,
    label: Label,
}

impl Entry {
    pub fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let label_end = file.metadata().ok()?.len().checked_sub(2)?;
        let size = u16::from_le_bytes(*read_up_to(&file, label_end, 2).ok()?.first_chunk()?);
        let length = label_end.checked_sub(size.into())?;
        let label: Label = versioned::decode(&read_up_to(&file, length, size.into()).ok()?).ok()?;
        (label.length == length).then_some(Self { file, label })
    }

    pub fn edition(&self) -> &Edition {
        &self.label.edition
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        let inode = |entry: &Self| entry.file.metadata().map(|about| about.ino()).ok();
        inode(self) == inode(other)
    }

    /// Damage counts as bad input, and shows at the latest after the last piece.
    pub fn read(
        &self,
        mut meter: Meter,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let _ = self.file.set_modified(SystemTime::now());
        let (mut buffer, mut sum) = (vec![0; PIECE], crc32fast::Hasher::new());
        let total = self.label.length;
        for at in (0..total).step_by(PIECE) {
            meter.tick(at, Some(total))?;
            let piece = &mut buffer[..usize::try_from(total - at).unwrap_or(PIECE).min(PIECE)];
            let read = self.file.read_exact_at(piece, at);
            read.map_err(|error| Failure::bad_input(error.to_string()))?;
            sum.update(piece);
            take(piece)?;
        }
        match sum.finalize() == self.label.crc32 {
            true => Ok(()),
            false => Err(Failure::bad_input("it has changed since it was stored")),
        }
    }
}

/// An entry in the making. Whatever goes wrong with it ends the draft, and never the download.
pub struct Draft {
    file: File,
    staging: Staging,
    edition: Edition,
    has_checksum: bool,
    sum: crc32fast::Hasher,
    length: u64,
    written: u64,
}

impl Draft {
    pub(super) fn new(staging: Staging, has_checksum: bool) -> Result<Self, Failure> {
        Ok(Self {
            file: create_file(&staging.draft())?,
            staging,
            edition: Edition::default(),
            has_checksum,
            sum: crc32fast::Hasher::new(),
            length: 0,
            written: 0,
        })
    }

    /// For the answer whose bytes follow.
    pub fn of_edition(self, edition: Edition) -> Option<Self> {
        if !self.has_checksum && !edition.is_telling() {
            tracing::info!(
                "the download is not cached, as its server does not tell when it changes; a \
                 `sha256` or `sha512` would"
            );
            return None;
        }
        Some(Self { edition, ..self })
    }

    pub fn write(mut self, bytes: &[u8]) -> Option<Self> {
        let before = self.written;
        self.written += or_give_up(write_sparse(&self.file, self.length, bytes))?;
        self.length += bytes.len() as u64;
        self.sum.update(bytes);
        if before / LOOK_AT_ROOM_EVERY < self.written / LOOK_AT_ROOM_EVERY {
            begin_writeback(&self.file);
            or_give_up(self.check_room())?;
        }
        Some(self)
    }

    pub fn restart(mut self) -> Option<Self> {
        or_give_up(self.file.set_len(0))?;
        (self.length, self.written) = (0, 0);
        self.sum.reset();
        Some(self)
    }

    pub fn keep(self) {
        or_give_up(self.check_room().and_then(|()| self.publish()));
    }

    /// Guests may need the rest of the volume, so an entry leaves at least as much as it takes.
    fn check_room(&self) -> io::Result<()> {
        match room::free(&self.staging.draft()) {
            Some((free, _)) if free < self.written => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        }
    }

    fn publish(&self) -> io::Result<()> {
        let mut label = versioned::encode(&Label {
            length: self.length,
            crc32: self.sum.clone().finalize(),
            edition: self.edition.clone(),
        })?;
        let size = u16::try_from(label.len()).map_err(io::Error::other)?;
        label.extend(size.to_le_bytes());
        self.file.write_all_at(&label, self.length)?;
        // By now the name may be that of another runner's draft.
        if self.file.metadata()?.nlink() == 0 {
            return Err(io::Error::other("the cache was emptied meanwhile"));
        }
        fs::rename(self.staging.draft(), self.staging.target())
    }
}

fn or_give_up<T>(result: io::Result<T>) -> Option<T> {
    let warn = |error: &io::Error| tracing::warn!("the download is not cached: {error}");
    result.inspect_err(warn).ok()
}
