//! NICs and forwarded ports.

use std::net::Ipv4Addr;

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::limits;
use crate::spec::model::{Forward, Link, Nic, Protocol};
use crate::spec::parts::storage;
use crate::spec::reader::{Entry, Section};
use crate::spec::user_net::UserNet;
use crate::spec::values::{Mac, qemu_model};

const POD: &str = "the pod's address";

pub const NAME: Field = field("name", Kind::Text)
    .about("A lasting identity: the NIC keeps its PCI slot whatever else changes.");

pub const CARD: &[Field] = &[
    field("device", Kind::Text)
        .about("QEMU's -device value, which may carry properties.")
        .or("virtio-net"),
    field("mac", Kind::Text)
        .about("The default is derived from the machine's UUID and the NIC's slot."),
];

pub const TAP: &[Field] = &[
    field("bridge", Kind::Text)
        .about("The host's bridge that the NIC joins.")
        .or("br0"),
    field("mtu", Kind::Int(68, 65535))
        .about("The MTU that the guest is told. The default is the bridge's."),
];

pub const USER: &[Field] = &[
    field("net", Kind::Text).about("The guest's IPv4 network. QEMU's default is 10.0.2.0/24."),
    field(
        "forwards",
        Kind::List(&Kind::Map(&FORWARD), limits::FORWARDS),
    )
    .about("Ports of the host that lead into the guest; followed live."),
    field("guestAddress", Kind::Text)
        .about("Where the forwards lead, for a guest with a fixed address. It lies in `net`."),
    field("restrict", Kind::Bool)
        .about("Cuts the guest off from everything but the forwards.")
        .or("false"),
];

const FORWARD: Shape = Shape::new(&[&[
    field("hostPort", Kind::Int(0, 65535))
        .about("0 takes a free port, which `vmrunner status` shows.")
        .required(),
    field("guestPort", Kind::Int(1, 65535))
        .about("The port in the guest.")
        .required(),
    field("protocol", Kind::Choice(&["tcp", "udp"]))
        .about("The port's protocol.")
        .or("tcp"),
    field("address", Kind::Text)
        .about("The host's IPv4 address to listen on; 0.0.0.0 is all of them.")
        .or("127.0.0.1"),
]]);

const ITEM: Shape = Shape::new(&[&[
    NAME,
    storage::BOOTINDEX,
    field("tap", Kind::Map(&Shape::new(&[TAP, CARD]))).about("A NIC on a bridge of the host."),
    field("user", Kind::Map(&Shape::new(&[USER, CARD])))
        .about("A NIC behind QEMU's own NAT, which needs no privileges."),
    field("pod", Kind::Map(&Shape::new(&[CARD])))
        .about("A NIC that has the pod's address, and gets the pod's ports."),
]])
.one_of(&["tap", "user", "pod"]);

pub const NETWORKS: Field = field("networks", Kind::List(&Kind::Map(&ITEM), limits::PCI_SLOTS))
    .about("The NICs, each one of tap, user and pod.");

/// A list in the manifest's form.
pub fn read_list(list: &Entry<'_>) -> Vec<Nic> {
    let read = |item: Section<'_>| {
        let (kind, settings) = item.choice()?;
        Some(nic(kind, &item, &Section::open(settings)))
    };
    list.items()
        .into_iter()
        .map(Section::open)
        .filter_map(read)
        .collect()
}

/// `kind` is `tap`, `user` or `pod`.
pub fn nic(kind: &str, item: &Section<'_>, settings: &Section<'_>) -> Nic {
    let (link, field) = if kind == "tap" {
        let bridge = settings.get("bridge");
        let problem = "cannot name a bridge: use at most 15 bytes, without `/`, `:` or spaces";
        let link = Link::Tap {
            bridge: bridge
                .string_if(is_interface_name, problem)
                .unwrap_or_default(),
            mtu: settings.get("mtu").int(),
        };
        (link, bridge.path)
    } else if kind == "pod" {
        let entry = &settings.entry;
        match entry.context().holder(POD) {
            Some(first) => entry.error(format!("only one NIC can have {POD}, and {first} has it")),
            None => entry.context().hold(POD.into(), &entry.path),
        }
        (Link::Pod {}, entry.path.clone())
    } else {
        let problem = "is not an IPv4 network such as 10.0.2.0/24, with a prefix from 4 to 27";
        let is_net = |text: &str| UserNet::parse(text).is_some();
        let net = settings.get("net").string_if(is_net, problem);
        let is_known = net.is_some() || !settings.get("net").is_written();
        let network = is_known.then(|| UserNet::of(net.as_deref()));
        let guest_address = guest_address(&settings.get("guestAddress"), network);
        let items = settings.get("forwards").items();
        let forwards: Vec<_> = items.into_iter().filter_map(forward).collect();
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
            guest_address,
        };
        (link, settings.entry.path.clone())
    };
    let (name, mac) = (item.get("name"), settings.get("mac"));
    let nic = Nic {
        name: name
            .string()
            .inspect(|text| name.claim("the NIC name", text)),
        device: settings.get("device").parse(qemu_model).unwrap_or_default(),
        mac: mac
            .parse(Mac::parse)
            .inspect(|address| mac.claim("the MAC", address)),
        bootindex: storage::bootindex(item),
        link,
        field,
    };
    if nic.bootindex.is_some() && kind == "pod" {
        let problem = "a `pod` network names no boot server; boot from a `tap` or a `user` network";
        item.get("bootindex").error(problem);
    } else if nic.bootindex.is_some() && nic.device.contains(",bootindex=") {
        item.get("bootindex")
            .error("`device` has a bootindex too; keep one");
    }
    if !name.is_written() && !mac.is_written() && kind != "pod" {
        warn_of_twin(&nic, &settings.entry);
    }
    nic
}

fn warn_of_twin(nic: &Nic, entry: &Entry<'_>) {
    let key = format!("NIC {} {:?}", nic.device, nic.link);
    match entry.context().holder(&key) {
        Some(first) => entry.warn(format!(
            "this NIC cannot be told apart from {first}, and would take its PCI slot and MAC if \
             that were removed; give each a `name` or a `mac`"
        )),
        None => entry.context().hold(key, &entry.path),
    }
}

fn guest_address(entry: &Entry<'_>, network: Option<UserNet>) -> Option<Ipv4Addr> {
    let address: Ipv4Addr = entry.convert(|text| text.parse().ok(), "is not an IPv4 address")?;
    match network?.refuses(address) {
        Some(problem) => entry.refuse_value(&address.to_string(), problem),
        None => Some(address),
    }
}

fn forward(item: Entry<'_>) -> Option<Forward> {
    if !item.is_written() {
        return item.refuse("needs `hostPort` and `guestPort`");
    }
    let section = Section::open(item);
    let host_entry = section.get("hostPort");
    let (host_port, guest_port) = (host_entry.int(), section.get("guestPort").int());
    let protocol = section.get("protocol").variant();
    let parser = |text| match text {
        "localhost" => Some(Ipv4Addr::LOCALHOST),
        _ => text.parse().ok(),
    };
    let address = section
        .get("address")
        .convert(parser, "is not an IPv4 address");
    claim_port(&host_entry, protocol?, Some(address?), host_port?);
    Some(Forward {
        host_port: host_port?,
        guest_port: guest_port?,
        protocol: protocol?,
        address: address?,
        guest_address: None,
    })
}

/// A listener on all addresses (`None` or 0.0.0.0) collides with every other on its port.
pub fn claim_port(entry: &Entry<'_>, protocol: Protocol, address: Option<Ipv4Addr>, port: u16) {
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
fn is_interface_name(text: &str) -> bool {
    let is_forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
    text.len() <= 15 && !text.contains(is_forbidden) && text != "." && text != ".."
}
