//! Writes a saved state. All of it blocks.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use uuid::Uuid;

use super::layout::{self, Description, PIECE};
use crate::host::Settings;
use crate::machine::carried::Carried;
use crate::machine::record::Saved;
use crate::spec::Bytes;
use crate::store::{marks, versioned};
use crate::sys::files::{begin_writeback, make_directory, sync_parent};

/// For the devices, and so that the TPM and the record can still be written.
const HEADROOM: u64 = 32 << 20;
/// So much is handed to the storage at a time, which leaves the last sync little to do.
const BATCH: u64 = 16 << 20;

/// Its files are removed when it is dropped, unless they are kept.
pub struct Draft {
    id: String,
    name: String,
    folder: PathBuf,
    stream: File,
    length: u64,
    checksum: crc32fast::Hasher,
    is_kept: bool,
}

fn create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600).open(path)
}

fn unwritable(folder: &Path, error: &io::Error) -> String {
    format!(
        "cannot write to {}: {error}; make room there, or choose another --save-dir",
        folder.display()
    )
}

impl Draft {
    /// `memory` is how much of the guest's RAM may be in use.
    pub fn create(folder: &Path, vm: &str, uuid: Uuid, memory: u64) -> Result<Self, String> {
        let volume = folder.ancestors().find_map(|path| statvfs(path).ok());
        // Some file systems count nothing.
        let free = (volume.filter(|it| it.blocks() > 0))
            .map(|it| it.blocks_available().saturating_mul(it.fragment_size()));
        if let Some(free) = free.filter(|free| *free < memory + HEADROOM) {
            let rounded = |bytes: u64| Bytes(bytes / Bytes::MIB * Bytes::MIB);
            return Err(format!(
                "there is no room for the state in {}: it may take {}, and {} is free; make room \
                 there, or choose another --save-dir",
                folder.display(),
                rounded(memory + HEADROOM),
                rounded(free)
            ));
        }
        let id = versioned::new_id();
        let name = layout::prefix(vm, uuid) + &id;
        let [stream, _] = layout::files(folder, &name);
        let open = || {
            if make_directory(folder, 0o700)? {
                sync_parent(folder)?;
            }
            create(&stream)
        };
        Ok(Self {
            stream: open().map_err(|error| unwritable(folder, &error))?,
            id,
            name,
            folder: folder.to_owned(),
            length: 0,
            checksum: crc32fast::Hasher::new(),
            is_kept: false,
        })
    }

    /// Until the stream ends. Only QEMU knows whether it is whole then.
    pub fn fill(&mut self, mut from: impl Read) -> Result<(), String> {
        let (mut piece, mut passed_on) = (vec![0; PIECE], 0);
        loop {
            // Anything but its true end would leave a state that is cut short.
            let length = match from.read(&mut piece) {
                Ok(0) => break,
                Ok(length) => length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(format!("cannot read QEMU's stream: {error}")),
            };
            self.checksum.update(&piece[..length]);
            self.length += length as u64;
            let written = self.stream.write_all(&piece[..length]);
            written.map_err(|error| unwritable(&self.folder, &error))?;
            if self.length - passed_on >= BATCH {
                begin_writeback(&self.stream);
                passed_on = self.length;
            }
        }
        (self.stream.sync_all()).map_err(|error| unwritable(&self.folder, &error))
    }

    /// Once QEMU has flushed the disks. Returns what the record is to say.
    pub fn describe(&self, machine: &Carried, settings: &Settings) -> Result<Saved, String> {
        let description = Description {
            length: self.length,
            checksum: self.checksum.clone().finalize(),
            variables: layout::variables(&settings.data_dir),
            marks: marks::take_all(machine, &settings.node())?,
            arguments: settings.extras.arguments.clone(),
            machine: machine.clone(),
        };
        let [_, path] = layout::files(&self.folder, &self.name);
        let write = || {
            let (json, mut file) = (
                versioned::encode_with(machine, &description)?,
                create(&path)?,
            );
            file.write_all(&json)?;
            file.sync_all()?;
            sync_parent(&path).map(|()| crc32fast::hash(&json))
        };
        let inside = self.folder.strip_prefix(&settings.data_dir);
        Ok(Saved {
            checksum: write().map_err(|error| unwritable(&self.folder, &error))?,
            id: self.id.clone(),
            folder: inside.unwrap_or(&self.folder).to_owned(),
            name: self.name.clone(),
        })
    }

    /// Returns the stream's place and length.
    pub fn keep(mut self) -> (PathBuf, u64) {
        self.is_kept = true;
        let [stream, _] = layout::files(&self.folder, &self.name);
        (stream, self.length)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_kept {
            let files = layout::files(&self.folder, &self.name);
            files.iter().for_each(|file| _ = fs::remove_file(file));
        }
    }
}
