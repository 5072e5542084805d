//! The files in which a driver describes a claim's devices to the container, from Kubernetes 1.36 on.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Deserializer, Value};

use super::attributes::{Allocated, is_asked_for};
use crate::spec::Claim;
use crate::sys::files::entries;

const ROOT: &str = "/var/run/kubernetes.io/dra-device-attributes";
const GROUP: &str = "metadata.resource.k8s.io/";

#[derive(Deserialize)]
struct Metadata {
    requests: Vec<Request>,
}

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    devices: Vec<Allocated>,
}

/// One for each request and driver. `object` is the ResourceClaim's name, where that is known.
pub(super) fn files(claim: &Claim, object: Option<&str>) -> Vec<PathBuf> {
    let folder = match object {
        Some(object) => Path::new(ROOT).join("resourceclaims").join(object),
        None => Path::new(ROOT)
            .join("resourceclaimtemplates")
            .join(&claim.name),
    };
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().display().to_string();
    let requests = entries(&folder).filter(|it| is_asked_for(claim, &name(it)));
    let files = requests.flat_map(|it| entries(&it));
    let mut files = Vec::from_iter(files.filter(|it| name(it).ends_with("-metadata.json")));
    files.sort();
    files
}

pub(super) fn read(files: &[PathBuf]) -> Result<Vec<Allocated>, String> {
    let mut all = Vec::new();
    for file in files {
        let content = fs::read(file).map_err(|error| error.to_string());
        all.extend(content.and_then(|it| parse(&it)).map_err(|why| {
            format!(
                "cannot read {}: {why}; see the log of its driver",
                file.display()
            )
        })?);
    }
    Ok(all)
}

/// It holds the same in several versions, one after the other.
fn parse(content: &[u8]) -> Result<Vec<Allocated>, String> {
    let mut problem = "it has no DeviceMetadata".to_owned();
    for object in Deserializer::from_slice(content).into_iter::<Value>() {
        let object = object.map_err(|error| error.to_string())?;
        let is_known = object["apiVersion"]
            .as_str()
            .is_some_and(|it| it.starts_with(GROUP));
        match is_known.then(|| Metadata::deserialize(object)) {
            Some(Ok(it)) => return Ok(it.requests.into_iter().flat_map(|it| it.devices).collect()),
            Some(Err(error)) => problem = error.to_string(),
            None => {}
        }
    }
    Err(problem)
}
