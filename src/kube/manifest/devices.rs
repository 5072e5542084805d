//! The pod's claims, and the least that its runner must be allowed in order to read them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fields::unless_empty;
use super::findings::Findings;
use crate::kube::permissions::{self, Permission};
use crate::spec::{Claim, ClaimSource, HostDevice, VmSpec};

const RBAC: &str = "rbac.authorization.k8s.io";

pub fn claims(spec: &VmSpec) -> impl Iterator<Item = &Claim> {
    spec.devices.iter().filter_map(HostDevice::claim)
}

pub fn has_claims(spec: &VmSpec) -> bool {
    claims(spec).next().is_some()
}

/// Leaves the spec with exactly the claims that its devices name.
pub fn complete(spec: &mut VmSpec, findings: &mut Findings) {
    let names = BTreeSet::from_iter(claims(spec).map(|it| it.name.clone()));
    let sources = &mut spec.pod.resource_claims;
    for (name, _) in sources.extract_if(.., |name, _| !names.contains(name)) {
        findings.warnings.push(format!(
            "spec.resourceClaims: no device names `{name}`, so the pod does not claim it"
        ));
    }
    for name in names {
        (sources.entry(name.clone())).or_insert(ClaimSource::Named(name));
    }
}

/// As a pod and a manifest have them.
pub fn resource_claims(spec: &VmSpec) -> Option<Vec<Value>> {
    let entry = |(name, source)| {
        let mut entry = json!(source);
        entry["name"] = json!(name);
        entry
    };
    unless_empty(spec.pod.resource_claims.iter().map(entry).collect())
}

/// `metadata` is that of the VM's other objects.
pub fn roles(spec: &VmSpec, metadata: &Value, findings: &mut Findings) -> Vec<Value> {
    if !has_claims(spec) {
        return Vec::new();
    }
    let (name, Some(namespace)) = (&spec.name, metadata["namespace"].as_str()) else {
        findings.errors.push(
            "metadata.namespace: the cluster role for a claim must name the pod's namespace; \
             write it, or pass --namespace"
                .into(),
        );
        return Vec::new();
    };
    let needed = permissions::for_claims(claims(spec), spec, &format!("{name}-0"));
    let mut cluster_wide = metadata.clone();
    cluster_wide["name"] = json!(format!("vmrunner:{namespace}:{name}"));
    cluster_wide["namespace"] = Value::Null;
    let rule = |it: &Permission| {
        json!({
            "apiGroups": [it.group],
            "resources": [it.resource],
            "resourceNames": it.name.as_ref().map(|name| [name]),
            "verbs": [it.verb],
        })
    };
    let mut objects =
        vec![json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})];
    for (kind, metadata, is_wide) in [
        ("Role", metadata, false),
        ("ClusterRole", &cluster_wide, true),
    ] {
        let rules = needed.iter().filter(|it| it.is_cluster_wide() == is_wide);
        let version = format!("{RBAC}/v1");
        objects.push(json!({
            "apiVersion": version,
            "kind": kind,
            "metadata": metadata,
            "rules": Vec::from_iter(rules.map(rule)),
        }));
        objects.push(json!({
            "apiVersion": version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        }));
    }
    objects
}
