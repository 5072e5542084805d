//! Opens a snapshot and its bases. It may be someone else's, so every name in it is either fixed or
//! checked before anything is opened by it, and no link is followed.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use super::manifest::{
    DEVICES_FILE, HARDWARE_FILE, Hardware, Image, MANIFEST_FILE, Manifest, RAM_FILE, SPEC_FILE,
    image_file,
};
use super::{digest, identity};
use crate::api::Failure;
use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::store::images::{self, Job, Meter};
use crate::store::lock::LOCK_FILE;
use crate::store::versioned;
use crate::text::printable;

/// Of those that are read whole.
const LARGEST_FILE: u64 = 32 << 20;
/// QEMU joins the ways to all bases into one path, which has 4096 bytes at most.
const LONGEST_PATH: usize = 3500;

pub struct Snapshot {
    /// Without links.
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub base: Option<Box<Snapshot>>,
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

fn open_plain(path: &Path) -> io::Result<File> {
    // Before it is opened, which can have an effect on a device.
    if !path.symlink_metadata()?.is_file() {
        return Err(io::Error::other("it is a link, or no regular file"));
    }
    let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
    File::options().read(true).custom_flags(flags).open(path)
}

fn read_plain(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    open_plain(path)?
        .take(LARGEST_FILE)
        .read_to_end(&mut content)?;
    Ok(content)
}

impl Snapshot {
    /// It checks all but the content of the files.
    pub fn open(folder: &Path) -> Result<Self, Failure> {
        let mut chain = vec![Self::open_alone(folder)?];
        let mut length = chain[0].folder.as_os_str().len();
        while let Some((last, base)) = chain
            .last()
            .and_then(|it| Some((it, it.manifest.base.as_ref()?)))
        {
            length += base.folder.as_os_str().len() + 1;
            // QEMU would take a name with a colon for that of a protocol.
            if base.folder.components().next() != Some(Component::ParentDir) || length > 4096 {
                return Err(last.damaged(MANIFEST_FILE, "its base has no usable path"));
            }
            let place = last.folder.join(&base.folder);
            let lacking = |why: &str| {
                let (own, place) = (shown(&last.folder), shown(&place));
                Failure::host(format!(
                    "{own} has only the changes since its base, which must be at {place}: {why}"
                ))
            };
            let found = Self::open_alone(&place).map_err(|it| lacking(&it.message))?;
            if found.manifest.id != base.id {
                return Err(lacking("that is another snapshot; put the right one there"));
            }
            chain.push(found);
        }
        let mut below = None;
        for mut snapshot in chain.into_iter().rev() {
            snapshot.base = below;
            (snapshot.manifest.disks.iter()).try_for_each(|it| snapshot.check_image(it))?;
            below = Some(Box::new(snapshot));
        }
        below
            .map(|it| *it)
            .ok_or_else(|| Failure::host("there is no snapshot"))
    }

    fn open_alone(folder: &Path) -> Result<Self, Failure> {
        let name = shown(folder);
        let folder = folder.canonicalize().map_err(|error| {
            Failure::host(format!(
                "cannot open the snapshot {name}: {error}; put it there, or correct the path"
            ))
        })?;
        let path = folder.join(MANIFEST_FILE);
        let json = read_plain(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Failure::host(format!(
                "{name} has no {MANIFEST_FILE}, so it is an incomplete snapshot or none at all; use another"
            )),
            _ => Failure::host(format!("cannot read {}: {error}", shown(&path))),
        })?;
        let manifest = versioned::decode(&json).map_err(|why| unusable(&path, &why))?;
        if folder.to_str().is_none() {
            return Err(unusable(&path, "its path is not in UTF-8; rename it"));
        }
        let snapshot = Self {
            folder,
            manifest,
            base: None,
        };
        snapshot.check_names().map(|()| snapshot)
    }

    pub fn damaged(&self, name: &str, why: impl Display) -> Failure {
        Failure::host(format!(
            "the snapshot is damaged: {}: {why}; use another copy of it, or another snapshot",
            shown(&self.folder.join(name))
        ))
    }

    fn check_names(&self) -> Result<(), Failure> {
        let Manifest {
            files,
            disks,
            memory,
            ..
        } = &self.manifest;
        let mut needed = Vec::from_iter((0..disks.len()).map(image_file));
        if !needed.iter().eq(disks.iter().map(|it| &it.file)) {
            return Err(self.damaged(MANIFEST_FILE, "an image has a name that is not ours"));
        }
        needed.extend([HARDWARE_FILE, SPEC_FILE].map(String::from));
        needed.extend(
            [RAM_FILE, DEVICES_FILE]
                .into_iter()
                .filter(|_| *memory)
                .map(String::from),
        );
        let in_folder = |name| format!("{}/{name}", identity::FOLDER);
        let optional = identity::KEPT.map(in_folder);
        let is_unknown = |name: &String| !needed.contains(name) && !optional.contains(name);
        if files.keys().any(is_unknown) || needed.iter().any(|it| !files.contains_key(it)) {
            return Err(self.damaged(MANIFEST_FILE, "it lists other files than a snapshot has"));
        }
        if self.folder.join(identity::FOLDER).is_symlink() {
            return Err(self.damaged(identity::FOLDER, "it is a link"));
        }
        // A copy would take it for the VM's.
        let is_stray = |name: &String| {
            !files.contains_key(name) && self.folder.join(name).symlink_metadata().is_ok()
        };
        if let Some(name) = identity::all_names()
            .chain([LOCK_FILE])
            .map(in_folder)
            .find(is_stray)
        {
            return Err(self.damaged(&name, "it is not part of the snapshot"));
        }
        for (name, digest) in files {
            let about = self
                .file(name)?
                .metadata()
                .map_err(|it| self.damaged(name, it))?;
            if about.len() != digest.length {
                let why = format!("it has {} bytes, and had {}", about.len(), digest.length);
                return Err(self.damaged(name, why));
            }
        }
        Ok(())
    }

    /// It must be backed by just what the manifest says, and name no other file.
    fn check_image(&self, image: &Image) -> Result<(), Failure> {
        let damaged = |why: &str| self.damaged(&image.file, why);
        let way = self.manifest.base.as_ref().zip(image.base_file.as_ref());
        let backing = way.map(|(base, file)| base.folder.join(file));
        if image.base_file.is_some() && self.below(image).is_none() {
            return Err(damaged("its base lacks the image that backs it"));
        }
        images::check_confined(&self.file(&image.file)?, image.size, backing.as_deref())
            .map_err(damaged)
    }

    fn below(&self, image: &Image) -> Option<(&Self, &Image)> {
        let base = self.base.as_deref()?;
        let mut images = base.manifest.disks.iter();
        Some((
            base,
            images.find(|it| Some(&it.file) == image.base_file.as_ref())?,
        ))
    }

    /// Itself, and then its bases.
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.base.as_deref())
    }

    /// Whether one more, at the end of this way, could be opened.
    pub fn has_room_above(&self, folder: &Path, way: &Path) -> bool {
        let ways = self
            .chain()
            .filter_map(|it| Some(it.manifest.base.as_ref()?.folder.as_path()));
        let lengths = ways.chain([folder, way]).map(|it| it.as_os_str().len() + 1);
        lengths.sum::<usize>() <= LONGEST_PATH
    }

    pub fn file(&self, name: &str) -> Result<File, Failure> {
        let path = self.folder.join(name);
        open_plain(&path).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::host(format!(
                "cannot read {}: {error}; give this user access to it",
                shown(&path)
            )),
            _ => self.damaged(name, error),
        })
    }

    /// Tells `go_on` how far it is.
    pub fn verify_file(&self, name: &str, go_on: impl FnMut(u64) -> bool) -> Result<(), Failure> {
        let found = digest::of(&self.file(name)?, go_on).map_err(|it| self.damaged(name, it))?;
        match self.manifest.files.get(name) == Some(&found) {
            true => Ok(()),
            false => Err(self.damaged(name, "it does not match its checksum")),
        }
    }

    /// Reads all of its own files, and those of its bases that it needs.
    pub fn verify(&self, job: &Job) -> Result<(), Failure> {
        let mut files = Vec::from_iter(self.manifest.files.keys().map(|name| (self, name)));
        for image in &self.manifest.disks {
            let below = std::iter::successors(self.below(image), |(base, it)| base.below(it));
            files.extend(below.map(|(base, it)| (base, &it.file)));
        }
        let length = |(owner, name): &(&Self, &String)| {
            owner.manifest.files.get(*name).map_or(0, |it| it.length)
        };
        let (total, mut done) = (files.iter().map(length).sum(), 0);
        let mut meter = Meter::quiet(job, "verify", "checking the snapshot".into());
        for file in &files {
            let verified = file
                .0
                .verify_file(file.1, |at| meter.tick(done + at, Some(total)).is_ok());
            job.go_on().and(verified)?;
            done += length(file);
        }
        Ok(())
    }

    /// For a small file.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, Failure> {
        self.verify_file(name, |_| true)?;
        read_plain(&self.folder.join(name)).map_err(|it| self.damaged(name, it))
    }

    /// By their names in a data directory.
    pub fn identity(&self) -> Result<BTreeMap<&'static str, Vec<u8>>, Failure> {
        let paths = identity::KEPT.map(|name| (name, format!("{}/{name}", identity::FOLDER)));
        let present = paths
            .into_iter()
            .filter(|(_, path)| self.manifest.files.contains_key(path));
        present
            .map(|(name, path)| Ok((name, self.read(&path)?)))
            .collect()
    }

    /// It has an image for each writable disk, and no other.
    pub fn hardware(&self) -> Result<Hardware<Carried>, Failure> {
        let damaged = |why: String| self.damaged(HARDWARE_FILE, printable(why.as_bytes()));
        // It matches its checksum, so it may well be a sound one of a later release.
        let path = self.folder.join(HARDWARE_FILE);
        let mut hardware: Hardware<Carried> =
            versioned::decode_with_machine(&self.read(HARDWARE_FILE)?)
                .map_err(|why| unusable(&path, &why))?;
        hardware.machine = hardware.machine.vetted().map_err(damaged)?;
        let ids = hardware.machine.writable_disks().map(|it| &it.id);
        match ids.eq(self.manifest.disks.iter().map(|it| &it.id))
            && self.images().len() == self.manifest.disks.len()
        {
            true => Ok(hardware),
            false => Err(damaged(format!("it has other disks than {MANIFEST_FILE}"))),
        }
    }

    pub fn images(&self) -> BTreeMap<DeviceId, PathBuf> {
        let path = |it: &Image| (it.id.clone(), self.folder.join(&it.file));
        self.manifest.disks.iter().map(path).collect()
    }
}

fn unusable(path: &Path, why: &str) -> Failure {
    let why = printable(why.as_bytes());
    Failure::host(format!("cannot use {}: {why}", shown(path)))
}
