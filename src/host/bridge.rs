//! The host's network interfaces, over netlink.

use std::io;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec};

const DEFAULT_MTU: u32 = 1500;

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    pub mtu: u32,
    pub is_bridge: bool,
    /// Bytes that it has received and sent.
    pub traffic: (u64, u64),
    pub(super) is_up: bool,
    pub(super) index: u32,
    mac: Vec<u8>,
    pub(super) bridge: Option<u32>,
}

impl From<LinkMessage> for Interface {
    fn from(message: LinkMessage) -> Self {
        let mut interface = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name = name,
                LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
                LinkAttribute::Address(mac) => interface.mac = mac,
                LinkAttribute::Controller(index) => interface.bridge = Some(index),
                LinkAttribute::Stats64(stats) => {
                    interface.traffic = (stats.rx_bytes, stats.tx_bytes)
                }
                LinkAttribute::LinkInfo(infos) => {
                    interface.is_bridge = infos.contains(&LinkInfo::Kind(InfoKind::Bridge));
                }
                _ => {}
            }
        }
        interface
    }
}

/// The socket closes when the handle is dropped, also in the middle of an answer.
fn open() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

pub async fn interfaces() -> io::Result<Vec<Interface>> {
    let netlink = open()?;
    let links = netlink.link().get().execute().map_ok(Interface::from);
    links.try_collect().await.map_err(io::Error::other)
}

/// For each NIC and its tap, the bytes that the guest has sent and received.
pub async fn traffic(taps: &[(String, String)]) -> Vec<(String, u64, u64)> {
    if taps.is_empty() {
        return Vec::new();
    }
    let interfaces = interfaces().await.unwrap_or_default();
    let of = |(nic, tap): &(String, String)| {
        // What the tap receives, the guest has sent.
        let (sent, received) = interfaces.iter().find(|it| it.name == *tap)?.traffic;
        Some((nic.clone(), sent, received))
    };
    taps.iter().filter_map(of).collect()
}

/// Puts a tap back on a bridge that may still be being set up, so nothing of that is fixed. Until
/// the bridge has an MTU of its own, the tap keeps the one that the guest knows.
pub(super) async fn attach_again(all: &[Interface], tap: &str, bridge: &str) -> io::Result<()> {
    let (tap, bridge) = (find(all, tap)?, find(all, bridge)?);
    let has_mtu = bridge.mtu != DEFAULT_MTU || has_ports(all, bridge);
    let mtu = if has_mtu { bridge.mtu } else { tap.mtu };
    let change = LinkUnspec::new_with_index(tap.index).mtu(mtu);
    let request = open()?.link().set(change.controller(bridge.index).build());
    request.execute().await.map_err(io::Error::other)
}

fn find<'a>(all: &'a [Interface], name: &str) -> io::Result<&'a Interface> {
    let found = all.iter().find(|it| it.name == name);
    found.ok_or(io::ErrorKind::NotFound.into())
}

fn has_ports(all: &[Interface], bridge: &Interface) -> bool {
    all.iter().any(|port| port.bridge == Some(bridge.index))
}

/// Puts a tap on a bridge, and leaves the bridge's MAC address and MTU as they are.
pub(super) async fn attach(tap: &str, bridge: &str) -> io::Result<()> {
    let (interfaces, netlink) = (interfaces().await?, open()?);
    let set = async |change: LinkMessageBuilder<LinkUnspec>| {
        let request = netlink.link().set(change.build());
        request.execute().await.map_err(io::Error::other)
    };
    let (tap, bridge) = (find(&interfaces, tap)?, find(&interfaces, bridge)?);
    let change = |interface: &Interface| LinkUnspec::new_with_index(interface.index);

    // Unless they were set by hand, a bridge takes the lowest MAC address and MTU of its
    // ports, and the default MTU when the last one leaves.
    let mac: Vec<u8> = [0xfe]
        .into_iter()
        .chain(tap.mac.iter().copied().skip(1))
        .collect();
    let has_ports = has_ports(&interfaces, bridge);
    if (!has_ports || bridge.mac > mac) && bridge.mac.iter().any(|byte| *byte != 0) {
        set(change(bridge).address(bridge.mac.clone())).await?;
    }
    if !has_ports && bridge.mtu != DEFAULT_MTU {
        // Only a change counts as setting it.
        set(change(bridge).mtu(bridge.mtu ^ 1)).await?;
        set(change(bridge).mtu(bridge.mtu)).await?;
    }
    set(change(tap).address(mac).mtu(bridge.mtu)).await?;
    set(change(tap).controller(bridge.index).up()).await
}
