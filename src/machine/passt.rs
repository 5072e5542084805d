//! passt's command line, and which of the pod's ports it gets.
//!
//! It holds a socket for each port, so the limit on open files may leave room for only some.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// For the guest's connections, each of which takes one or two.
const SPARE_FILES: u64 = 4096;
/// Some versions take a socket for each address family.
const FILES_PER_UDP_PORT: u64 = 2;
/// With this limit, every port fits.
pub const ENOUGH_FILES: u64 = 1 << 18;
const HIGHEST_PORT_OF_OLD: u16 = 49151;

pub struct Circumstances {
    /// It is from before August 2024.
    pub is_old: bool,
    pub open_files: u64,
    /// The kernel keeps the ports below this from a process without privileges, as passt is.
    pub first_unprivileged: u16,
    /// The guest's own connections go out from these.
    pub ephemeral: RangeInclusive<u16>,
    /// The runner's own.
    pub taken_tcp: BTreeSet<u16>,
    pub taken_udp: BTreeSet<u16>,
}

/// Those that reach the guest, in order.
#[derive(Debug, Default)]
pub struct Ports {
    pub tcp: Vec<u16>,
    pub udp: Vec<u16>,
    pub lack_files: bool,
}

impl Ports {
    pub fn choose(given: &Circumstances) -> Self {
        let highest = if given.is_old {
            HIGHEST_PORT_OF_OLD
        } else {
            u16::MAX
        };
        let all = |taken: &BTreeSet<u16>| {
            let ports = given.first_unprivileged.max(1)..=highest;
            Vec::from_iter(ports.filter(|it| !taken.contains(it) && !given.ephemeral.contains(it)))
        };
        let (mut tcp, mut udp) = (all(&given.taken_tcp), all(&given.taken_udp));
        let wanted = tcp.len() + udp.len();
        let files = given.open_files - SPARE_FILES.min(given.open_files / 2);
        let count = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
        // Far more services use TCP.
        tcp.truncate(count(files / 4 * 3));
        udp.truncate(count((files - tcp.len() as u64) / FILES_PER_UDP_PORT));
        Self {
            lack_files: tcp.len() + udp.len() < wanted,
            tcp,
            udp,
        }
    }
}

/// Such as `1-5899, 5901-32767`.
pub fn in_words(ports: &[u16]) -> String {
    let runs = ports.chunk_by(|a, b| b - a == 1);
    let runs = runs.filter_map(|run| Some(format!("{}-{}", run.first()?, run.last()?)));
    Vec::from_iter(runs).join(", ")
}

/// Only where all ranges are exclusions does passt skip a port that something else listens on.
fn exclusions(ports: &[u16]) -> String {
    if ports.is_empty() {
        return "none".into();
    }
    let bounds = ports.iter().map(|it| u32::from(*it)).chain([1 << 16]);
    let (mut gaps, mut next) = (Vec::new(), 0);
    for port in bounds {
        gaps.extend((next < port).then(|| format!("~{next}-{}", port - 1)));
        next = port + 1;
    }
    gaps.join(",")
}

/// `stays_root` is for a root that may not become another user.
pub fn arguments(program: &str, mtu: u32, ports: &Ports, stays_root: bool) -> Vec<String> {
    let (mtu, tcp, udp) = (
        mtu.min(65520).to_string(),
        exclusions(&ports.tcp),
        exclusions(&ports.udp),
    );
    let mut argv = vec![program, "--foreground", "--quiet", "--fd", "3"];
    // The gateway's address would else lead to this host's loopback, and to what trusts that.
    argv.extend(["--no-map-gw", "--mtu", &mtu]);
    argv.extend(["--tcp-ports", &tcp, "--udp-ports", &udp]);
    argv.extend(stays_root.then_some(["--runas", "0"]).into_iter().flatten());
    argv.into_iter().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_files(open_files: u64) -> Ports {
        Ports::choose(&Circumstances {
            is_old: false,
            open_files,
            first_unprivileged: 0,
            ephemeral: 32768..=60999,
            taken_tcp: [5900, 5901, 40000].into(),
            taken_udp: [53].into(),
        })
    }

    #[test]
    fn all_ports_but_ours_and_the_ephemeral_ones_reach_the_guest() {
        let ports = with_files(ENOUGH_FILES);
        assert!(!ports.lack_files);
        assert_eq!(in_words(&ports.tcp), "1-5899, 5902-32767, 61000-65535");
        assert_eq!(exclusions(&ports.tcp), "~0-0,~5900-5901,~32768-60999");
        assert_eq!(exclusions(&ports.udp), "~0-0,~53-53,~32768-60999");
    }

    #[test]
    fn a_low_limit_keeps_the_lowest_ports_and_room_for_connections() {
        for limit in [0, 1024, 20_000, 65_536] {
            let ports = with_files(limit);
            let files = (ports.tcp.len() + 2 * ports.udp.len()) as u64;
            assert!(ports.lack_files && files + SPARE_FILES.min(limit / 2) <= limit);
        }
        assert_eq!(in_words(&with_files(20_000).tcp), "1-5899, 5902-11930");
        assert_eq!(exclusions(&with_files(0).tcp), "none");
    }
}
