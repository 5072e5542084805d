//! The pod: its resources, probes and place.

use k8s_openapi::api::core::v1::{Affinity, ResourceClaim, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::fields::unless_empty;
use super::findings::Findings;
use super::options::Options;
use super::ports::Ports;
use super::security::{self, needs_kvm};
use super::storage::{DATA_VOLUME, Storage, mount};
use super::{devices, mobility};
use crate::spec::{Bytes, VmSpec};

const CONFIG_VOLUME: &str = "/etc/opt/vmrunner";
const RUNTIME_VOLUME: &str = "/run/vmrunner";
/// After `powerdownTimeout`, QEMU has 10 s to end and flush, and swtpm ends after it.
const GRACE_BEYOND_TIMEOUT: i64 = 30;
const WEEK: i32 = 7 * 24 * 3600;
/// Guests are idle most of the time, and a pod may use more than it requests.
const MILLICORES_PER_CPU: u32 = 100;

pub fn describe(
    spec: &VmSpec,
    memory: Bytes,
    options: &Options,
    storage: &Storage,
    ports: &Ports,
    findings: &mut Findings,
) -> Value {
    let name = &spec.name;
    let own_mounts = [
        mount("config", CONFIG_VOLUME.as_ref(), true),
        mount("runtime", RUNTIME_VOLUME.as_ref(), false),
        mount("tmp", "/tmp".as_ref(), false),
    ];
    let own_volumes = [
        json!({"name": "config", "projected": {"sources": [
            {"configMap": {"name": name}},
            // Optional, so that a Secret which a later edit brings reaches the running pod.
            {"secret": {"name": name, "optional": true}},
        ]}}),
        json!({"name": "runtime", "emptyDir": {}}),
        json!({"name": "tmp", "emptyDir": {}}),
    ];
    let mounts = [&own_mounts[..], &storage.mounts].concat();
    let mut volumes = [
        &own_volumes[..],
        &storage.node_volumes,
        &storage.shared_volumes,
    ]
    .concat();
    let mut affinity = json!(typed::<Affinity>(
        &spec.pod.affinity,
        "spec.affinity",
        findings
    ));
    if options.live_migration {
        let volume = |claim: &Value| {
            let source = json!({"claimName": mobility::claim_name(claim, name.as_str())});
            json!({"name": claim["metadata"]["name"], "persistentVolumeClaim": source})
        };
        volumes.extend(storage.claims.iter().map(volume));
        mobility::exclude_stateful_set(name.as_str(), &mut affinity);
    }
    // Folders below the volumes' roots, whose owner and mode are not ours to choose.
    let mut variables = vec![
        json!({"name": "VMRUNNER_DATA_DIR", "value": format!("{DATA_VOLUME}/{name}")}),
        json!({"name": "VMRUNNER_RUNTIME_DIR", "value": format!("{RUNTIME_VOLUME}/{name}")}),
    ];
    variables.extend(mobility::variables(spec, options));
    let has_claims = devices::has_claims(spec);
    // On the node's network, the host's name is the node's.
    let pod_name = json!({"fieldRef": {"fieldPath": "metadata.name"}});
    variables
        .extend(has_claims.then(|| json!({"name": "VMRUNNER_POD_NAME", "valueFrom": pod_name})));
    // On the node's network, they would keep a standby off the holder's node.
    let lists_ports = !(options.live_migration && ports.on_node_network);
    // The Service finds a guest that has moved only at the next of these.
    let between_first_probes = if options.live_migration { 1 } else { 5 };
    let container = json!({
        "name": "vmrunner",
        "image": image(spec, options, findings),
        "imagePullPolicy": spec.pod.pull_policy,
        "env": variables,
        "ports": unless_empty(ports.container.clone()).filter(|_| lists_ports),
        "resources": resources(spec, memory, options, ports, findings),
        "securityContext": security::of_container(spec, options, storage, ports),
        "volumeMounts": mounts,
        "volumeDevices": unless_empty(storage.devices.clone()),
        // The others wait for this one, so a download or a standby may take as long as it likes.
        "startupProbe": probe("ready", between_first_probes, WEEK / between_first_probes),
        "readinessProbe": probe("ready", 30, 1),
        "livenessProbe": probe("live", 60, 5),
    });

    let mut node_selector = spec.pod.node_selector.clone();
    // `nodeName` would skip the scheduler, which binds claims that wait for their first pod.
    node_selector.extend((spec.host.clone()).map(|host| ("kubernetes.io/hostname".into(), host)));
    let secrets = spec.pod.pull_secrets.iter();
    json!({
        "containers": [container],
        "securityContext": security::of_pod(options, ports),
        "imagePullSecrets": unless_empty(Vec::from_iter(secrets.map(|name| json!({"name": name})))),
        "priorityClassName": spec.pod.priority_class,
        "tolerations": unless_empty(spec.pod.tolerations.clone()),
        "volumes": volumes,
        "nodeSelector": unless_empty(node_selector),
        "affinity": affinity,
        "hostNetwork": ports.on_node_network.then_some(true),
        "dnsPolicy": ports.on_node_network.then_some("ClusterFirstWithHostNet"),
        "terminationGracePeriodSeconds": i64::from(spec.powerdown_timeout) + GRACE_BEYOND_TIMEOUT,
        "resourceClaims": devices::resource_claims(spec),
        "serviceAccountName": has_claims.then_some(name),
        "automountServiceAccountToken": has_claims,
        // A Service named `vmrunner-x` would otherwise set variables that we read.
        "enableServiceLinks": false,
    })
}

fn image(spec: &VmSpec, options: &Options, findings: &mut Findings) -> Option<String> {
    let image = options.image.clone().or_else(|| spec.pod.image.clone());
    if image.is_none() && !options.claims {
        findings.errors.push(
            "spec.image: no image of vmrunner is named, and the schema's default is the Java \
             runner's; in vmrunner's source folder, run `podman build -t REGISTRY/vmrunner . && \
             podman push REGISTRY/vmrunner`, then pass `--image REGISTRY/vmrunner`"
                .into(),
        );
    }
    image
}

fn resources(
    spec: &VmSpec,
    memory: Bytes,
    options: &Options,
    ports: &Ports,
    findings: &mut Findings,
) -> ResourceRequirements {
    let mut resources: ResourceRequirements =
        typed(&spec.pod.resources, "spec.resources", findings).unwrap_or_default();
    let mut limits = resources.limits.take().unwrap_or_default();
    // A limit alone is also the request, and a request above it would be refused.
    let cpu = format!("{}m", spec.cpus.current * MILLICORES_PER_CPU);
    for (resource, amount) in [("memory", memory.to_string()), ("cpu", cpu)] {
        if !limits.contains_key(resource) {
            let requests = resources.requests.get_or_insert_default();
            requests.entry(resource.into()).or_insert(Quantity(amount));
        }
    }
    let kvm = options.kvm_resource.iter().filter(|_| needs_kvm(spec));
    let tun = options
        .tun_resource
        .iter()
        .filter(|_| ports.on_node_network);
    limits.extend((kvm.chain(tun)).map(|device| (device.clone(), Quantity("1".into()))));
    resources.limits = unless_empty(limits);
    // The pod has no other claims than those of its devices.
    let claims = devices::claims(spec).map(|it| ResourceClaim {
        name: it.name.clone(),
        request: it.request.clone(),
    });
    resources.claims = unless_empty(claims.collect()).or(resources.claims);
    resources
}

/// A command, as a port would be open on the node whenever the pod shares its network. A failed
/// liveness probe means SIGTERM and the whole grace period, so it never cuts a stop short.
fn probe(question: &str, period: i32, failures: i32) -> Value {
    json!({
        "exec": {"command": ["vmrunner", "probe", question]},
        "periodSeconds": period,
        "timeoutSeconds": 20,
        "failureThreshold": failures,
    })
}

/// What the spec passes on unread must be what Kubernetes takes there.
fn typed<T: DeserializeOwned>(
    value: &Option<Value>,
    field: &str,
    findings: &mut Findings,
) -> Option<T> {
    T::deserialize(value.as_ref()?)
        .map_err(|error| findings.errors.push(format!("{field}: {error}")))
        .ok()
}
