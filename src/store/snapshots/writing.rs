//! Writes a snapshot's folder.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::manifest::{MANIFEST_FILE, Manifest};
use super::{digest, identity};
use crate::api::Failure;
use crate::store::images::{Job, Meter};
use crate::store::versioned;
use crate::sys::files::{begin_writeback, make_directory, sync_parent, write_atomically};
use crate::sys::runtime::within;

const REMOVAL_PATIENCE: Duration = Duration::from_secs(5);

/// What it has made is removed when it is dropped, unless it is closed.
pub struct Draft {
    /// Without links.
    pub folder: PathBuf,
    pub manifest: Manifest,
    is_new: bool,
    names: Vec<String>,
    is_closed: bool,
}

impl Draft {
    /// The folder may be there already, if it is empty.
    pub fn create(folder: &Path) -> Result<Self, Failure> {
        let shown = folder.display();
        let failed = |error: io::Error| {
            Failure::failed(format!(
                "cannot make {shown}: {error}; choose another folder"
            ))
        };
        let is_new = make_directory(folder, 0o700).map_err(failed)?;
        if fs::read_dir(folder).map_err(failed)?.next().is_some() {
            return Err(Failure::failed(format!(
                "{shown} is not empty, and a snapshot overwrites nothing; choose a new folder"
            )));
        }
        let mut draft = Self {
            folder: folder.canonicalize().map_err(failed)?,
            manifest: Manifest {
                id: versioned::new_id(),
                time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                ..Manifest::default()
            },
            is_new,
            names: Vec::new(),
            is_closed: true,
        };
        if draft.folder.to_str().is_none() {
            return Err(Failure::bad_input(format!(
                "`{shown}` is not a path in UTF-8; rename it"
            )));
        }
        // Of two commands for one folder, only one gets past this.
        fs::create_dir(folder.join(identity::FOLDER)).map_err(failed)?;
        draft.is_closed = false;
        // Refused only by file systems that have no modes.
        let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
        Ok(draft)
    }

    /// The way from this folder to another that has no links.
    pub fn way_to(&self, other: &Path) -> PathBuf {
        let pairs = self.folder.components().zip(other.components());
        let shared = pairs.take_while(|(own, other)| own == other).count();
        let up = self
            .folder
            .components()
            .skip(shared)
            .map(|_| Component::ParentDir);
        up.chain(other.components().skip(shared)).collect()
    }

    pub fn unwritable(&self, error: &io::Error) -> Failure {
        let folder = self.folder.display();
        Failure::failed(format!(
            "cannot write to {folder}: {error}; make room there, or choose another folder"
        ))
    }

    /// Returns the path of a file that the caller is to make.
    pub fn reserve(&mut self, name: &str) -> PathBuf {
        self.names.push(name.to_owned());
        self.folder.join(name)
    }

    pub fn add(&mut self, name: &str) -> Result<File, Failure> {
        let mut options = File::options();
        let file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.reserve(name));
        file.map_err(|error| self.unwritable(&error))
    }

    pub fn write(&mut self, name: &str, content: &[u8]) -> Result<(), Failure> {
        (self.add(name)?.write_all(content)).map_err(|error| self.unwritable(&error))
    }

    /// Once all else is on the storage, it writes the manifest.
    pub fn close(mut self, job: &Job) -> Result<Manifest, Failure> {
        let open = |name: &String| File::open(self.folder.join(name));
        let files = self.names.iter().map(open).collect::<io::Result<Vec<_>>>();
        let files = files.map_err(|error| self.unwritable(&error))?;
        let total = files
            .iter()
            .filter_map(|it| it.metadata().ok())
            .map(|it| it.len())
            .sum();
        let (mut meter, mut done) = (Meter::quiet(job, "verify", "finishing".into()), 0);
        let mut finish = |file: &File| {
            std::thread::scope(|scope| {
                let writer =
                    std::thread::Builder::new().spawn_scoped(scope, || begin_writeback(file));
                let digest = digest::of(file, |at| meter.tick(done + at, Some(total)).is_ok());
                drop(writer);
                done += digest.as_ref().map_or(0, |it| it.length);
                digest.and_then(|digest| file.sync_all().map(|()| digest))
            })
        };
        let digests = files
            .iter()
            .map(&mut finish)
            .collect::<io::Result<Vec<_>>>();
        job.go_on()?;
        let digests = digests.map_err(|error| self.unwritable(&error))?;
        self.manifest.files = self.names.iter().cloned().zip(digests).collect();
        let path = self.reserve(MANIFEST_FILE);
        let publish = || {
            File::open(self.folder.join(identity::FOLDER))?.sync_all()?;
            sync_parent(&path)?;
            write_atomically(&path, &versioned::encode_readably(&self.manifest)?)?;
            sync_parent(&self.folder)
        };
        publish().map_err(|error| self.unwritable(&error))?;
        self.is_closed = true;
        Ok(self.manifest.clone())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.is_closed {
            return;
        }
        let (folder, names, is_new) = (self.folder.clone(), self.names.clone(), self.is_new);
        // Its storage may be why it has failed.
        let _ = within(REMOVAL_PATIENCE, move || {
            names
                .iter()
                .rev()
                .for_each(|name| _ = fs::remove_file(folder.join(name)));
            fs::remove_dir(folder.join(identity::FOLDER))?;
            if is_new {
                fs::remove_dir(folder)
            } else {
                Ok(())
            }
        });
    }
}
