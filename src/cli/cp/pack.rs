//! A folder of the host as a tar archive that BusyBox can read too.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::paths::trouble_at;
use crate::cli::guest::agent::Trouble;
use crate::cli::output;

pub fn pack(folder: &Path, name: &str, sink: impl Write) -> Result<(), Trouble> {
    let mut archive = Builder::new(sink);
    // Only the link that the user has named is followed.
    let mut waiting = vec![(folder.join("."), Path::new(name).to_owned())];
    while let Some((path, name)) = waiting.pop() {
        let mut add = || {
            let metadata = fs::symlink_metadata(&path)?;
            append(&mut archive, &path, &name, &metadata)?;
            if metadata.is_dir() {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    waiting.push((entry.path(), name.join(entry.file_name())));
                }
            }
            Ok(())
        };
        add().map_err(|error| blame(&path, &error))?;
    }
    archive.finish().map_err(|error| blame(folder, &error))
}

pub fn blame(path: &Path, error: &io::Error) -> Trouble {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Trouble::OutputClosed,
        _ => trouble_at(path.components().as_path(), error),
    }
}

fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    // The host's users mean nothing in the guest, so nothing may run as its new owner.
    header.set_mode(metadata.mode() & 0o1777);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if metadata.is_file() {
        header.set_entry_type(EntryType::Regular);
        header.set_size(metadata.len());
        let mut content = File::open(path)?.take(metadata.len());
        archive.append_data(&mut header, name, &mut content)?;
        match content.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it shrank while it was read")),
        }
    } else {
        output::warn(format!(
            "left out {}, a device, pipe or socket",
            path.display()
        ));
        Ok(())
    }
}
