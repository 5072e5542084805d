//! Text to one bounded tree with positions, then to one validated [`VmSpec`].
//!
//! ```text
//! bytes ─ syntax ─> trees ─ documents ─> manifest or runner_config ─ parts ─> VmSpec
//! ```
//!
//! Each format is a table of `fields`. The `reader` checks a tree against it and collects the
//! problems, and `schema` prints it.

mod documents;
mod fields;
mod limits;
mod manifest;
mod model;
mod parts;
mod quantity;
mod reader;
mod runner_config;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::io;
use std::path::Path;

pub use model::*;
pub use schema::schema;
#[cfg(test)]
pub use tests::from_text;
pub use values::*;

/// Reads the spec and the files that it refers to, so that this module does no I/O itself.
pub trait Files {
    /// Returns at most `limit + 1` bytes, so that the caller can tell a file that is too large.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub spec: VmSpec,
    pub warnings: Vec<String>,
}

/// Every problem found, each as `file:line:column: field: what is wrong; what to do`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct SpecErrors(pub Vec<String>);

impl From<SpecErrors> for crate::api::Failure {
    fn from(errors: SpecErrors) -> Self {
        Self::bad_input(errors)
    }
}

/// `path` is shown in messages as given; `working_dir` makes it absolute.
pub fn load(path: &Path, working_dir: &Path, files: &dyn Files) -> Result<Loaded, SpecErrors> {
    let absolute = working_dir.join(path);
    let context = reader::Context::new(files, absolute.parent().unwrap_or(working_dir));
    let sheet = match context.read(&absolute) {
        Ok(bytes) => context.parse(path, &bytes),
        Err(error) => {
            context.file_error(&path.display().to_string(), &unreadable(&error));
            None
        }
    };
    let spec = sheet.and_then(|sheet| documents::read(&context, &sheet));
    context.finish(spec)
}

fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "no such file; name the spec with `-c FILE`".into(),
        io::ErrorKind::IsADirectory => "is a directory; name the spec file in it".into(),
        _ => format!("cannot read the spec: {error}"),
    }
}
