//! What a pod needs for its guest to outlive it.

use serde_json::{Value, json};

use super::findings::Findings;
use super::options::Options;
use crate::machine::blockers::{blockers, refusal};
use crate::spec::{OnTermination, VmSpec};

pub const SAVE_VOLUME: &str = "/var/lib/vmrunner-saved";

/// What SIGTERM will mean in the pod.
pub fn way(spec: &VmSpec, options: &Options) -> OnTermination {
    match spec.on_termination {
        _ if options.live_migration => OnTermination::Handover,
        // A StatefulSet starts no standby.
        OnTermination::Handover => OnTermination::Save,
        way => way,
    }
}

pub fn check(spec: &VmSpec, options: &Options, findings: &mut Findings) {
    let (way, found) = (way(spec, options), blockers(spec, &[]));
    if way != OnTermination::Powerdown && !found.is_empty() {
        findings.errors.push(refusal(&found, way.name()));
    }
    if spec.on_termination == OnTermination::Handover && !options.live_migration {
        findings.warnings.push(
            "spec.vm.onTermination: a hand-over needs --live-migration; here the guest is saved"
                .into(),
        );
    }
}

pub fn variables(spec: &VmSpec, options: &Options) -> Vec<Value> {
    let given = |name: &str, value: &str| json!({"name": name, "value": value});
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mut all = Vec::new();
    if way(spec, options) != OnTermination::Powerdown {
        all.push(given(
            "VMRUNNER_SAVE_DIR",
            &format!("{SAVE_VOLUME}/{}", spec.name),
        ));
        all.push(field("VMRUNNER_NODE_NAME", "spec.nodeName"));
    }
    if options.live_migration {
        all.push(given("VMRUNNER_TAKE_OVER", "true"));
        all.push(field("VMRUNNER_ADVERTISE", "status.podIP"));
    }
    all
}

/// Keeps the pod from being placed anywhere while that of a StatefulSet of this VM exists, and the
/// reverse.
pub fn exclude_stateful_set(name: &str, affinity: &mut Value) {
    let term = json!({
        "labelSelector": {"matchLabels": {"statefulset.kubernetes.io/pod-name": format!("{name}-0")}},
        "topologyKey": "kubernetes.io/os",
    });
    match &mut affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] {
        Value::Array(terms) => terms.push(term),
        terms => *terms = json!([term]),
    }
}

/// As a StatefulSet names them, so that a VM keeps its claims when it changes between the two.
pub fn claim_name(template: &Value, vm: &str) -> String {
    let volume = template["metadata"]["name"].as_str().unwrap_or_default();
    format!("{volume}-{vm}-0")
}
