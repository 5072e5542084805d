//! What a spec says about its pod.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::spec::of_host::ClaimSource;

/// What `vmrunner manifest` makes the pod from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodWishes {
    pub namespace: Option<String>,
    /// `None` where the spec names no image, or the Java runner's.
    pub image: Option<String>,
    pub pull_policy: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Option<serde_json::Value>,
    pub resources: Option<serde_json::Value>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub priority_class: Option<String>,
    pub pull_secrets: Vec<String>,
    /// By their names in the pod. The runner reads these too.
    pub resource_claims: BTreeMap<String, ClaimSource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
    pub toleration_seconds: Option<u32>,
}
