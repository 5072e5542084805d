//! A spec file to a [`VmSpec`], or to all that is wrong with it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::documents;
use super::model::{Password, VmSpec};
use super::reader::{Context, Files};

#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub spec: VmSpec,
    pub warnings: Vec<String>,
    pub text: Text,
}

/// The file as it was read, for snapshots. It plays no part in a comparison, so that an edit to a
/// comment is none.
#[derive(Clone, Default)]
pub struct Text(pub Arc<[u8]>);

impl Text {
    pub fn base64(&self) -> String {
        BASE64_STANDARD.encode(&self.0)
    }
}

impl PartialEq for Text {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// It may hold secrets.
impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Text").finish_non_exhaustive()
    }
}

/// Every problem found, each as `file:line:column: field: what is wrong; what to do`.
///
/// With them comes a runner config's password, if that has a file of its own: the manager changes
/// it for every console, whatever else is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct SpecErrors(pub Vec<String>, pub Option<Password>);

impl From<SpecErrors> for crate::api::Failure {
    fn from(errors: SpecErrors) -> Self {
        Self::bad_input(errors)
    }
}

/// `path` is shown in messages as given; `working_dir` makes it absolute.
pub fn load(path: &Path, working_dir: &Path, files: &dyn Files) -> Result<Loaded, SpecErrors> {
    let absolute = working_dir.join(path);
    let context = Context::new(files, absolute.parent().unwrap_or(working_dir));
    let mut text = Text::default();
    let sheet = match context.read(&absolute) {
        Ok(bytes) => {
            text = Text(bytes[..].into());
            context.parse(path, &bytes)
        }
        Err(error) => {
            context.file_error(&path.display().to_string(), &unreadable(&error));
            None
        }
    };
    let spec = sheet.and_then(|sheet| documents::read(&context, &sheet));
    let (errors, warnings) = context.into_errors_and_warnings();
    match spec {
        Some(spec) if errors.is_empty() => Ok(Loaded {
            spec,
            warnings,
            text,
        }),
        spec => Err(SpecErrors(errors, spec.and_then(managed_password))),
    }
}

fn managed_password(spec: VmSpec) -> Option<Password> {
    let spice = spec.display.spice?;
    let is_managed = spec.directories.data_in_home && spice.password_field == "passwordFile";
    spice.password.filter(|_| is_managed)
}

fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "no such file; name the spec with `-c FILE`".into(),
        io::ErrorKind::IsADirectory => "is a directory; name the spec file in it".into(),
        _ => format!("cannot read the spec: {error}"),
    }
}
