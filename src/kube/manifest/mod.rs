//! The Kubernetes objects that run a spec without an operator.
//!
//! `storage` and `ports` move the spec from a host into a pod, `config` writes the moved spec as
//! a manifest again, and `pod` describes the pod that runs it. None of this does I/O.

mod config;
mod pod;
mod ports;
mod storage;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::{
    StatefulSet, StatefulSetPersistentVolumeClaimRetentionPolicy, StatefulSetSpec,
    StatefulSetUpdateStrategy,
};
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, PodSpec, PodTemplateSpec, Secret, Service, ServicePort,
    ServiceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde_json::{Value, json};

use crate::spec::{Bytes, SpecErrors, VmSpec};

/// A label value holds 63 characters, and a StatefulSet adds 11 to its name for one.
const LONGEST_NAME: usize = 52;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// The runner's image, in place of the spec's `image`
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    /// The namespace, in place of the spec's `metadata.namespace`
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The storage class of the claims [default: the cluster's]
    #[arg(long, value_name = "CLASS")]
    pub storage_class: Option<String>,
    /// Get /dev/kvm from this resource of a device plugin, not from a privileged pod
    #[arg(long, value_name = "RESOURCE")]
    pub kvm_resource: Option<String>,
    /// The same for /dev/net/tun, which a bridge needs
    #[arg(long, value_name = "RESOURCE")]
    pub tun_resource: Option<String>,
}

#[derive(Debug)]
pub struct Workload {
    pub objects: Vec<Value>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Findings {
    errors: Vec<String>,
    warnings: Vec<String>,
}

impl Workload {
    /// `memory` is what the pod requests.
    pub fn new(spec: &VmSpec, memory: Bytes, options: &Options) -> Result<Self, SpecErrors> {
        let mut findings = Findings::default();
        let names = Names::new(spec, options, &mut findings);
        let mut moved = spec.clone();
        let storage = storage::relocate(&mut moved, options, &mut findings);
        let ports = ports::expose(&mut moved, &mut findings);
        let files = config::write(&moved, &mut findings);
        let pod = pod::describe(spec, memory, options, &storage, &ports, &mut findings);
        if !findings.errors.is_empty() {
            return Err(SpecErrors(findings.errors));
        }

        // Even an empty Secret, or an older one's `config.yaml` would stay and hide the new one.
        let mut objects = vec![
            json!(names.config_map(files.public)),
            json!(names.secret(files.secret)),
        ];
        if !ports.service.is_empty() {
            objects.push(json!(names.service(ports.service)));
        }
        objects.push(json!(names.stateful_set(pod, storage.claims)));
        Ok(Self {
            objects,
            warnings: findings.warnings,
        })
    }

    pub fn to_yaml(&self) -> String {
        let documents: Vec<_> = self.objects.iter().map(yaml::document).collect();
        documents.join("---\n")
    }
}

/// Every object is named after the VM.
struct Names {
    name: String,
    namespace: Option<String>,
}

impl Names {
    fn new(spec: &VmSpec, options: &Options, findings: &mut Findings) -> Self {
        let name = spec.name.to_string();
        let starts_well = name.starts_with(|c: char| c.is_ascii_lowercase());
        if !starts_well || name != label_from(&name, LONGEST_NAME) {
            findings.errors.push(format!(
                "metadata.name: `{name}` cannot name a pod and a Service; use up to \
                 {LONGEST_NAME} lower-case letters, digits and inner dashes, starting with a letter"
            ));
        }
        let namespace = options.namespace.as_ref().or(spec.pod.namespace.as_ref());
        Self {
            name,
            namespace: namespace.cloned(),
        }
    }

    fn labels(&self) -> Option<BTreeMap<String, String>> {
        Some(BTreeMap::from([
            ("app.kubernetes.io/name".into(), "vmrunner".into()),
            ("app.kubernetes.io/instance".into(), self.name.clone()),
        ]))
    }

    fn metadata(&self) -> ObjectMeta {
        ObjectMeta {
            name: Some(self.name.clone()),
            namespace: self.namespace.clone(),
            labels: self.labels(),
            ..Default::default()
        }
    }

    fn config_map(&self, files: BTreeMap<String, String>) -> ConfigMap {
        ConfigMap {
            metadata: self.metadata(),
            data: Some(files),
            ..Default::default()
        }
    }

    fn secret(&self, files: BTreeMap<String, ByteString>) -> Secret {
        Secret {
            metadata: self.metadata(),
            data: Some(files),
            ..Default::default()
        }
    }

    fn service(&self, ports: Vec<ServicePort>) -> Service {
        Service {
            metadata: self.metadata(),
            spec: Some(ServiceSpec {
                selector: self.labels(),
                ports: Some(ports),
                ..Default::default()
            }),
            status: None,
        }
    }

    /// A StatefulSet starts no pod until the last one is gone. Its claims are not in the output
    /// themselves, so `kubectl delete -f` leaves the disks and the TPM's state alone.
    fn stateful_set(&self, pod: PodSpec, claims: Vec<PersistentVolumeClaim>) -> StatefulSet {
        let spec = StatefulSetSpec {
            replicas: Some(1),
            service_name: Some(self.name.clone()),
            selector: LabelSelector {
                match_labels: self.labels(),
                match_expressions: None,
            },
            // Applying an edit must never reboot the guest.
            update_strategy: Some(StatefulSetUpdateStrategy {
                type_: Some("OnDelete".into()),
                rolling_update: None,
            }),
            persistent_volume_claim_retention_policy: Some(
                StatefulSetPersistentVolumeClaimRetentionPolicy {
                    when_deleted: Some("Retain".into()),
                    when_scaled: Some("Retain".into()),
                },
            ),
            template: PodTemplateSpec {
                metadata: Some(ObjectMeta {
                    labels: self.labels(),
                    ..Default::default()
                }),
                spec: Some(pod),
            },
            volume_claim_templates: Some(claims),
            ..Default::default()
        };
        StatefulSet {
            metadata: self.metadata(),
            spec: Some(spec),
            status: None,
        }
    }
}

/// The nearest DNS label, which may be empty.
fn label_from(text: &str, longest: usize) -> String {
    let plain = |c: char| match c {
        c if c.is_ascii_alphanumeric() => c.to_ascii_lowercase(),
        _ => '-',
    };
    let label: String = text.chars().take(longest).map(plain).collect();
    label.trim_matches('-').into()
}

/// `None` for an empty list or map, which then stays out of the output.
fn unless_empty<T: Default + PartialEq>(collection: T) -> Option<T> {
    (collection != T::default()).then_some(collection)
}
