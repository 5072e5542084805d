//! A log of bounded size, in two files of one folder: the newer lines, and those before them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::dup2_stderr;

pub const NEWER: &str = "log";
pub const OLDER: &str = "log.1";
const LARGEST_FILE: u64 = 1 << 20;

/// It takes the place of stderr, so that it also gets the last words of a crash.
pub struct Writer {
    folder: PathBuf,
    file: File,
    /// Shared, as the two runners of a hand-over overlap.
    _lock: File,
}

impl Writer {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let lock = File::open(folder)?;
        lock.lock_shared()?;
        Ok(Self {
            folder: folder.to_owned(),
            file: become_stderr(&folder.join(NEWER))?,
            _lock: lock,
        })
    }

    /// Before each line.
    pub(super) fn make_room(&mut self) {
        if !self
            .file
            .metadata()
            .is_ok_and(|it| it.len() >= LARGEST_FILE)
        {
            return;
        }
        let newer = self.folder.join(NEWER);
        if is_at(&self.file, &newer) {
            let _ = fs::rename(&newer, self.folder.join(OLDER));
        }
        match become_stderr(&newer) {
            Ok(file) if file.metadata().is_ok_and(|it| it.len() < LARGEST_FILE) => self.file = file,
            // The bound holds even in a folder that has been removed, or closed to us.
            _ => _ = self.file.set_len(0),
        }
    }
}

fn become_stderr(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let file = options.append(true).create(true).mode(0o600).open(path)?;
    dup2_stderr(&file)?;
    Ok(file)
}

fn is_at(file: &File, path: &Path) -> bool {
    let id = |about: io::Result<fs::Metadata>| about.ok().map(|it| (it.dev(), it.ino()));
    id(file.metadata()) == id(path.metadata())
}

pub fn has_writer(folder: &Path) -> bool {
    let lock = File::open(folder).map(|folder| folder.try_lock());
    matches!(lock, Ok(Err(fs::TryLockError::WouldBlock)))
}

pub struct Reader {
    folder: PathBuf,
    /// The one that was read last.
    file: Option<File>,
}

impl Reader {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            file: open_if_present(&folder.join(OLDER))?,
        })
    }

    /// All that has been written since the last call.
    pub fn news(&mut self) -> io::Result<Vec<u8>> {
        let (older, newer) = (self.folder.join(OLDER), self.folder.join(NEWER));
        let is_current = |path| self.file.as_ref().is_some_and(|it| is_at(it, path));
        // Before the reading, as nothing is added to a file that has been set aside.
        let next = match (is_current(&newer), is_current(&older)) {
            (true, _) => Vec::new(),
            (false, true) => vec![open_if_present(&newer)?],
            (false, false) => vec![open_if_present(&older)?, open_if_present(&newer)?],
        };
        let mut text = Vec::new();
        for mut file in [self.file.take()].into_iter().chain(next).flatten() {
            file.read_to_end(&mut text)?;
            self.file = Some(file);
        }
        Ok(text)
    }
}

fn open_if_present(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_reader_gets_each_line_once_while_the_files_turn_over() {
        let folder = tempfile::tempdir().unwrap();
        let [newer, older] = [NEWER, OLDER].map(|name| folder.path().join(name));
        let add = |text: &str| {
            let file = File::options().append(true).create(true).open(&newer);
            file.unwrap().write_all(text.as_bytes()).unwrap();
        };
        let turn = || fs::rename(&newer, &older).unwrap();
        add("a");
        turn();
        add("b");
        let mut reader = Reader::open(folder.path()).unwrap();
        assert_eq!(reader.news().unwrap(), b"ab");
        assert_eq!(reader.news().unwrap(), b"");
        add("c");
        turn();
        assert_eq!(reader.news().unwrap(), b"c");
        add("d");
        turn();
        add("e");
        assert_eq!(reader.news().unwrap(), b"de");
    }
}
