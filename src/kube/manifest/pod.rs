//! The pod: its privileges, resources, probes and place.

use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapProjection, Container, EnvVar, ExecAction, PodSpec, Probe,
    ProjectedVolumeSource, ResourceRequirements, SeccompProfile, SecretProjection, SecurityContext,
    Volume, VolumeProjection,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ports::Ports;
use super::storage::{DATA_VOLUME, Storage, mount};
use super::{Findings, Options, unless_empty};
use crate::spec::{AcceleratorChoice, Bytes, VmSpec};

const CONFIG_VOLUME: &str = "/etc/opt/vmrunner";
const RUNTIME_VOLUME: &str = "/run/vmrunner";
/// After `powerdownTimeout`, QEMU has 10 s to end and flush, and swtpm ends after it.
const GRACE_BEYOND_TIMEOUT: i64 = 30;
const WEEK: i32 = 7 * 24 * 3600;

pub fn describe(
    spec: &VmSpec,
    memory: Bytes,
    options: &Options,
    storage: &Storage,
    ports: &Ports,
    findings: &mut Findings,
) -> PodSpec {
    let own_mounts = [
        mount("config", CONFIG_VOLUME.as_ref(), true),
        mount("runtime", RUNTIME_VOLUME.as_ref(), false),
        mount("tmp", "/tmp".as_ref(), false),
    ];
    let own_volumes = [config_volume(spec), scratch("runtime"), scratch("tmp")];
    let container = Container {
        name: "vmrunner".into(),
        image: image(spec, options, findings),
        image_pull_policy: spec.pod.pull_policy.clone(),
        // Folders below the volumes' roots, whose owner and mode are not ours to choose.
        env: Some(vec![
            variable("VMRUNNER_DATA_DIR", format!("{DATA_VOLUME}/{}", spec.name)),
            variable(
                "VMRUNNER_RUNTIME_DIR",
                format!("{RUNTIME_VOLUME}/{}", spec.name),
            ),
        ]),
        ports: unless_empty(ports.container.clone()),
        resources: Some(resources(spec, memory, options, ports, findings)),
        security_context: Some(privileges(spec, options, storage, ports)),
        volume_mounts: Some([&own_mounts[..], &storage.mounts].concat()),
        volume_devices: unless_empty(storage.devices.clone()),
        // The others wait for this one, so a first download may take as long as it likes.
        startup_probe: Some(probe("ready", 5, WEEK / 5)),
        readiness_probe: Some(probe("ready", 30, 1)),
        liveness_probe: Some(probe("live", 60, 5)),
        ..Default::default()
    };

    let mut node_selector = spec.pod.node_selector.clone();
    // `nodeName` would skip the scheduler, which binds claims that wait for their first pod.
    node_selector.extend((spec.host.clone()).map(|host| ("kubernetes.io/hostname".into(), host)));
    let on_node_network = ports.on_node_network;
    PodSpec {
        containers: vec![container],
        volumes: Some([&own_volumes[..], &storage.node_volumes].concat()),
        node_selector: unless_empty(node_selector),
        affinity: typed(&spec.pod.affinity, "spec.affinity", findings),
        host_network: on_node_network.then_some(true),
        dns_policy: on_node_network.then(|| "ClusterFirstWithHostNet".into()),
        termination_grace_period_seconds: Some(
            i64::from(spec.powerdown_timeout) + GRACE_BEYOND_TIMEOUT,
        ),
        automount_service_account_token: Some(false),
        // A Service named `vmrunner-x` would otherwise set variables that we read.
        enable_service_links: Some(false),
        ..Default::default()
    }
}

fn image(spec: &VmSpec, options: &Options, findings: &mut Findings) -> Option<String> {
    let image = options.image.clone().or_else(|| spec.pod.image.clone());
    if image.is_none() {
        findings.errors.push(
            "spec.image: no image of vmrunner is named, and the schema's default is the Java \
             runner's; in vmrunner's source folder, run `podman build -t REGISTRY/vmrunner . && \
             podman push REGISTRY/vmrunner`, then pass `--image REGISTRY/vmrunner`"
                .into(),
        );
    }
    image
}

fn needs_kvm(spec: &VmSpec) -> bool {
    spec.accelerator != AcceleratorChoice::Tcg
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
    if !limits.contains_key("memory") {
        let requests = resources.requests.get_or_insert_default();
        let request = requests.entry("memory".into());
        request.or_insert_with(|| Quantity(memory.to_string()));
    }
    let kvm = options.kvm_resource.iter().filter(|_| needs_kvm(spec));
    let tun = options
        .tun_resource
        .iter()
        .filter(|_| ports.on_node_network);
    limits.extend((kvm.chain(tun)).map(|device| (device.clone(), Quantity("1".into()))));
    resources.limits = unless_empty(limits);
    resources
}

fn privileges(
    spec: &VmSpec,
    options: &Options,
    storage: &Storage,
    ports: &Ports,
) -> SecurityContext {
    let privileged = storage.uses_node_devices
        || (needs_kvm(spec) && options.kvm_resource.is_none())
        || (ports.on_node_network && options.tun_resource.is_none());
    if privileged {
        return SecurityContext {
            privileged: Some(true),
            ..Default::default()
        };
    }
    let low_port = ports.container.iter().any(|p| p.container_port < 1024);
    let capabilities = [
        ("NET_ADMIN", ports.on_node_network),
        ("NET_BIND_SERVICE", low_port),
        // The node's files may belong to anyone.
        ("DAC_OVERRIDE", !storage.node_volumes.is_empty()),
    ];
    let needed = capabilities.into_iter().filter(|(_, needed)| *needed);
    SecurityContext {
        allow_privilege_escalation: Some(false),
        capabilities: Some(Capabilities {
            drop: Some(vec!["ALL".into()]),
            add: unless_empty(needed.map(|(name, _)| name.into()).collect()),
        }),
        read_only_root_filesystem: Some(true),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..Default::default()
    }
}

/// A command, as a port would be open on the node whenever the pod shares its network. A failed
/// liveness probe means SIGTERM and the whole grace period, so it never cuts a stop short.
fn probe(question: &str, period: i32, failures: i32) -> Probe {
    Probe {
        exec: Some(ExecAction {
            command: Some(["vmrunner", "probe", question].map(String::from).into()),
        }),
        period_seconds: Some(period),
        timeout_seconds: Some(20),
        failure_threshold: Some(failures),
        ..Default::default()
    }
}

fn config_volume(spec: &VmSpec) -> Volume {
    let config_map = VolumeProjection {
        config_map: Some(ConfigMapProjection {
            name: spec.name.to_string(),
            ..Default::default()
        }),
        ..Default::default()
    };
    let secret = VolumeProjection {
        secret: Some(SecretProjection {
            name: spec.name.to_string(),
            // So that a Secret which a later edit brings reaches the running pod.
            optional: Some(true),
            items: None,
        }),
        ..Default::default()
    };
    Volume {
        name: "config".into(),
        projected: Some(ProjectedVolumeSource {
            sources: Some(vec![config_map, secret]),
            default_mode: None,
        }),
        ..Default::default()
    }
}

fn scratch(name: &str) -> Volume {
    Volume {
        name: name.into(),
        empty_dir: Some(Default::default()),
        ..Default::default()
    }
}

fn variable(name: &str, value: String) -> EnvVar {
    EnvVar {
        name: name.into(),
        value: Some(value),
        value_from: None,
    }
}

fn typed<T: DeserializeOwned>(
    value: &Option<Value>,
    field: &str,
    findings: &mut Findings,
) -> Option<T> {
    T::deserialize(value.as_ref()?)
        .map_err(|error| findings.errors.push(format!("{field}: {error}")))
        .ok()
}
