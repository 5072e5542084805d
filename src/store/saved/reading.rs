//! Finds and checks a saved state. All of it blocks, and nothing is written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::layout::{self, Description, PIECE};
use crate::host::Settings;
use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::machine::firmware::VARIABLES_FILE;
use crate::machine::record::Saved;
use crate::store::marks::Marks;
use crate::store::versioned;

pub struct State {
    pub files: [PathBuf; 2],
    stream: File,
    length: u64,
    checksum: u32,
}

/// What the description says of the guest.
pub struct Contents {
    pub machine: Carried,
    pub marks: BTreeMap<DeviceId, Marks>,
    pub arguments: Vec<String>,
}

impl State {
    /// Where the record says, or else in `--save-dir`, to which it may have been moved.
    pub fn find(saved: &Saved, settings: &Settings) -> [PathBuf; 2] {
        let name = saved.name.replace('/', "");
        let folders = [&settings.data_dir.join(&saved.folder), &settings.save_dir];
        let [recorded, given] = folders.map(|folder| layout::files(folder, &name));
        match !recorded[0].exists() && given[0].exists() {
            true => given,
            false => recorded,
        }
    }

    /// It checks all but the stream's content and the disks.
    pub fn open(saved: &Saved, settings: &Settings) -> Result<(Self, Contents), String> {
        let files = Self::find(saved, settings);
        let [stream, description] = files.each_ref().map(|path| path.display());
        let missing = |file| {
            format!("{file} is missing; mount its volume, or name its folder with --save-dir")
        };
        let json = versioned::read(&files[1], settings.account.as_ref())
            .map_err(|why| format!("cannot use {description}: {why}"))?
            .ok_or_else(|| missing(&description))?;
        let read: Description = versioned::decode_with_machine(&json)
            .map_err(|why| format!("cannot use {description}: {why}"))?;
        if crc32fast::hash(&json) != saved.checksum {
            return Err(format!(
                "{description} is damaged: it does not match its checksum"
            ));
        }
        let opened = File::open(&files[0]).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, opened) = opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => missing(&stream),
            _ => format!("cannot read {stream}: {error}"),
        })?;
        if length != read.length {
            return Err(format!(
                "{stream} is damaged: it has {length} bytes, and had {}",
                read.length
            ));
        }
        if layout::variables(&settings.data_dir) != read.variables {
            return Err(format!(
                "{VARIABLES_FILE} has changed since the guest was saved"
            ));
        }
        let contents = Contents {
            machine: read.machine,
            marks: read.marks,
            arguments: read.arguments,
        };
        let state = Self {
            files,
            stream: opened,
            length,
            checksum: read.checksum,
        };
        Ok((state, contents))
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// The very file that is verified.
    pub fn for_qemu(&self) -> Result<OwnedFd, String> {
        let copy = self.stream.try_clone().map(OwnedFd::from);
        copy.map_err(|error| format!("cannot pass on {}: {error}", self.files[0].display()))
    }

    /// How far QEMU has read, whose descriptor shares our position.
    pub fn loaded(&self) -> u64 {
        (&self.stream).stream_position().unwrap_or_default()
    }

    /// Tells `go_on` how far it is, which may call it off.
    pub fn verify(&self, mut go_on: impl FnMut(u64) -> bool) -> Result<(), String> {
        let stream = self.files[0].display();
        let unreadable = |error: io::Error| format!("cannot read {stream}: {error}");
        let (mut piece, mut checksum, mut done) = (vec![0; PIECE], crc32fast::Hasher::new(), 0);
        while let length @ 1.. = self.stream.read_at(&mut piece, done).map_err(unreadable)? {
            checksum.update(&piece[..length]);
            done += length as u64;
            if !go_on(done) {
                return Err("it was called off".into());
            }
        }
        match checksum.finalize() == self.checksum {
            true => Ok(()),
            false => Err(format!(
                "{stream} is damaged: it does not match its checksum"
            )),
        }
    }
}
