//! What a NIC with the pod's address needs: a route out, the ports, and a passt that can run here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};

use super::findings::Verdict;
use super::look::Look;
use super::network::{RESOLV_CONF, read_resolv_conf};
use super::{bridge, programs};
use crate::machine::facts::NetworkFacts;
use crate::machine::passt::{self, Circumstances, ENOUGH_FILES, Ports, in_words};
use crate::machine::{DeviceId, network};
use crate::spec::{Link, Protocol};
use crate::sys::limits::{self, CapabilitySet, Resource};
use crate::sys::runtime::wait_for;
use crate::sys::spawn::Helper;

/// An abstract socket, of which each network namespace has its own.
const LOCK: &str = "vmrunner: the pod's ports";

/// `displays` are the ports of SPICE and VNC.
pub fn check(
    look: &mut Look,
    networks: &mut BTreeMap<DeviceId, NetworkFacts>,
    displays: [Option<u16>; 2],
) {
    let mut nics = network::identified(&look.spec.networks).into_iter();
    let Some((id, nic)) = nics.find(|(_, nic)| nic.link == Link::Pod {}) else {
        return;
    };
    let (settings, field) = (look.settings, &nic.field);
    let need = format!("{field} needs the package passt");
    let program = programs::find("passt", &settings.passt, &need, &mut look.findings);
    match SocketAddr::from_abstract_name(LOCK).and_then(|it| UnixDatagram::bind_addr(&it)) {
        Ok(lock) => look.lease(&id, Some(lock)),
        Err(error) => look.findings.fail(
            "port",
            format!(
                "another VM has this host's ports for its `pod` network ({field}): {error}; stop \
                 it, or use a `user` network"
            ),
        ),
    }

    let forwards = Vec::from_iter(networks.values().flat_map(|it| &it.forwards));
    let forwarded = |protocol| {
        let own = forwards.iter().filter(|it| it.protocol == protocol);
        BTreeSet::from_iter(own.map(|it| it.host_port))
    };
    let mut taken_tcp = forwarded(Protocol::Tcp);
    taken_tcp.extend(displays.into_iter().flatten());
    taken_tcp.extend(settings.own_ports.iter().chain(&settings.extras.gdb_port));
    let range = ports_in("ip_local_port_range");
    let (_, help) = Helper::default()
        .ask(&program, &["--help"])
        .unwrap_or_default();
    let given = Circumstances {
        is_old: !help.is_empty() && !help.contains("--map-host-loopback"),
        open_files: limits::raise_ceiling(Resource::RLIMIT_NOFILE, ENOUGH_FILES),
        first_unprivileged: *ports_in("ip_unprivileged_port_start")
            .first()
            .unwrap_or(&1024),
        ephemeral: *range.first().unwrap_or(&32768)..=*range.last().unwrap_or(&60999),
        taken_tcp,
        taken_udp: forwarded(Protocol::Udp),
    };
    let (ports, mtu) = (Ports::choose(&given), way_out());
    report(look, &given, &ports);

    let stays_root = nix::unistd::geteuid().is_root()
        && settings.account.is_none()
        && !limits::may(CapabilitySet::SETUID | CapabilitySet::SETGID);
    let name = program.to_string_lossy();
    let arguments = |ports| passt::arguments(&name, mtu.unwrap_or(1500), ports, stays_root);
    networks.entry(id).or_default().passt = arguments(&ports);
    if mtu.is_none() {
        let text = format!(
            "this host has no default route, and so no address to give to the guest ({field}); \
             add one, or use a `user` network"
        );
        look.findings.fail("network", text);
    } else if program.is_file() {
        try_out(look, &arguments(&Ports::default()), field);
    }
}

fn try_out(look: &mut Look, argv: &[String], field: &str) {
    let socket = UnixStream::pair().map(|(theirs, _)| theirs.into());
    let socket = socket.map_err(|error| error.to_string());
    match socket.and_then(|socket| programs::try_helper(look, argv, socket)) {
        Ok(()) => look.findings.fine("passt", &argv[0]),
        Err(why) => look.findings.fail(
            "passt",
            format!(
                "passt does not run here ({field}): {why}; it must be allowed to make a user \
                 namespace and to mount in it, which a container's seccomp and AppArmor profiles \
                 often forbid; allow that, or use a `user` network"
            ),
        ),
    }
}

fn report(look: &mut Look, given: &Circumstances, ports: &Ports) {
    let (tcp, udp) = (in_words(&ports.tcp), in_words(&ports.udp));
    let text = format!("the guest gets the free ones of the ports {tcp} (TCP) and {udp} (UDP)");
    look.findings.add("port", Verdict::Note, text);
    let mut warn = |text: String| look.findings.warn("network", text);
    if given.is_old {
        warn(
            "this passt is old: it may let the guest's root reach this host's loopback, and stall \
             connections in which the guest speaks first; use one of 2025 or later, as in the image"
                .into(),
        );
    }
    if ports.lack_files {
        warn(format!(
            "the higher ports do not reach the guest, as passt may open only {} files; raise the \
             hard limit to {ENOUGH_FILES} (`ulimit -Hn`, or LimitNOFILE of the container runtime)",
            given.open_files
        ));
    }
    if given.first_unprivileged > 1 {
        warn(format!(
            "the ports below {} do not reach the guest; set the sysctl \
             net.ipv4.ip_unprivileged_port_start to 0",
            given.first_unprivileged
        ));
    }
    if read_resolv_conf(RESOLV_CONF).has_only_loopback_servers() {
        warn(format!(
            "the guest cannot reach the name servers of {RESOLV_CONF}, which are on loopback; set \
             one in the guest"
        ));
    }
}

fn ports_in(sysctl: &str) -> Vec<u16> {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{sysctl}")).unwrap_or_default();
    Vec::from_iter(text.split_whitespace().filter_map(|it| it.parse().ok()))
}

/// The MTU of the default route's interface.
fn way_out() -> Option<u32> {
    // The columns of the interface, and of the destination's mask or length.
    let tables = [("route", 0, 7), ("ipv6_route", 9, 1)];
    let name = tables.into_iter().find_map(|(table, interface, mask)| {
        let text = fs::read_to_string(format!("/proc/net/{table}")).ok()?;
        text.lines().find_map(|line| {
            let columns = Vec::from_iter(line.split_whitespace());
            let is_default = columns.get(mask)?.chars().all(|c| c == '0');
            let name = columns
                .get(interface)
                .filter(|it| is_default && **it != "lo");
            name.map(|it| (*it).to_owned())
        })
    })?;
    let interfaces = wait_for(bridge::interfaces()).ok()?;
    Some(interfaces.iter().find(|it| it.name == name)?.mtu)
}
