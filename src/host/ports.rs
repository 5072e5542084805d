//! Finds out whether QEMU will be able to listen on a port, and keeps it for QEMU.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use tokio::net::TcpSocket;

use super::findings::Verdict;
use super::look::Look;
use crate::api::Failure;
use crate::machine::display::{SPICE, VNC};
use crate::spec::{Protocol, Vnc};
use crate::sys::runtime::wait_for;

/// While the result lives, a port of the spec that is the same shows as taken.
pub fn gdb(look: &mut Look) -> Option<TcpListener> {
    let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), look.settings.extras.gdb_port?);
    let refuse = |error: &io::Error| {
        let text = refusal(Protocol::Tcp, address, "--gdb", error);
        look.findings.fail("port", text);
    };
    TcpListener::bind(address).inspect_err(refuse).ok()
}

pub fn listen_on(address: SocketAddr) -> Result<tokio::net::TcpListener, Failure> {
    wait_for(tokio::net::TcpListener::bind(address)).map_err(|error| {
        Failure::host(format!(
            "cannot listen on {address} (--listen): {error}; choose another address or port"
        ))
    })
}

pub fn spice(look: &mut Look) -> Option<u16> {
    let spice = look.spec.display.spice.as_ref()?;
    let address = spice.address.unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
    if spice.password.is_some() && spice.tls.is_none() && !address.is_loopback() {
        let text = "SPICE can be reached from other hosts, and is not encrypted; see spice.tls";
        look.findings.add("port", Verdict::Note, text);
    }
    let address = SocketAddr::new(address, spice.port);
    Some(take(look, SPICE, Protocol::Tcp, address, "the SPICE port"))
}

pub fn vnc(look: &mut Look) -> Option<u16> {
    let vnc = look.spec.display.vnc.as_ref()?;
    if !vnc.address.is_loopback() {
        let text = "VNC can be reached from other hosts, and is not encrypted";
        look.findings.add("port", Verdict::Note, text);
    }
    let address = SocketAddr::new(vnc.address, vnc.port);
    let port = take(look, VNC, Protocol::Tcp, address, "the VNC port");
    if port < Vnc::FIRST_PORT {
        let text = format!("QEMU cannot serve VNC on the free port {port}; choose another port");
        look.findings.fail("port", text);
    }
    Some(port)
}

/// Returns the port that the device gets.
pub(super) fn take(
    look: &mut Look,
    device: &str,
    protocol: Protocol,
    address: SocketAddr,
    what: &str,
) -> u16 {
    let (ip, wanted) = (address.ip(), address.port());
    let (port, held) = match reserve_for(protocol, address, what, look.is_ephemeral()) {
        Ok(reserved) => reserved,
        Err(text) => {
            look.findings.fail("port", text);
            return wanted;
        }
    };
    if ![0, port].contains(&wanted) {
        let text = format!("port {wanted} ({what}) is in use; this ephemeral run takes {port}");
        look.findings.warn("port", text);
    }
    let text = format!("{protocol} port {port} on {ip} is free ({what})");
    look.findings.fine("port", text);
    look.lease(device, held);
    port
}

/// Ephemeral runs of one spec work side by side, so they take another port if need be.
pub fn reserve_for(
    protocol: Protocol,
    address: SocketAddr,
    what: &str,
    is_ephemeral: bool,
) -> Result<(u16, Option<OwnedFd>), String> {
    let reserved = match reserve(protocol, address) {
        Err(error) if is_ephemeral && error.kind() == io::ErrorKind::AddrInUse => {
            reserve(protocol, SocketAddr::new(address.ip(), 0))
        }
        reserved => reserved,
    };
    reserved.map_err(|error| refusal(protocol, address, what, &error))
}

fn refusal(protocol: Protocol, address: SocketAddr, what: &str, error: &io::Error) -> String {
    let remedy = match error.kind() {
        io::ErrorKind::AddrInUse => "stop what listens there, or choose another port",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "choose an address of this host",
    };
    let (port, ip) = (address.port(), address.ip());
    format!("cannot listen on {protocol} port {port} of {ip} ({what}): {error}; {remedy}")
}

/// A TCP socket stays bound but not listening: QEMU can take the port, and the kernel gives it to
/// nobody who asks for a free one.
fn reserve(protocol: Protocol, address: SocketAddr) -> io::Result<(u16, Option<OwnedFd>)> {
    let socket = match (protocol, address) {
        (Protocol::Udp, _) => return Ok((UdpSocket::bind(address)?.local_addr()?.port(), None)),
        (_, SocketAddr::V4(_)) => TcpSocket::new_v4()?,
        (_, SocketAddr::V6(_)) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok((
        socket.local_addr()?.port(),
        Some(socket.as_fd().try_clone_to_owned()?),
    ))
}

/// As glibc's resolver will see it. A tap brings an IPv6 address of its own.
pub fn lacks_ipv4(makes_taps: bool) -> bool {
    let mut has_ipv6 = makes_taps && Path::new("/proc/net/if_inet6").exists();
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    for address in interfaces.filter_map(|interface| interface.address) {
        if address
            .as_sockaddr_in()
            .is_some_and(|v4| v4.ip() != Ipv4Addr::LOCALHOST)
        {
            return false;
        }
        has_ipv6 |= address
            .as_sockaddr_in6()
            .is_some_and(|v6| !v6.ip().is_loopback());
    }
    has_ipv6
}
