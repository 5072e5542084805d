//! A copy on the host that does not have its real name yet.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::paths::{draft_name, trouble_at};
use super::unpack::{Folders, permissions};
use crate::cli::guest::agent::Trouble;

pub struct Draft {
    folder: PathBuf,
    target: PathBuf,
}

impl Draft {
    /// For a copy of what is called `name`. An earlier copy may have left any link in `to`, so
    /// the only one that is followed is `to` itself, to a folder.
    pub fn new(to: &Path, name: &str, is_folder: bool) -> Result<Self, Trouble> {
        let target = match to.is_dir() {
            true => to.join(name),
            false => to.to_owned(),
        };
        let refuse = |why| Err(trouble_at(&target, why));
        let home = match fs::symlink_metadata(&target) {
            Ok(old) if old.is_symlink() => {
                return refuse("it is a symbolic link; remove it, or name what it leads to");
            }
            Ok(old) if is_folder && old.is_dir() => &target,
            Ok(_) if is_folder => return refuse("it is not a folder"),
            Ok(old) if !old.is_file() => return refuse("it is not a regular file"),
            Err(_) if !is_folder && target.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                return refuse("there is no such folder");
            }
            _ => target.parent().unwrap_or(Path::new(".")),
        };
        let folder = home.join(draft_name());
        let made = DirBuilder::new().mode(0o700).create(&folder);
        made.map_err(|error| trouble_at(&target, error))?;
        Ok(Self { folder, target })
    }

    /// Where to make the file or folder.
    pub fn content(&self) -> PathBuf {
        self.folder.join("content")
    }

    /// A folder that is there keeps its mode, and the files that the copy lacks.
    pub fn publish(self, mut folders: Folders) -> Result<(), Trouble> {
        let mut moves = Vec::new();
        let mut waiting = vec![PathBuf::new()];
        let below = |root: &Path, path: &Path| root.components().chain(path.components()).collect();
        // All is checked before anything moves.
        while let Some(path) = waiting.pop() {
            let (new, old): (PathBuf, PathBuf) =
                (below(&self.content(), &path), below(&self.target, &path));
            let is_root = path.as_os_str().is_empty();
            let found = if is_root {
                old.metadata()
            } else {
                old.symlink_metadata()
            };
            match (folders.contains_key(&path), found.map(|it| it.is_dir())) {
                (true, Ok(true)) => {
                    folders.remove(&path);
                    let entries = fs::read_dir(&new).map_err(|error| trouble_at(&old, error))?;
                    for entry in entries {
                        let entry = entry.map_err(|error| trouble_at(&old, error))?;
                        waiting.push(path.join(entry.file_name()));
                    }
                }
                (true, Ok(false)) => return Err(trouble_at(&old, "it is not a folder")),
                (false, Ok(true)) => return Err(trouble_at(&old, "it is a folder")),
                _ => moves.push((new, old)),
            }
        }
        for (new, old) in moves {
            fs::rename(new, &old).map_err(|error| trouble_at(&old, error))?;
        }
        for (path, mode) in folders.iter().rev() {
            let path = self.target.join(path);
            fs::set_permissions(&path, permissions(*mode)).map_err(|it| trouble_at(&path, it))?;
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_an_earlier_copy_has_left_is_not_followed() {
        let root = tempfile::tempdir().unwrap();
        let [to, outside] = ["to", "outside"].map(|name| root.path().join(name));
        fs::create_dir(&to).unwrap();
        fs::create_dir(&outside).unwrap();
        std::os::unix::fs::symlink(&outside, to.join("link")).unwrap();
        assert!(Draft::new(&to, "link", true).is_err());

        let draft = Draft::new(&to, ".", true).unwrap();
        fs::create_dir_all(draft.content().join("link")).unwrap();
        for name in ["link/file", "other"] {
            fs::write(draft.content().join(name), "").unwrap();
        }
        let folders = Folders::from(["", "link"].map(|name| (name.into(), 0o777)));
        assert!(draft.publish(folders).is_err());
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
        assert_eq!(fs::read_dir(to).unwrap().count(), 1);
    }
}
