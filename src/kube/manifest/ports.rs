//! Makes forwards and displays listen on the pod's address, and lists them for a Service.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::findings::Findings;
use crate::spec::{Forward, Link, Protocol, Spice, VmSpec};

/// `hostPort: 0` becomes this plus the guest's port, as a container's ports are fixed.
const CHOSEN_PORTS: u16 = 10_000;

#[derive(Default)]
pub struct Ports {
    /// A bridge is the node's, so the pod must share the node's network.
    pub on_node_network: bool,
    pub has_pod_network: bool,
    /// Listening below 1024 takes a capability.
    pub has_low_port: bool,
    pub container: Vec<Value>,
    pub service: Vec<Value>,
}

/// The ports of one address that are in use.
#[derive(Default)]
struct Taken(BTreeSet<(&'static str, u16)>);

impl Taken {
    /// The wanted port, or else the next free one.
    fn take(&mut self, protocol: Protocol, wanted: u16) -> u16 {
        let mut candidates = (wanted..=u16::MAX).chain(CHOSEN_PORTS..wanted);
        let free = candidates.find(|port| self.0.insert((name(protocol), *port)));
        free.unwrap_or(wanted)
    }
}

fn name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "TCP",
        Protocol::Udp => "UDP",
    }
}

pub fn expose(spec: &mut VmSpec, findings: &mut Findings) -> Ports {
    let mut ports = Ports {
        on_node_network: (spec.networks.iter()).any(|nic| matches!(nic.link, Link::Tap { .. })),
        has_pod_network: spec.networks.iter().any(|nic| nic.link == Link::Pod {}),
        ..Ports::default()
    };
    if ports.on_node_network && ports.has_pod_network {
        findings.errors.push(
            "spec.vm.networks: a `tap` puts the pod on the node's network, where a `pod` NIC would \
             take all of the node's ports; keep one of the two"
                .into(),
        );
    }
    let (mut in_pod, mut in_service) = (Taken::default(), Taken::default());
    if let Some(spice) = &mut spec.display.spice {
        in_pod.take(Protocol::Tcp, spice.port);
        if open_spice(spice, ports.on_node_network, findings) {
            let public = in_service.take(Protocol::Tcp, spice.port);
            ports.add("spice", Protocol::Tcp, spice.port, public);
        }
    }

    if let Some(vnc) = &mut spec.display.vnc {
        vnc.port = in_pod.take(Protocol::Tcp, vnc.port);
        // An address of the host is not one of the pod.
        if !(vnc.address.is_loopback() || vnc.address.is_unspecified() || ports.on_node_network) {
            vnc.address = Ipv4Addr::UNSPECIFIED.into();
        }
        if vnc.address.is_unspecified() {
            let public = in_service.take(Protocol::Tcp, vnc.port);
            ports.add("vnc", Protocol::Tcp, vnc.port, public);
        }
    }

    for nic in &spec.networks {
        if matches!(&nic.link, Link::User { restrict: true, forwards, .. } if !forwards.is_empty())
        {
            findings.warnings.push(format!(
                "{}: with `restrict`, DHCP gives the guest no default route, and without one it \
                 can answer `kubectl port-forward` but not the Service's clients",
                nic.field
            ));
        }
    }
    let mut forwards: Vec<&mut Forward> = (spec.networks.iter_mut())
        .flat_map(|nic| match &mut nic.link {
            Link::User { forwards, .. } => forwards.as_mut_slice(),
            Link::Tap { .. } | Link::Pod {} => &mut [],
        })
        .collect();
    if ports.on_node_network && !forwards.is_empty() {
        findings.warnings.push(
            "a bridge puts the pod on the node's network, so its forwards listen on all of the \
             node's addresses"
                .into(),
        );
    }
    // The ports that were written go before those that we choose.
    forwards.sort_by_key(|forward| forward.host_port == 0);
    for forward in forwards {
        let protocol = forward.protocol;
        let wanted = match forward.host_port {
            0 => (forward.guest_port.checked_add(CHOSEN_PORTS)).unwrap_or(forward.guest_port),
            written => written,
        };
        forward.host_port = in_pod.take(protocol, wanted);
        forward.address = Ipv4Addr::UNSPECIFIED;
        let public = in_service.take(protocol, forward.guest_port);
        let label = format!("{}-{public}", name(protocol).to_lowercase());
        ports.add(&label, protocol, forward.host_port, public);
    }
    ports
}

/// Says whether others can reach it. On loopback it is left to `kubectl port-forward`.
fn open_spice(spice: &mut Spice, on_node_network: bool, findings: &mut Findings) -> bool {
    match spice.address {
        Some(address) if address.is_loopback() => return false,
        Some(address) if on_node_network && !address.is_unspecified() => return false,
        // An address of the host is not one of the pod.
        Some(address) if !address.is_unspecified() => spice.address = None,
        _ => {}
    }
    if spice.password.is_none() {
        // In a manifest, leaving it out would mean loopback.
        spice.address.get_or_insert(Ipv4Addr::UNSPECIFIED.into());
        findings.warnings.push(
            "SPICE has no password, and anything in the cluster can reach it; set \
             spice.passwordFile"
                .into(),
        );
    }
    true
}

impl Ports {
    fn add(&mut self, label: &str, protocol: Protocol, in_pod: u16, public: u16) {
        let protocol = name(protocol);
        self.has_low_port |= in_pod < 1024;
        self.container
            .push(json!({"name": label, "protocol": protocol, "containerPort": in_pod}));
        self.service.push(
            json!({"name": label, "protocol": protocol, "port": public, "targetPort": in_pod}),
        );
    }
}
