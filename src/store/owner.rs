//! Which spec a default data directory belongs to.
//!
//! Such a directory is chosen by the VM's name alone, and two specs can have the same name.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::data_dir::read_if_present;
use crate::host::{Settings, spec_file};
use crate::spec::VmSpec;
use crate::sys::files::write_atomically;
use crate::text::printable;

pub(super) const OWNER_FILE: &str = "owner.json";
const FORMAT: u32 = 1;

#[derive(PartialEq, Serialize, Deserialize)]
struct Owner {
    format: u32,
    /// As it was named, which lasts when a link on the way is swapped, as in a ConfigMap.
    spec: PathBuf,
    /// Without links, which lasts when a link or the working directory is removed.
    resolved: PathBuf,
    /// The directory's name is from `--name`, and not from the spec.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    renamed: bool,
}

impl Owner {
    /// `None` for a spec that is no file, such as a pipe.
    fn of(config: &Path, renamed: bool) -> Option<Self> {
        let resolved = file_behind(config)?;
        let named = std::path::absolute(config).ok();
        let named = named.filter(|path| !is_descriptor(path));
        Some(Self {
            format: FORMAT,
            spec: named.unwrap_or_else(|| resolved.clone()),
            resolved,
            renamed,
        })
    }

    fn read(file: &Path) -> Result<Option<Self>, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let Some(json) = read_if_present(file).map_err(|error| error.to_string())? else {
            return Ok(None);
        };
        match serde_json::from_slice(&json) {
            Ok(Header { format }) if format > FORMAT => Err(format!(
                "it has format {format}, which is newer than this vmrunner knows"
            )),
            _ => serde_json::from_slice(&json).map_err(|error| format!("it is damaged ({error})")),
        }
    }
}

/// Fails if the directory is another spec's. Touches nothing, and returns where the spec was
/// before, if that has given the directory up.
pub fn check(spec: &VmSpec, settings: &Settings) -> Result<Option<String>, String> {
    let Some(config) = &settings.default_of else {
        return Ok(None);
    };
    let file = settings.data_dir.join(OWNER_FILE);
    let owner = Owner::read(&file).map_err(|why| {
        format!(
            "cannot use {}: {why}; if the directory is this spec's, remove that file",
            file.display()
        )
    })?;
    let Some(owner) = owner else {
        return Ok(None);
    };
    let (places, own) = ([&owner.spec, &owner.resolved], file_behind(config));
    if own.is_some() && places.iter().any(|place| file_behind(place) == own) {
        return Ok(None);
    }
    let shown = |path: &Path| printable(path.as_os_str().as_encoded_bytes());
    for place in places.into_iter().filter(|place| may_be_file(place)) {
        match spec_file::load(place).map(|loaded| loaded.spec) {
            Ok(first) if first.directories.data.is_some() => continue,
            Ok(first) if first.name != spec.name && !owner.renamed => continue,
            // A pipe has only its content to be known by.
            Ok(first) if own.is_none() && first == *spec => return Ok(None),
            // One that is broken for the moment keeps its VM.
            _ => {}
        }
        return Err(format!(
            "the data directory {} belongs to {}, another spec for a VM named `{}`; give this VM \
             another name or its own --data-dir, or, if both are the same VM, remove {}",
            settings.data_dir.display(),
            shown(place),
            spec.name,
            file.display()
        ));
    }
    Ok(Some(shown(&owner.spec)))
}

/// After [`check`], under the lock. A VM that could start without this still does.
pub fn remember(settings: &Settings) {
    let config = settings.default_of.as_deref();
    let Some(owner) = config.and_then(|it| Owner::of(it, settings.name.is_some())) else {
        return;
    };
    let file = settings.data_dir.join(OWNER_FILE);
    if Owner::read(&file).is_ok_and(|known| known.as_ref() == Some(&owner)) {
        return;
    }
    let json = serde_json::to_string_pretty(&owner).map_err(std::io::Error::from);
    if let Err(error) = json.and_then(|json| write_atomically(&file, (json + "\n").as_bytes())) {
        tracing::warn!(
            "cannot write {}: {error}; until a start can, another spec of this name could take \
             this VM's data directory",
            file.display()
        );
    }
}

/// The spec that last ran from a default directory, if that is known.
pub fn spec_of(data_dir: &Path) -> Option<PathBuf> {
    let owner = Owner::read(&data_dir.join(OWNER_FILE)).ok()??;
    Some(match may_be_file(&owner.spec) {
        true => owner.spec,
        false => owner.resolved,
    })
}

/// The regular file that `path` leads to, without links.
pub fn file_behind(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().filter(|file| file.is_file())
}

/// A file that we are not allowed to see is not gone.
pub fn may_be_file(path: &Path) -> bool {
    match path.metadata() {
        Ok(about) => about.is_file(),
        Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
    }
}

/// Such a path means another file in every process.
pub fn is_descriptor(path: &Path) -> bool {
    let starts = ["/dev/stdin", "/dev/fd", "/proc/self", "/proc/thread-self"];
    starts.iter().any(|start| path.starts_with(start))
}
