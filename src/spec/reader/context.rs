//! What the readers of one spec share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::spec::fields::Shape;
use crate::spec::limits;
use crate::spec::syntax::{self, Node};

/// Reads the spec and the files that it refers to, so that this module does no I/O itself.
pub trait Files {
    /// Returns at most `limit + 1` bytes, so that the caller can tell a file that is too large.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;

    /// What `~` stands for.
    fn home(&self) -> Option<PathBuf> {
        None
    }
}

pub struct Context<'a> {
    files: &'a dyn Files,
    /// Where relative paths start.
    folder: PathBuf,
    errors: RefCell<Messages>,
    warnings: RefCell<Messages>,
    /// What only one field may have, and the path of the field that has it.
    claims: RefCell<HashMap<String, String>>,
}

/// One parsed file.
pub struct Sheet {
    name: String,
    text: String,
    pub documents: Vec<Node>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum UnknownKeys {
    Refuse,
    Warn,
}

/// What holds for every node of one document.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub context: &'a Context<'a>,
    pub sheet: &'a Sheet,
    pub root: &'static Shape,
    pub unknown_keys: UnknownKeys,
}

impl Scope<'_> {
    /// It is a runner config.
    pub(super) fn is_tolerant(&self) -> bool {
        self.unknown_keys == UnknownKeys::Warn
    }
}

#[derive(Default)]
struct Messages {
    /// With the file and the offset, to sort by.
    kept: Vec<(String, usize, String)>,
    dropped: usize,
}

impl Messages {
    /// Words and positions cost time, so they are worked out only for a message that is kept.
    fn add(&mut self, sheet: &Sheet, at: usize, words: impl FnOnce() -> String) {
        if self.kept.len() >= limits::MESSAGES {
            self.dropped += 1;
            return;
        }
        let (line, column) = syntax::line_and_column(&sheet.text, at);
        let message = format!("{}:{line}:{column}: {}", sheet.name, words());
        self.kept.push((sheet.name.clone(), at, message));
    }

    fn into_lines(mut self) -> Vec<String> {
        self.kept.sort();
        self.kept.dedup();
        let more = (self.dropped > 0).then(|| format!("and {} more", self.dropped));
        let lines = self.kept.into_iter().map(|(_, _, line)| line);
        lines.chain(more).collect()
    }
}

impl<'a> Context<'a> {
    pub fn new(files: &'a dyn Files, folder: &Path) -> Self {
        Self {
            files,
            folder: folder.to_owned(),
            errors: RefCell::default(),
            warnings: RefCell::default(),
            claims: RefCell::default(),
        }
    }

    /// `..` is kept, as only the file system knows where it leads after a link.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.join(path).components().collect()
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.files.home()
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = self.files.read(path, limits::FILE_BYTES)?;
        if bytes.len() > limits::FILE_BYTES {
            let limit = limits::FILE_BYTES >> 20;
            let message = format!("the file is too large: the limit is {limit} MiB");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(bytes)
    }

    pub fn read_if_present(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        match self.read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn parse(&self, name: &Path, bytes: &[u8]) -> Option<Sheet> {
        let name = name.display().to_string();
        let text = syntax::decode(bytes)
            .map_err(|message| self.file_error(&name, &message))
            .ok()?;
        let mut sheet = Sheet {
            name,
            text,
            documents: Vec::new(),
        };
        sheet.documents = syntax::parse(&sheet.text)
            .map_err(|error| self.error(&sheet, error.at, || error.message))
            .ok()?;
        Some(sheet)
    }

    /// A problem with a file as a whole.
    pub fn file_error(&self, name: &str, message: &str) {
        let message = (name.to_owned(), 0, format!("{name}: {message}"));
        self.errors.borrow_mut().kept.push(message);
    }

    pub fn error(&self, sheet: &Sheet, at: usize, words: impl FnOnce() -> String) {
        self.errors.borrow_mut().add(sheet, at, words);
    }

    pub fn warn(&self, sheet: &Sheet, at: usize, words: impl FnOnce() -> String) {
        self.warnings.borrow_mut().add(sheet, at, words);
    }

    /// The path of the first field that has claimed `what`.
    pub fn holder(&self, what: &str) -> Option<String> {
        self.claims.borrow().get(what).cloned()
    }

    pub fn hold(&self, what: String, path: &str) {
        let mut claims = self.claims.borrow_mut();
        claims.entry(what).or_insert_with(|| path.to_owned());
    }

    pub fn into_errors_and_warnings(self) -> (Vec<String>, Vec<String>) {
        (
            self.errors.take().into_lines(),
            self.warnings.take().into_lines(),
        )
    }
}

impl Sheet {
    /// The comment on the line of `at`, and the lines of comment that touch that line.
    pub(super) fn comments_around(&self, at: usize) -> Vec<&str> {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(at));
        let is_no_content = |line: &&str| line.is_empty() || line.starts_with('#');
        let depth = |line: &str| line.len() - line.trim_start().len();
        let mut above = before.rsplit('\n');
        let own_depth = above.next().map_or(0, depth);
        // What is indented further may be the text of the key before.
        let above = above.take_while(|line| depth(line) <= own_depth);
        let above = above.map(str::trim);
        let mut below = after.split('\n').map(str::trim);
        let value = below.next().and_then(|line| line.split_once(':'));
        let value = value.map_or("", |(_, value)| value.trim_start());
        let opens_text = value.starts_with(['|', '>']);
        (above.take_while(is_no_content))
            .chain(value.starts_with('#').then_some(value))
            .chain(below.take_while(|line| !opens_text && is_no_content(line)))
            .collect()
    }

    pub fn line_of(&self, at: usize) -> usize {
        syntax::line_and_column(&self.text, at).0
    }
}
