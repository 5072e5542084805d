//! The loader as a whole, on files in memory.

mod anchors;
mod booting;
mod cloud_init;
mod fixtures;
mod limits;
mod manifest;
mod mistakes;
mod runner_config;
mod saved;
mod schema;
mod secrets;
mod sizing;
mod tolerance;

use std::io;
use std::path::Path;

use super::{Files, Loaded, SpecErrors, VmSpec, load};

struct Memory<'a>(&'a [(&'a str, &'a [u8])]);

impl Files for Memory<'_> {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let mut files = self.0.iter();
        let found = files.find(|(name, _)| Path::new("/vms").join(name) == path);
        let (_, bytes) = found.ok_or(io::ErrorKind::NotFound)?;
        Ok(bytes.iter().copied().take(limit + 1).collect())
    }

    fn home(&self) -> Option<std::path::PathBuf> {
        Some("/home/me".into())
    }
}

/// Loads `yaml` as `/vms/vm.yaml`, with no other file.
pub fn from_text(yaml: &str) -> Result<Loaded, SpecErrors> {
    with_files(yaml.as_bytes(), &[])
}

fn with_files(spec: &[u8], beside: &[(&str, &[u8])]) -> Result<Loaded, SpecErrors> {
    let files = [&[("vm.yaml", spec)], beside].concat();
    load(Path::new("vm.yaml"), Path::new("/vms"), &Memory(&files))
}

const HEADER: &str = "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\n";

/// A manifest with `fields`, in flow style, under `spec`.
fn with_spec(fields: &str) -> String {
    format!("{HEADER}metadata: {{name: web}}\nspec: {{{fields}}}\n")
}

/// A manifest with `fields`, in flow style, under `spec.vm`.
fn with_vm(fields: &str) -> String {
    with_spec(&format!("vm: {{{fields}}}"))
}

fn spec_of(yaml: &str) -> VmSpec {
    from_text(yaml)
        .unwrap_or_else(|errors| panic!("{yaml}\n{errors}"))
        .spec
}

fn vm(fields: &str) -> VmSpec {
    spec_of(&with_vm(fields))
}

#[track_caller]
fn assert_refused(result: Result<Loaded, SpecErrors>, words: &str) {
    match result {
        Ok(loaded) => panic!("expected {words:?}, but it loaded: {loaded:?}"),
        Err(SpecErrors(errors, _)) => assert!(
            errors.len() == 1 && errors[0].contains(words),
            "expected one error with {words:?}: {errors:#?}"
        ),
    }
}

#[track_caller]
fn assert_warned(loaded: &Loaded, words: &[&str]) {
    let warnings = &loaded.warnings;
    let fits = |(warning, words): (&String, &&str)| warning.contains(words);
    assert!(
        warnings.len() == words.len() && warnings.iter().zip(words).all(fits),
        "expected {words:?}: {warnings:#?}"
    );
}

fn password_of(spec: &VmSpec) -> Option<&str> {
    let password = spec.display.spice.as_ref()?.password.as_ref()?;
    Some(password.secret.expose())
}
