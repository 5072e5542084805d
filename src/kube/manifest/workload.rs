//! The objects around the pod, all named after the VM.

use serde_json::{Value, json};

use super::fields::{drop_nulls, label_from, unless_empty};
use super::findings::Findings;
use super::options::Options;
use super::{config, devices, mobility, pod, ports, security, storage, yaml};
use crate::spec::{Bytes, SpecErrors, VmSpec};

/// A label value holds 63 characters, and a StatefulSet adds 11 to its name for one.
const LONGEST_NAME: usize = 52;

#[derive(Debug)]
pub struct Workload {
    pub objects: Vec<Value>,
    pub warnings: Vec<String>,
}

impl Workload {
    /// `memory` is what the pod requests.
    pub fn new(spec: &VmSpec, memory: Bytes, options: &Options) -> Result<Self, SpecErrors> {
        let mut findings = Findings::default();
        let name = spec.name.as_str();
        check_name(name, &mut findings);
        mobility::check(spec, options, &mut findings);
        security::check(spec, options, &mut findings);
        let mut spec = spec.clone();
        devices::complete(&mut spec, &mut findings);
        let spec = &spec;
        let mut moved = VmSpec {
            on_termination: mobility::way(spec, options),
            ..spec.clone()
        };
        let storage = storage::relocate(&mut moved, options, &mut findings);
        let ports = ports::expose(&mut moved, &mut findings);
        let files = config::write(&moved, &mut findings);
        let pod = pod::describe(spec, memory, options, &storage, &ports, &mut findings);
        let labels =
            json!({"app.kubernetes.io/name": "vmrunner", "app.kubernetes.io/instance": name});
        let marks = marks(spec, &labels, &mut findings);
        let namespace = options.namespace.as_ref().or(spec.pod.namespace.as_ref());
        let mut metadata = marks.clone();
        (metadata["name"], metadata["namespace"]) = (json!(name), json!(namespace));
        let mut objects = devices::roles(spec, &metadata, &mut findings);
        objects.iter_mut().for_each(drop_nulls);
        let Findings {
            errors,
            mut warnings,
        } = findings;
        if !errors.is_empty() {
            return Err(SpecErrors(errors, None));
        }

        if options.claims {
            // With the spec's own labels, `kubectl apply --prune` could take them.
            metadata["labels"] = labels;
            let claim = |template: &Value| claim(template, name, &metadata);
            let objects = storage.claims.iter().map(claim).collect();
            return Ok(Self { objects, warnings });
        }
        let mut add = |version: &str, kind: &str, mut object: Value| {
            object["apiVersion"] = version.into();
            object["kind"] = kind.into();
            object["metadata"] = metadata.clone();
            drop_nulls(&mut object);
            objects.push(object);
        };
        add("v1", "ConfigMap", json!({"data": files.public}));
        // Even an empty Secret, or an older one's `config.yaml` would stay and hide the new one.
        add("v1", "Secret", json!({"data": files.secret}));
        if !ports.service.is_empty() {
            let service = json!({"selector": labels, "ports": ports.service});
            add("v1", "Service", json!({"spec": service}));
        } else if ports.has_pod_network {
            // Without a list of ports, only a headless one can lead to the guest.
            let service = json!({"selector": labels, "clusterIP": "None"});
            add("v1", "Service", json!({"spec": service}));
        }
        let template = json!({"metadata": marks, "spec": pod});
        if options.live_migration {
            // A standby is never ready, so the old pod must be told to end first.
            let order = json!({"maxSurge": 0, "maxUnavailable": 1});
            let deployment = json!({
                "replicas": 1,
                "selector": {"matchLabels": labels},
                "strategy": {"type": "RollingUpdate", "rollingUpdate": order},
                "template": template,
            });
            add("apps/v1", "Deployment", json!({"spec": deployment}));
            warnings.push(format!(
                "the pod waits for its claims, which the same command prints with --claims; if \
                 this VM has a StatefulSet, it also waits for `kubectl delete statefulset {name}`"
            ));
            return Ok(Self { objects, warnings });
        }
        // A StatefulSet starts no pod until the last one is gone. Its claims are not in the output
        // themselves, so `kubectl delete -f` leaves the disks and the TPM's state alone.
        let stateful_set = json!({
            "replicas": 1,
            "serviceName": name,
            "selector": {"matchLabels": labels},
            // Applying an edit must never reboot the guest.
            "updateStrategy": {"type": "OnDelete"},
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
            "template": template,
            "volumeClaimTemplates": storage.claims,
        });
        add("apps/v1", "StatefulSet", json!({"spec": stateful_set}));
        Ok(Self { objects, warnings })
    }

    pub fn to_yaml(&self) -> String {
        let documents: Vec<_> = self.objects.iter().map(yaml::document).collect();
        documents.join("---\n")
    }
}

/// The spec's labels and annotations, with `own` labels. Those alone select the pod, as a selector
/// cannot be edited.
fn marks(spec: &VmSpec, own: &Value, findings: &mut Findings) -> Value {
    let mut labels = json!(spec.pod.labels);
    for (key, value) in own.as_object().into_iter().flatten() {
        if labels.get(key).is_some_and(|written| written != value) {
            findings.warnings.push(format!(
                "metadata.labels: `{key}` selects the pod, so it stays {value}"
            ));
        }
        labels[key] = value.clone();
    }
    json!({"labels": labels, "annotations": unless_empty(spec.pod.annotations.clone())})
}

fn claim(template: &Value, vm: &str, metadata: &Value) -> Value {
    let mut claim = template.clone();
    claim["metadata"]["name"] = mobility::claim_name(template, vm).into();
    claim["metadata"]["namespace"] = metadata["namespace"].clone();
    for (key, value) in metadata["labels"].as_object().into_iter().flatten() {
        claim["metadata"]["labels"][key] = value.clone();
    }
    drop_nulls(&mut claim);
    claim
}

fn check_name(name: &str, findings: &mut Findings) {
    let starts_well = name.starts_with(|c: char| c.is_ascii_lowercase());
    if !starts_well || name != label_from(name, LONGEST_NAME) {
        findings.errors.push(format!(
            "metadata.name: `{name}` cannot name a pod and a Service; use up to \
             {LONGEST_NAME} lower-case letters, digits and inner dashes, starting with a letter"
        ));
    }
}
