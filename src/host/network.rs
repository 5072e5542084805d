//! What the NICs need: a way to make taps, their bridges, forwarded ports and search domains.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;

use super::bridge::{self, Interface};
use super::look::Look;
use super::ports;
use super::tap::TapMaker;
use crate::machine::facts::NetworkFacts;
use crate::machine::resolver::{ResolvConf, Search};
use crate::machine::{DeviceId, network};
use crate::spec::{Forward, Link};
use crate::sys::files::open_device;
use crate::sys::runtime::wait_for;
use crate::text::printable;

pub(super) const RESOLV_CONF: &str = "/etc/resolv.conf";
const SYSTEMD_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const LONGEST_RESOLV_CONF: u64 = 64 << 10;

/// `None` if no NIC needs one, or there is none.
pub fn tap_maker(look: &mut Look) -> Option<TapMaker> {
    look.spec
        .networks
        .iter()
        .find(|nic| matches!(nic.link, Link::Tap { .. }))?;
    let maker = TapMaker::find();
    match &maker {
        Ok(TapMaker::Runner) => look.findings.fine("tun", "the runner may make taps"),
        Ok(TapMaker::Helper(path)) => look
            .findings
            .fine("tun", format!("taps come from {}", path.display())),
        Err(text) => look.findings.fail("tun", text),
    }
    maker.ok()
}

pub fn check(look: &mut Look, maker: Option<TapMaker>) -> BTreeMap<DeviceId, NetworkFacts> {
    let (mut all, mut search) = (BTreeMap::new(), None);
    for (id, nic) in network::identified(&look.spec.networks) {
        let mut facts = NetworkFacts::default();
        match &nic.link {
            // Its turn comes once all other ports are known.
            Link::Pod {} => {}
            Link::Tap { bridge, .. } => {
                facts.own_tap = !matches!(maker, Some(TapMaker::Helper(_)));
                facts.vhost_net = maker.is_some() && open_device(network::VHOST_NET).is_ok();
                match find_bridge(bridge, &nic.field) {
                    Ok(Interface { mtu, .. }) => {
                        look.findings.fine("bridge", format!("{bridge}, MTU {mtu}"));
                        facts.bridge_mtu = Some(mtu);
                    }
                    Err(text) => look.findings.fail("bridge", text),
                }
            }
            Link::User {
                forwards, restrict, ..
            } => {
                // A restricted guest has no name server, and is not to learn of the host's domains.
                if !restrict {
                    facts.search = search.get_or_insert_with(|| find_search(look)).clone();
                }
                for (index, forward) in forwards.iter().enumerate() {
                    let address = SocketAddr::new(forward.address.into(), forward.host_port);
                    let field = format!("{}.forwards[{index}]", nic.field);
                    let host_port = ports::take(look, &id, forward.protocol, address, &field);
                    facts.forwards.push(Forward {
                        host_port,
                        guest_address: network::guest_address(nic),
                        ..*forward
                    });
                }
            }
        }
        all.insert(id, facts);
    }
    all
}

fn find_search(look: &mut Look) -> Search {
    let conf = read_resolv_conf(RESOLV_CONF);
    if conf.has_only_ipv6_servers() {
        let text = format!(
            "{RESOLV_CONF} has no IPv4 name server, so the one that a user network offers by DHCP \
             will not answer; add one there, or set a name server in the guest"
        );
        look.findings.warn("network", text);
    }
    // With its static resolv.conf, systemd-resolved keeps the domains to itself.
    let is_elsewhere = conf.asks_systemd() && conf.domains.as_ref().is_none_or(Vec::is_empty);
    let elsewhere = is_elsewhere.then(|| read_resolv_conf(SYSTEMD_RESOLV_CONF).domains);
    let domains = elsewhere.flatten().or(conf.domains).or_else(own_domain);
    let (search, left_out) = Search::fitting(domains.unwrap_or_default());
    if !left_out.is_empty() {
        let text = format!(
            "the guest does not get these search domains of the host, which are malformed or too \
             long for DHCP: {}; mend {RESOLV_CONF}, or set them in the guest",
            printable(left_out.join(" ").as_bytes())
        );
        look.findings.warn("network", text);
    }
    search
}

/// As for the host's resolver, a file that cannot be read is an empty one.
pub(super) fn read_resolv_conf(path: &str) -> ResolvConf {
    let mut text = Vec::new();
    let file = (File::options().read(true))
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path);
    let _ = file.and_then(|file| file.take(LONGEST_RESOLV_CONF).read_to_end(&mut text));
    ResolvConf::parse(&String::from_utf8_lossy(&text))
}

/// What glibc searches where resolv.conf names nothing.
fn own_domain() -> Option<Vec<String>> {
    let name = nix::unistd::gethostname().ok()?;
    let (_, domain) = name.to_str()?.trim_end_matches('.').split_once('.')?;
    Some(vec![domain.to_owned()])
}

fn find_bridge(name: &str, field: &str) -> Result<Interface, String> {
    let interfaces = wait_for(bridge::interfaces());
    let interfaces =
        interfaces.map_err(|error| format!("cannot list network interfaces: {error}"))?;
    let problem = match interfaces.iter().find(|interface| interface.name == name) {
        Some(bridge) if bridge.is_bridge => return Ok(bridge.clone()),
        Some(_) => format!("`{name}` is not a bridge"),
        None => format!("bridge `{name}` does not exist"),
    };
    let bridges = interfaces
        .into_iter()
        .filter(|interface| interface.is_bridge);
    let bridges: Vec<_> = bridges.map(|bridge| bridge.name).collect();
    Err(match bridges.join(", ").as_str() {
        "" => format!("{problem} ({field}); this host has none: make one, or use a `user` network"),
        names => format!("{problem} ({field}); this host has: {names}"),
    })
}
