//! NICs and forwarded ports.

use std::net::Ipv4Addr;

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::parts::machine;
use crate::spec::reader::{Entry, Section, quote};
use crate::spec::{Forward, Link, Mac, Nic, Protocol, limits};

pub const NAME: Field = field(
    "name",
    Kind::Text,
    "A lasting identity: the NIC keeps its PCI slot whatever else changes.",
);

pub const CARD: &[Field] = &[
    field(
        "device",
        Kind::Text,
        "QEMU's -device value, which may carry properties.",
    )
    .or("virtio-net"),
    field(
        "mac",
        Kind::Text,
        "The default is derived from the machine's UUID and the NIC's slot.",
    ),
];

pub const TAP: &[Field] = &[
    field(
        "bridge",
        Kind::Text,
        "The host's bridge that the NIC joins.",
    )
    .or("br0"),
    field(
        "mtu",
        Kind::Int(68, 65535),
        "The MTU that the guest is told. The default is the bridge's.",
    ),
];

pub const USER: &[Field] = &[
    field(
        "net",
        Kind::Text,
        "The guest's IPv4 network. QEMU's default is 10.0.2.0/24.",
    ),
    field(
        "forwards",
        Kind::List(&Kind::Map(&FORWARD), limits::FORWARDS),
        "Ports of the host that lead into the guest.",
    ),
    field(
        "restrict",
        Kind::Bool,
        "Cuts the guest off from everything but the forwards.",
    )
    .or("false"),
];

const FORWARD: Shape = Shape::new(&[&[
    field(
        "hostPort",
        Kind::Int(0, 65535),
        "0 takes a free port, which `vmrunner status` shows.",
    )
    .required(),
    field("guestPort", Kind::Int(1, 65535), "The port in the guest.").required(),
    field(
        "protocol",
        Kind::Choice(&["tcp", "udp"]),
        "The port's protocol.",
    )
    .or("tcp"),
    field(
        "address",
        Kind::Text,
        "The host's IPv4 address to listen on; 0.0.0.0 is all of them.",
    )
    .or("127.0.0.1"),
]]);

const ITEM: Shape = Shape::new(&[&[
    NAME,
    field(
        "tap",
        Kind::Map(&Shape::new(&[TAP, CARD])),
        "A NIC on a bridge of the host.",
    ),
    field(
        "user",
        Kind::Map(&Shape::new(&[USER, CARD])),
        "A NIC behind QEMU's own NAT, which needs no privileges.",
    ),
]])
.one_of(&["tap", "user"]);

pub const NETWORKS: Field = field(
    "networks",
    Kind::List(&Kind::Map(&ITEM), limits::PCI_SLOTS),
    "The NICs, each either tap or user.",
);

/// A list in the manifest's form.
pub fn read_list(list: &Entry<'_>) -> Vec<Nic> {
    let read = |item: &Entry<'_>| {
        let item = item.section();
        let (kind, settings) = item.choice()?;
        Some(nic(kind, &item.get("name"), &settings.section()))
    };
    list.items().iter().filter_map(read).collect()
}

/// `kind` is `tap` or `user`.
pub fn nic(kind: &str, name: &Entry<'_>, settings: &Section<'_>) -> Nic {
    let (link, field) = if kind == "tap" {
        let bridge = settings.get("bridge");
        let link = Link::Tap {
            bridge: bridge.parse(bridge_name).unwrap_or_default(),
            mtu: settings.get("mtu").int(),
        };
        (link, bridge.path)
    } else {
        let net = settings.get("net").parse(user_net);
        let items = settings.get("forwards").items();
        let forwards: Vec<_> = items.iter().filter_map(forward).collect();
        let restrict = settings.get("restrict").flag();
        if restrict && forwards.iter().any(|rule| rule.protocol == Protocol::Udp) {
            settings
                .get("restrict")
                .warn("it also drops the guest's replies on a UDP forward");
        }
        let link = Link::User {
            net,
            forwards,
            restrict,
        };
        (link, settings.entry.path.clone())
    };
    let mac = settings.get("mac");
    Nic {
        name: name
            .string()
            .inspect(|text| name.claim("the NIC name", text)),
        device: settings
            .get("device")
            .parse(machine::raw_value)
            .unwrap_or_default(),
        mac: mac
            .parse(Mac::parse)
            .inspect(|address| mac.claim("the MAC", address)),
        link,
        field,
    }
}

fn forward(item: &Entry<'_>) -> Option<Forward> {
    if !item.is_written() {
        return item.refuse("needs `hostPort` and `guestPort`");
    }
    let section = item.section();
    let host_entry = section.get("hostPort");
    let (host_port, guest_port) = (host_entry.int(), section.get("guestPort").int());
    let protocol = section.get("protocol").text();
    let address = section.get("address").parse(|text| match text {
        "localhost" => Ok(Ipv4Addr::LOCALHOST),
        _ => text
            .parse()
            .map_err(|_| format!("{} is not an IPv4 address", quote(text))),
    });
    claim_port(&host_entry, protocol?, Some(address?), host_port?);
    Some(Forward {
        host_port: host_port?,
        guest_port: guest_port?,
        protocol: if protocol? == "udp" {
            Protocol::Udp
        } else {
            Protocol::Tcp
        },
        address: address?,
    })
}

/// A listener on all addresses (`None` or 0.0.0.0) collides with every other on its port.
pub fn claim_port(entry: &Entry<'_>, protocol: &str, address: Option<Ipv4Addr>, port: u16) {
    if port == 0 {
        return;
    }
    let context = entry.context();
    let key = |address: &str| format!("port {protocol} {address} {port}");
    let address = address.filter(|address| !address.is_unspecified());
    let own = key(&address.map_or("all".into(), |address| address.to_string()));
    let rival = key(if address.is_some() { "all" } else { "any" });
    if let Some(first) = context.holder(&own).or_else(|| context.holder(&rival)) {
        entry.error(format!(
            "{protocol} port {port} is already used by {first}; each needs its own"
        ));
    }
    context.hold(own, &entry.path);
    context.hold(key("any"), &entry.path);
}

/// Linux's own rule for the name of an interface.
fn bridge_name(text: &str) -> Result<String, String> {
    let is_forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
    if text.len() > 15 || text.contains(is_forbidden) || text == "." || text == ".." {
        return Err(format!(
            "{} cannot name a bridge: use at most 15 bytes, without `/`, `:` or spaces",
            quote(text)
        ));
    }
    Ok(text.to_owned())
}

/// QEMU takes no prefix below 4, and needs room for the guest at the 15th address.
fn user_net(text: &str) -> Result<String, String> {
    let (address, mask) = text.split_once('/').unwrap_or((text, "24"));
    let prefix = match mask.parse::<Ipv4Addr>().map(Ipv4Addr::to_bits) {
        Ok(bits) => Some(bits.leading_ones()).filter(|ones| *ones == bits.count_ones()),
        Err(_) => mask.parse().ok(),
    };
    match (address.parse::<Ipv4Addr>(), prefix) {
        (Ok(_), Some(4..=27)) => Ok(text.to_owned()),
        _ => Err(format!(
            "{} is not an IPv4 network such as 10.0.2.0/24, with a prefix from 4 to 27",
            quote(text)
        )),
    }
}
