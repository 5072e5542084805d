//! Unpacks a guest's tar archive. The guest is not trusted: every entry must be new, and lie in a
//! folder that this archive has made, so no link is ever followed.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tar::{Archive, Entry, EntryType};

use super::paths::trouble_at;
use crate::cli::guest::agent::Trouble;
use crate::cli::output;
use crate::text::printable;

/// The mode of each folder, by its path below the root. They are set last, as one may forbid writing.
pub type Folders = BTreeMap<PathBuf, u32>;

/// No set-user-ID program comes from a guest.
pub fn permissions(mode: u32) -> Permissions {
    Permissions::from_mode(mode & 0o1777)
}

pub fn unpack(source: impl Read, root: &Path) -> Result<Folders, Trouble> {
    let garbled = |error: io::Error| trouble_at(Path::new("the guest's archive"), error);
    fs::create_dir(root).map_err(|error| trouble_at(root, error))?;
    let mut folders = Folders::from([(PathBuf::new(), 0o755)]);
    let mut archive = Archive::new(source);
    for entry in archive.entries().map_err(garbled)? {
        let mut entry = entry.map_err(garbled)?;
        let path = entry.path().map_err(garbled)?.into_owned();
        create(&mut entry, &path, root, &mut folders).map_err(|error| trouble_at(&path, error))?;
    }
    // `tar` pads its output.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(garbled)?;
    Ok(folders)
}

fn create(
    entry: &mut Entry<impl Read>,
    path: &Path,
    root: &Path,
    folders: &mut Folders,
) -> io::Result<()> {
    let below = inside(path, folders)?;
    let (place, mode) = (root.join(&below), entry.header().mode()?);
    let link = entry.link_name()?.unwrap_or_default().into_owned();
    match entry.header().entry_type() {
        EntryType::Directory => {
            if !folders.contains_key(&below) {
                fs::create_dir(place)?;
            }
            folders.insert(below, mode);
        }
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut file = File::create_new(place)?;
            if io::copy(entry, &mut file)? != entry.size() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            file.set_permissions(permissions(mode))?;
            let age = Duration::from_secs(entry.header().mtime()?);
            file.set_modified(UNIX_EPOCH.checked_add(age).unwrap_or(UNIX_EPOCH))?;
        }
        EntryType::Symlink => symlink(link, place)?,
        EntryType::Link => fs::hard_link(root.join(inside(&link, folders)?), place)?,
        _ => output::warn(format!(
            "left out {}, a device, pipe or socket",
            printable(below.as_os_str().as_encoded_bytes())
        )),
    }
    Ok(())
}

fn inside(path: &Path, folders: &Folders) -> io::Result<PathBuf> {
    let steps = path.components().filter(|it| *it != Component::CurDir);
    let below: PathBuf = steps.collect();
    let is_plain = (below.components()).all(|it| matches!(it, Component::Normal(_)));
    match is_plain && below.parent().is_none_or(|it| folders.contains_key(it)) {
        true => Ok(below),
        false => Err(io::Error::other(
            "it leads out of the folder that is copied",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6777);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn nothing_reaches_outside() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let outside = tempfile::tempdir().unwrap();
        let kept = outside.path().join("kept");
        fs::write(&kept, "kept").unwrap();
        let absolute = outside.path().join("new").display().to_string();
        let up = (Symlink, "up", "..");
        for entries in [
            &[(Regular, "../new", "")][..],
            &[(Regular, &absolute, "")],
            &[up, (Regular, "up/new", "")],
            &[up, (Directory, "up", ""), (Regular, "up/new", "")],
            &[up, (Link, "copy", "up/kept")],
            &[(Link, "copy", "../kept")],
            &[(Symlink, "file", "../kept"), (Regular, "file", "")],
            &[(Directory, "a", ""), (Symlink, "a", "..")],
            &[(Symlink, ".", "..")],
        ] {
            let root = outside.path().join("root");
            assert!(unpack(&archive(entries)[..], &root).is_err(), "{entries:?}");
            fs::remove_dir_all(root).unwrap();
            assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
            assert_eq!(fs::read(&kept).unwrap(), b"kept");
        }
    }

    #[test]
    fn no_program_gets_its_owners_rights() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("root");
        unpack(&archive(&[(EntryType::Regular, "./a", "")])[..], &root).unwrap();
        let mode = fs::metadata(root.join("a")).unwrap().permissions().mode();
        assert_eq!(mode & 0o7777, 0o777);
    }
}
