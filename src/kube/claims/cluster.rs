//! Reads a claim's devices from the API server: its allocation, and the slices that this names.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim, ResourceSlice};
use kube::api::ListParams;
use kube::{Api, Client};

use super::attributes::{Allocated, is_asked_for};
use crate::kube::client::Setback::{self, Lasting, NotYet};
use crate::kube::client::call;
use crate::spec::Claim;

/// A large cluster has thousands, of which we keep one.
const SLICES_AT_ONCE: u32 = 50;

/// The name of the ResourceClaim that the pod knows by this claim's name.
pub(super) async fn object_name(
    client: &Client,
    claim: &Claim,
    pod: &str,
) -> Result<String, Setback> {
    let (pods, name) = (Api::<Pod>::default_namespaced(client.clone()), &claim.name);
    let found = call(&format!("read the pod `{pod}` (--pod-name)"), pods.get(pod)).await?;
    let entries = found.spec.and_then(|it| it.resource_claims);
    let entry = entries.into_iter().flatten().find(|it| it.name == *name);
    let entry = entry.ok_or_else(|| {
        Lasting(format!(
            "the pod `{pod}` has no `{name}` among its resourceClaims; add it there"
        ))
    })?;
    let made = found.status.and_then(|it| it.resource_claim_statuses);
    let made = made.into_iter().flatten().find(|it| it.name == *name);
    (entry
        .resource_claim_name
        .or(made.and_then(|it| it.resource_claim_name)))
    .ok_or_else(|| NotYet("no ResourceClaim has been made from its template yet".into()))
}

pub(super) async fn devices(
    client: &Client,
    claim: &Claim,
    object: &str,
) -> Result<Vec<Allocated>, Setback> {
    let claims = Api::<ResourceClaim>::default_namespaced(client.clone());
    let found = call(
        &format!("read the ResourceClaim `{object}`"),
        claims.get(object),
    )
    .await?;
    let allocation = found.status.and_then(|it| it.allocation).ok_or_else(|| {
        NotYet(format!(
            "the ResourceClaim `{object}` is not allocated yet; the scheduler does that for a pod \
             that has it among its resourceClaims"
        ))
    })?;
    let results = allocation.devices.and_then(|it| it.results);
    let results = results.unwrap_or_default();
    let mut all = Vec::new();
    for result in results.iter().filter(|it| is_asked_for(claim, &it.request)) {
        all.push(describe(client, result).await?);
    }
    if all.is_empty() {
        let mut requests = Vec::from_iter(results.iter().map(|it| it.request.as_str()));
        requests.dedup();
        return Err(Lasting(format!(
            "the ResourceClaim `{object}` has no device for it; name one of its requests [{}]",
            requests.join(", ")
        )));
    }
    Ok(all)
}

async fn describe(
    client: &Client,
    result: &DeviceRequestAllocationResult,
) -> Result<Allocated, Setback> {
    let DeviceRequestAllocationResult {
        driver,
        pool,
        device,
        ..
    } = result;
    let slices = Api::<ResourceSlice>::all(client.clone());
    let options = ListParams::default().fields(&format!("spec.driver={driver}"));
    let mut options = options.limit(SLICES_AT_ONCE);
    // While a driver replaces a pool's slices, there are those of two generations.
    let mut newest = (i64::MIN, None);
    loop {
        let page = call("list the ResourceSlices", slices.list(&options)).await?;
        for slice in page
            .items
            .into_iter()
            .filter(|it| it.spec.pool.name == *pool)
        {
            let generation = slice.spec.pool.generation;
            let own = (slice.spec.devices.into_iter().flatten()).find(|it| it.name == *device);
            if (generation, own.is_some()) > (newest.0, newest.1.is_some()) {
                newest = (generation, own);
            }
        }
        match page.metadata.continue_.filter(|it| !it.is_empty()) {
            Some(token) => options = options.continue_token(&token),
            None => break,
        }
    }
    let found = newest.1.ok_or_else(|| {
        NotYet(format!(
            "no ResourceSlice of the pool `{pool}` has the device `{device}`; check that the \
             driver {driver} runs"
        ))
    })?;
    Ok(Allocated {
        driver: driver.clone(),
        name: found.name,
        attributes: found.attributes.unwrap_or_default(),
    })
}
