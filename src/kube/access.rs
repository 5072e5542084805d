//! For `doctor`: asks the API server whether the runner may do all that its spec needs.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};

use super::claims;
use super::client::{Setback, call, connect};
use super::permissions::{self, Permission};
use crate::api::Exit;
use crate::host::{Findings, Verdict};
use crate::spec::{HostDevice, VmSpec};

pub async fn review(spec: &VmSpec, pod: Option<&str>, findings: &mut Findings) {
    let claims = spec.devices.iter().filter_map(HostDevice::claim);
    let claims = claims.filter(|it| !claims::has_metadata(it, spec));
    let for_claims = permissions::for_claims(claims, spec, &claims::pod_name(pod));
    let for_claims = for_claims.into_iter().map(|it| (it, None));
    let for_reports = spec.cluster.iter().flat_map(|cluster| {
        let all = permissions::for_reports(spec).into_iter();
        all.map(|it| (it, Some(cluster.namespace.as_str())))
    });
    let needed = Vec::from_iter(for_claims.chain(for_reports));
    if needed.is_empty() {
        return;
    }
    let client = match connect().await {
        Ok(client) => client,
        Err(why) => return findings.add("access", Verdict::Note, format!("not reviewed: {why}")),
    };
    for (permission, of_reports) in needed {
        let namespace = of_reports.unwrap_or(client.default_namespace());
        let place = match permission.is_cluster_wide() {
            true => "the cluster".to_owned(),
            false => format!("namespace {namespace}"),
        };
        // A VM runs without its reports.
        let lack = of_reports.map_or(Verdict::Failure(Exit::HostNotReady), |_| Verdict::Warning);
        match is_allowed(&client, &permission, namespace).await {
            Ok(true) => findings.fine("access", format!("may {permission} in {place}")),
            Ok(false) => findings.add(
                "access",
                lack,
                format!("may not {permission} in {place}; grant that to the pod's service account"),
            ),
            Err(setback) => return findings.warn("access", setback.text()),
        }
    }
}

async fn is_allowed(client: &Client, asked: &Permission, namespace: &str) -> Result<bool, Setback> {
    let (resource, subresource) = asked
        .resource
        .split_once('/')
        .unwrap_or((asked.resource, ""));
    let attributes = ResourceAttributes {
        group: Some(asked.group.into()),
        resource: Some(resource.into()),
        subresource: Some(subresource.into()),
        verb: Some(asked.verb.into()),
        name: asked.name.clone(),
        namespace: (!asked.is_cluster_wide()).then(|| namespace.into()),
        ..ResourceAttributes::default()
    };
    let question = SelfSubjectAccessReview {
        spec: SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        },
        ..SelfSubjectAccessReview::default()
    };
    let (reviews, options) = (Api::all(client.clone()), PostParams::default());
    let answer = call(
        "ask for an access review",
        reviews.create(&options, &question),
    )
    .await?;
    Ok(answer.status.is_some_and(|it| it.allowed))
}
