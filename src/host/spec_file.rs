//! Reads the spec and the files that it refers to.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::spec::{self, Loaded, SpecErrors};

/// One file, as a load of the spec has found it.
#[derive(Clone, PartialEq)]
pub(super) struct Reading {
    pub path: PathBuf,
    limit: usize,
    content: Result<Vec<u8>, io::ErrorKind>,
}

impl Reading {
    /// A file that could not be read has none.
    pub fn bytes(&self) -> &[u8] {
        self.content.as_deref().unwrap_or_default()
    }

    pub fn is_missing(&self) -> bool {
        self.content == Err(io::ErrorKind::NotFound)
    }
}

#[derive(Default)]
pub(super) struct Reader {
    /// A pipe in a file's place must not hold up a running VM.
    pub never_wait: bool,
    pub readings: RefCell<Vec<Reading>>,
}

impl spec::Files for Reader {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let result = self.content(path, limit);
        self.readings.borrow_mut().push(Reading {
            path: path.to_owned(),
            limit,
            content: result.as_ref().cloned().map_err(io::Error::kind),
        });
        result
    }

    fn home(&self) -> Option<PathBuf> {
        std::env::home_dir()
    }
}

impl Reader {
    fn content(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let flags = if self.never_wait {
            nix::libc::O_NONBLOCK
        } else {
            0
        };
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let mut content = Vec::new();
        file.take(limit as u64 + 1).read_to_end(&mut content)?;
        Ok(content)
    }

    pub(super) fn finds_again(&self, old: &Reading) -> bool {
        self.content(&old.path, old.limit)
            .map_err(|error| error.kind())
            == old.content
    }
}

pub fn load(path: &Path) -> Result<Loaded, SpecErrors> {
    spec::load(path, &working_dir(), &Reader::default())
}

/// A file that is too long is cut where [`load_as`] still sees that.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    Reader::default().content(path, spec::FILE_BYTES)
}

/// As if the file had this content.
pub fn load_as(path: &Path, content: Vec<u8>) -> Result<Loaded, SpecErrors> {
    struct Edited(Cell<Option<Vec<u8>>>, Reader);
    impl spec::Files for Edited {
        /// The spec itself is read first.
        fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
            self.0
                .take()
                .map_or_else(|| self.1.content(path, limit), Ok)
        }

        fn home(&self) -> Option<PathBuf> {
            self.1.home()
        }
    }
    let reader = Reader {
        never_wait: true,
        ..Reader::default()
    };
    spec::load(
        path,
        &working_dir(),
        &Edited(Cell::new(Some(content)), reader),
    )
}

/// A manifest that is no file, and refers to none.
pub fn example(name: &str, body: &str) -> Result<Loaded, SpecErrors> {
    let head = "apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine";
    let name = serde_json::json!(name);
    let text = format!("{{{head}, metadata: {{name: {name}}}, spec: {{{body}}}}}");
    load_as(Path::new("example"), text.into())
}

fn working_dir() -> PathBuf {
    std::env::current_dir().unwrap_or_else(|_| "/".into())
}
