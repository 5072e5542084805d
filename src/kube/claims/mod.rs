//! Finds the devices that Dynamic Resource Allocation has given to the pod.

mod attributes;
mod cluster;
mod metadata;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::attributes::Allocated;
use super::client::{Setback, connect};
use crate::host::Settings;
use crate::spec::{Claim, ClaimSource, HostDevice, VmSpec};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub(super) fn pod_name(given: Option<&str>) -> String {
    let host = || nix::unistd::gethostname().unwrap_or_default();
    given.map_or_else(|| host().display().to_string(), str::to_owned)
}

fn object_name<'a>(claim: &Claim, spec: &'a VmSpec) -> Option<&'a str> {
    match spec.pod.resource_claims.get(&claim.name)? {
        ClaimSource::Named(name) => Some(name),
        ClaimSource::Template(_) => None,
    }
}

/// It then needs no API server.
pub(super) fn has_metadata(claim: &Claim, spec: &VmSpec) -> bool {
    !metadata::files(claim, object_name(claim, spec)).is_empty()
}

/// Notes in `settings` what each claim has, or why it has nothing after this `patience`.
pub async fn allocate(
    spec: &VmSpec,
    pod: Option<&str>,
    patience: Duration,
    settings: &mut Settings,
) {
    let deadline = Instant::now() + patience;
    for claim in spec.devices.iter().filter_map(HostDevice::claim) {
        let mut logged = None;
        let found = loop {
            match look(claim, spec, &pod_name(pod)).await {
                Err(Setback::NotYet(why)) if Instant::now() < deadline => {
                    if logged.replace(why.clone()).as_ref() != Some(&why) {
                        tracing::info!("waiting for the claim `{claim}`: {why}");
                    }
                    sleep(BETWEEN_LOOKS).await;
                }
                found => break found.map_err(Setback::text),
            }
        };
        let devices = found.and_then(|all| all.iter().map(Allocated::device).collect());
        settings.claims.insert(claim.clone(), devices);
    }
}

async fn look(claim: &Claim, spec: &VmSpec, pod: &str) -> Result<Vec<Allocated>, Setback> {
    let object = object_name(claim, spec);
    if let Some(found) = from_files(claim, object) {
        return found;
    }
    let client = connect().await.map_err(|why| {
        Setback::Lasting(format!("its driver has left no metadata file, and {why}"))
    })?;
    let object = match object {
        Some(object) => object.to_owned(),
        None => cluster::object_name(&client, claim, pod).await?,
    };
    match from_files(claim, Some(&object)) {
        Some(found) => found,
        None => cluster::devices(&client, claim, &object).await,
    }
}

/// `None` if there are none.
fn from_files(claim: &Claim, object: Option<&str>) -> Option<Result<Vec<Allocated>, Setback>> {
    let files = Some(metadata::files(claim, object)).filter(|it| !it.is_empty())?;
    Some(match metadata::read(&files) {
        // A driver may fill them in only once the pod's network is there.
        Ok(all) if all.is_empty() => {
            Err(Setback::NotYet("its metadata file names no device".into()))
        }
        found => found.map_err(Setback::Lasting),
    })
}
