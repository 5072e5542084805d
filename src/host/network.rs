//! What the NICs need: a way to make taps, their bridges, and their forwarded ports.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::bridge::{self, Interface};
use super::look::Look;
use super::ports;
use super::tap::TapMaker;
use crate::machine::facts::NetworkFacts;
use crate::machine::{DeviceId, network};
use crate::spec::{Forward, Link};
use crate::sys::runtime::wait_for;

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
    let mut all = BTreeMap::new();
    for (id, nic) in network::identified(&look.spec.networks) {
        let mut facts = NetworkFacts::default();
        match &nic.link {
            Link::Tap { bridge, .. } => {
                facts.own_tap = !matches!(maker, Some(TapMaker::Helper(_)));
                match find_bridge(bridge, &nic.field) {
                    Ok(Interface { mtu, .. }) => {
                        look.findings.fine("bridge", format!("{bridge}, MTU {mtu}"));
                        facts.bridge_mtu = Some(mtu);
                    }
                    Err(text) => look.findings.fail("bridge", text),
                }
            }
            Link::User { forwards, .. } => {
                for (index, forward) in forwards.iter().enumerate() {
                    let address = SocketAddr::new(forward.address.into(), forward.host_port);
                    let field = format!("{}.forwards[{index}]", nic.field);
                    let host_port = ports::take(look, &id, forward.protocol, address, &field);
                    facts.forwards.push(Forward {
                        host_port,
                        ..*forward
                    });
                }
            }
        }
        all.insert(id, facts);
    }
    all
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
