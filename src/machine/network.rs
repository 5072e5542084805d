//! NICs and what is behind them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::context::Context;
use super::device::{Device, Entry, HelperCommand, Setting};
use super::facts::NetworkFacts;
use super::part::{Descriptor, Part, Value, split_model};
use super::record::{DeviceId, NicTraits, Record};
use crate::spec::{Forward, Link, Mac, Nic, UserNet, VmSpec};

pub const VHOST_NET: &str = "/dev/vhost-net";
/// The NIC that QEMU added by itself when the Java runner named none.
pub(super) const DEFAULT_NIC: &str = "default-nic";
const FIELD: &str = "spec.vm.networks";
/// Some distributions pad their ROMs to this, and none has larger ones.
const ROM_SIZE: u32 = 512 << 10;
const ETHERNET_MTU: u32 = 1500;
/// The record must fit a small volume.
const RECORDED_FORWARDS: usize = 16;

/// Each NIC with its id: its name, else its MAC, else its kind and its rank among equals.
pub fn identified(nics: &[Nic]) -> Vec<(DeviceId, &Nic)> {
    let mut ranks = BTreeMap::<String, usize>::new();
    let mut id = |nic: &Nic| {
        let kind = match (&nic.name, nic.mac, &nic.link) {
            (Some(name), ..) => return format!("nic name {name}"),
            (_, Some(mac), _) => return format!("nic mac {mac}"),
            (.., link) => kind(link),
        };
        let rank = ranks.entry(kind.clone()).or_default();
        *rank += 1;
        format!("nic {kind} #{rank}")
    };
    nics.iter().map(|nic| (id(nic), nic)).collect()
}

fn kind(link: &Link) -> String {
    match link {
        Link::Tap { bridge, .. } => format!("tap {bridge}"),
        Link::User { .. } => "user".to_owned(),
        Link::Pod {} => "pod".to_owned(),
    }
}

pub(super) fn traits(nics: &[Nic]) -> Vec<NicTraits> {
    let traits = |(position, nic): (usize, &Nic)| {
        let mut settings = vec![format!("device {}", nic.device)];
        match &nic.link {
            Link::Tap { mtu, .. } => settings.extend(mtu.map(|mtu| format!("mtu {mtu}"))),
            Link::Pod {} => {}
            Link::User {
                net,
                forwards,
                restrict,
                guest_address,
            } => {
                settings.extend(net.iter().map(|net| format!("net {net}")));
                settings.extend(restrict.then(|| "restrict".to_owned()));
                settings.extend(guest_address.map(|address| format!("guest {address}")));
                // Each end by itself, so that a forward is still known when one has changed.
                for it in forwards.iter().take(RECORDED_FORWARDS) {
                    settings.push(format!(
                        "from {} {}:{}",
                        it.protocol, it.address, it.host_port
                    ));
                    settings.push(format!("to {} {}", it.protocol, it.guest_port));
                }
            }
        }
        settings.sort_unstable();
        settings.dedup();
        NicTraits {
            kind: kind(&nic.link),
            mac: nic.mac.map(|mac| mac.to_string()),
            settings,
            position: Some(position),
        }
    };
    nics.iter().enumerate().map(traits).collect()
}

pub(super) fn is_forward(setting: &str) -> bool {
    setting.starts_with("from ") || setting.starts_with("to ")
}

/// The address of a NIC whose spec names none.
pub(super) fn default_mac(id: &str, uuid: Option<Uuid>, record: &Record) -> Option<String> {
    let kept = record.kept_mac(id).map(str::to_owned);
    kept.or_else(|| Some(derived_mac(uuid?, record.slot(id)?).to_string()))
}

pub fn keeps_default_nic(spec: &VmSpec, record: &Record) -> bool {
    spec.networks.is_empty() && record.slot(DEFAULT_NIC).is_some()
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    if keeps_default_nic(cx.spec, cx.record) {
        let nic = Part::device("e1000e")
            .set("netdev", "net0")
            .set("mac", "52:54:00:12:34:56");
        let device = Device::new(DEFAULT_NIC, FIELD)
            .backend([Part::new("netdev", "user").set("id", "net0")]);
        return vec![device.on_bus(cx, nic)];
    }
    let nics = identified(&cx.spec.networks).into_iter().enumerate();
    nics.map(|(index, (id, nic))| device(cx, index, cx.own_id(id), nic))
        .collect()
}

/// Behind a root port, only a plain virtio NIC does without.
pub(super) fn needs_io(nic: &Nic) -> bool {
    let (model, properties) = split_model(&nic.device);
    let variant = model.strip_prefix("virtio-net");
    !matches!(variant, Some("" | "-pci" | "-pci-non-transitional"))
        || properties.contains("disable-")
}

fn device(cx: &Context, index: usize, id: DeviceId, nic: &Nic) -> Device {
    let number = cx.number(&id, index);
    let label = nic.name.clone().unwrap_or_else(|| number.clone());
    let facts = cx.host.networks.get(&id).cloned().unwrap_or_default();
    let (model, properties) = split_model(&nic.device);
    let is_virtio = model.starts_with("virtio-net");
    let is_portable = cx.revision().is_portable;
    let has_own = |key: &str| properties.split(',').any(|it| it.starts_with(key));
    let card_id = (is_portable && !has_own("id=")).then(|| format!("vmr-net{number}"));
    let mut card = Part::device(model).set_some("id", card_id).set_some(
        "romsize",
        (is_portable && !has_own("rom")).then_some(ROM_SIZE),
    );
    let netdev = match &nic.link {
        Link::User {
            net,
            restrict,
            guest_address,
            ..
        } => user(net.as_ref(), *restrict, *guest_address, &facts),
        // As the server, QEMU takes the next passt when one has died.
        Link::Pod {} => Part::new("netdev", "stream")
            .set("server", true)
            .set("addr.type", "fd")
            .set("addr.str", Descriptor::ForPasst),
        Link::Tap { bridge, mtu } => {
            let opted_out = properties.split(',').any(|property| property == "mq=off");
            let has_queues = facts.own_tap && is_virtio && !opted_out;
            let queues = if has_queues { cx.queues() } else { 1 };
            let is_told = |mtu: &u32| cx.revision().tells_bridge_mtu && *mtu != ETHERNET_MTU;
            let mtu = mtu.or(facts.bridge_mtu.filter(is_told));
            card = card
                .set_some("host_mtu", mtu.filter(|_| is_virtio))
                .on_if("mq", queues > 1)
                // One for each direction of each queue, one for control, one for configuration.
                .set_some("vectors", (queues > 1).then_some(2 * queues + 2));
            let queue = Descriptor::Tap {
                number: number.clone(),
                nic: label.clone(),
                bridge: bridge.clone(),
            };
            tap(&queue, queues, facts.vhost_net && cx.has_kvm() && is_virtio)
        }
    };
    let mac = (nic.mac.map(|mac| mac.to_string()))
        .or_else(|| default_mac(&id, cx.host.uuid, cx.record))
        .unwrap_or_else(|| "<derived from the UUID>".to_owned());
    let netdev_id = format!("net{number}");
    let card = card
        .raw(properties)
        .set("netdev", &netdev_id)
        .set("mac", mac)
        .set_some("bootindex", nic.bootindex);
    let mut fixed = nic.clone();
    let forwards = match &mut fixed.link {
        Link::User { forwards, .. } => Some(Setting::Forwards(std::mem::take(forwards))),
        Link::Tap { .. } | Link::Pod {} => None,
    };
    let mut device = Device::new(id, FIELD)
        .listed(label, Entry::Nic(Box::new(nic.clone())))
        .live(forwards)
        .wish("", fixed)
        .helper((nic.link == Link::Pod {}).then(|| HelperCommand {
            name: "passt",
            argv: facts.passt.clone(),
            socket: Descriptor::ForPasst,
        }))
        .backend([netdev.set("id", netdev_id)]);
    device.guest.needs_io = needs_io(nic);
    device.on_bus(cx, card)
}

/// Where the forwards of a user network lead.
pub fn guest_address(nic: &Nic) -> Option<Ipv4Addr> {
    match &nic.link {
        Link::User {
            net, guest_address, ..
        } => Some(guest_address.unwrap_or(UserNet::of(net.as_deref()).guest())),
        Link::Tap { .. } | Link::Pod {} => None,
    }
}

fn user(
    net: Option<&String>,
    restrict: bool,
    guest: Option<Ipv4Addr>,
    facts: &NetworkFacts,
) -> Part {
    let guest = guest.map(|address| address.to_string());
    let user = Part::new("netdev", "user")
        .set_some("net", net)
        // So that the forwards also reach a guest that asks, such as its installer.
        .set_some("dhcpstart", guest.as_ref())
        .on_if("restrict", restrict)
        .set_some("domainname", facts.search.domain_name());
    let domains = facts.search.domains.iter();
    let user = domains.fold(user, |user, domain| user.set("dnssearch", domain));
    let guest = guest.unwrap_or_default();
    let rules = facts.forwards.iter().map(|forward| rule(forward, &guest));
    rules.fold(user, |user, rule| user.set("hostfwd", rule))
}

fn tap(queue: &Descriptor, queues: u32, vhost: bool) -> Part {
    let each = |it: &Descriptor| Value::Descriptors((0..queues).map(|_| it.clone()).collect());
    let (tap_key, vhost_key) = if queues > 1 {
        ("fds", "vhostfds")
    } else {
        ("fd", "vhostfd")
    };
    Part::new("netdev", "tap")
        .set(tap_key, each(queue))
        .on_if("vhost", vhost)
        .set_some(
            vhost_key,
            vhost.then(|| each(&Descriptor::Node(VHOST_NET.into()))),
        )
}

pub fn rule(forward: &Forward, guest: &str) -> String {
    let Forward {
        protocol,
        address,
        guest_port,
        ..
    } = forward;
    match forward.host_port {
        0 => format!("{protocol}:{address}:<a free port>-{guest}:{guest_port}"),
        port => format!("{protocol}:{address}:{port}-{guest}:{guest_port}"),
    }
}

/// Guests know their NICs by this address, so the derivation can never change.
fn derived_mac(uuid: Uuid, slot: u8) -> Mac {
    let hash = Sha256::new()
        .chain_update(uuid.as_bytes())
        .chain_update([slot])
        .finalize();
    // Locally administered, and not multicast.
    Mac([0x52, hash[0], hash[1], hash[2], hash[3], hash[4]])
}
