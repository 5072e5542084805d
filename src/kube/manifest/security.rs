//! Who the pod runs as, and what it may do.

use serde_json::{Value, json};

use super::fields::unless_empty;
use super::findings::Findings;
use super::options::Options;
use super::ports::Ports;
use super::storage::Storage;
use crate::spec::{AcceleratorChoice, DiskKind, Link, Location, VmSpec};

pub fn needs_kvm(spec: &VmSpec) -> bool {
    spec.accelerator != AcceleratorChoice::Tcg
}

/// What keeps the pod of `--run-as` out of a `restricted` namespace.
pub fn check(spec: &VmSpec, options: &Options, findings: &mut Findings) {
    if options.run_as.is_none() || options.claims {
        return;
    }
    let mut refuse = |field: &str, need: &str, remedy: &str| {
        findings.errors.push(format!(
            "{field}: this needs {need}, which the `restricted` level of --run-as forbids; {remedy}"
        ));
    };
    if needs_kvm(spec) && options.kvm_resource.is_none() {
        let remedy = "name a device plugin's resource with --kvm-resource, or write `tcg`";
        refuse("spec.vm.accelerator", "a privileged pod", remedy);
    }
    for nic in &spec.networks {
        if matches!(nic.link, Link::Tap { .. }) {
            let remedy = "use a `user` network with `forwards`";
            refuse(&nic.field, "the node's network", remedy);
        }
    }
    for disk in &spec.disks {
        if disk.kind == DiskKind::HostDevice {
            let remedy = "use a `volumeClaimTemplate` that binds a local volume";
            refuse(&disk.field, "a path of the node", remedy);
        }
    }
    for cdrom in &spec.cdroms {
        if matches!(cdrom.image, Some(Location::Path(_))) {
            let remedy = "serve the image over http(s) and name that URL";
            refuse(&cdrom.field, "a path of the node", remedy);
        }
    }
    let has_block_claim = (spec.disks.iter()).any(|it| matches!(it.kind, DiskKind::Claim(_)));
    if has_block_claim || needs_kvm(spec) {
        findings.warnings.push(
            "the pod's user must be able to open its devices; if it cannot, set \
             `device_ownership_from_security_context` in the node's containerd or CRI-O"
                .into(),
        );
    }
}

pub fn of_pod(options: &Options, ports: &Ports) -> Option<Value> {
    let user = options.run_as?;
    // A capability that is added never reaches a user other than root.
    let low_ports = json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]);
    Some(json!({
        "runAsNonRoot": true,
        "runAsUser": user,
        "runAsGroup": user,
        // At every mount, so that what a root pod has written opens too.
        "fsGroup": user,
        "sysctls": ports.has_low_port.then_some(low_ports),
    }))
}

pub fn of_container(spec: &VmSpec, options: &Options, storage: &Storage, ports: &Ports) -> Value {
    let privileged = storage.uses_node_devices
        || (needs_kvm(spec) && options.kvm_resource.is_none())
        || (ports.on_node_network && options.tun_resource.is_none());
    if privileged {
        return json!({"privileged": true});
    }
    let capabilities = [
        ("NET_ADMIN", ports.on_node_network),
        (
            "NET_BIND_SERVICE",
            ports.has_low_port && options.run_as.is_none(),
        ),
        // The node's files may belong to anyone.
        ("DAC_OVERRIDE", !storage.node_volumes.is_empty()),
    ];
    let needed = capabilities.into_iter().filter(|(_, needed)| *needed);
    let added: Vec<_> = needed.map(|(name, _)| name).collect();
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"], "add": unless_empty(added)},
        "readOnlyRootFilesystem": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}
