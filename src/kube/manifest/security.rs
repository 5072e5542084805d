//! Who the pod runs as, and what it may do.

use serde_json::{Map, Value, json};

use super::fields::unless_empty;
use super::findings::Findings;
use super::options::Options;
use super::ports::Ports;
use super::storage::Storage;
use crate::spec::{AcceleratorChoice, DiskKind, Link, Location, VmSpec};

const OWN_PROFILE: &str = "name a profile of the nodes that allows one with --seccomp-profile";
const RESTRICTED_VOLUMES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];
/// For a root virtiofsd to enter its folder, to act as the guest's users, and to drop the rest.
const FOR_SHARES: [&str; 9] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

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
        } else if nic.link == (Link::Pod {}) && options.seccomp_profile.is_none() {
            let remedy = format!("{OWN_PROFILE}, or use a `user` network with `forwards`");
            refuse(&nic.field, "a user namespace for passt", &remedy);
        }
    }
    for share in &spec.shares {
        let kinds = share
            .volume
            .iter()
            .flat_map(Value::as_object)
            .flat_map(Map::keys);
        match kinds.last() {
            None => refuse(&share.field, "a path of the node", "give it a `volume`"),
            Some(kind) if !RESTRICTED_VOLUMES.contains(&kind.as_str()) => {
                let remedy = "use a `persistentVolumeClaim` that binds it";
                refuse(&share.field, &format!("a `{kind}` volume"), remedy);
            }
            Some(_) if options.seccomp_profile.is_none() => {
                refuse(&share.field, "a user namespace for virtiofsd", OWN_PROFILE);
            }
            Some(_) => {}
        }
    }
    for device in spec.devices.iter().filter(|it| it.claim().is_none()) {
        let remedy = match device.usb() {
            Some(_) => "use SPICE's USB redirection",
            None => "use a `claim`",
        };
        refuse(&device.field, "a privileged pod", remedy);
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
    if spec.kernel.is_some() {
        let remedy = "boot from a disk image that has the kernel, with a `source` URL";
        refuse("spec.vm.kernel", "a path of the node", remedy);
    }
    let has_block_claim = (spec.disks.iter()).any(|it| matches!(it.kind, DiskKind::Claim(_)));
    if spec.has_vfio() {
        findings.warnings.push(
            "QEMU must lock all of the guest's RAM for a device of the host; set LimitMEMLOCK to \
             `infinity` for the node's containerd or CRI-O"
                .into(),
        );
    }
    if has_block_claim || needs_kvm(spec) || spec.has_vfio() {
        findings.warnings.push(
            "the pod's user must be able to open its devices; if it cannot, set \
             `device_ownership_from_security_context` in the node's containerd or CRI-O"
                .into(),
        );
    }
}

pub fn of_pod(options: &Options, ports: &Ports) -> Option<Value> {
    let user = options.run_as;
    // A capability that is added never reaches passt, or a user other than root.
    let needs_sysctl = ports.has_pod_network || (ports.has_low_port && user.is_some());
    let mut sysctls = vec![json!({"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"})];
    // These alone do not reach the guest.
    let ephemeral = json!({"name": "net.ipv4.ip_local_port_range", "value": "61000 65535"});
    sysctls.extend(ports.has_pod_network.then_some(ephemeral));
    (user.is_some() || needs_sysctl).then(|| {
        json!({
            "runAsNonRoot": user.map(|_| true),
            "runAsUser": user,
            "runAsGroup": user,
            // At every mount, so that what a root pod has written opens too.
            "fsGroup": user,
            "sysctls": needs_sysctl.then_some(sysctls),
        })
    })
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
        ("IPC_LOCK", spec.has_vfio() && options.run_as.is_none()),
    ];
    let needed = capabilities.into_iter().filter(|(_, needed)| *needed);
    let mut added: Vec<_> = needed.map(|(name, _)| name).collect();
    if !spec.shares.is_empty() && options.run_as.is_none() {
        added.retain(|it| !FOR_SHARES.contains(it));
        added.extend(FOR_SHARES);
    }
    // The runtime's default profiles forbid passt the sandbox without which it does not start.
    let profile = |own: &Option<String>| match own {
        Some(name) => Some(json!({"type": "Localhost", "localhostProfile": name})),
        None => (ports.has_pod_network && options.run_as.is_none())
            .then(|| json!({"type": "Unconfined"})),
    };
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"], "add": unless_empty(added)},
        "readOnlyRootFilesystem": true,
        "seccompProfile": profile(&options.seccomp_profile).unwrap_or(json!({"type": "RuntimeDefault"})),
        "appArmorProfile": profile(&options.apparmor_profile),
    })
}
