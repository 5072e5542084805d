//! Which host this is. A pod's own name says nothing about that.

use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Node {
    /// From `--node-name`.
    pub name: Option<String>,
    pub host_name: String,
    /// All containers of a host share it, until the host boots again.
    pub boot: Option<String>,
    /// It outlasts a boot. `None` in a container, whose image may bring its own.
    pub machine: Option<String>,
    /// The network namespace, among those of one boot.
    pub network: Option<u64>,
}

impl Node {
    pub fn this(name: Option<&str>) -> Self {
        let read = |path: &str| {
            let text = fs::read_to_string(path).ok()?;
            Some(text.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let host_name = nix::unistd::gethostname().unwrap_or_default();
        let host_name = host_name.to_string_lossy().into_owned();
        let is_contained =
            std::process::id() == 1 || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        // With the name, as hosts that were cloned from one image can share the id.
        let machine = read("/etc/machine-id").filter(|_| !is_contained).map(|id| {
            let digest = Sha256::digest(format!("vmrunner {id} {host_name}"));
            digest[..16]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect()
        });
        Self {
            name: name.map(str::to_owned),
            host_name,
            boot: read("/proc/sys/kernel/random/boot_id"),
            machine,
            network: fs::metadata("/proc/self/ns/net").ok().map(|it| it.ino()),
        }
    }

    /// Only where that is sure, as then a free lock proves that a holder is dead.
    pub fn is(&self, other: &Self) -> bool {
        match (&self.name, &other.name) {
            (Some(own), Some(name)) => own == name,
            _ => {
                self.shares_kernel(other)
                    || (self.machine.is_some() && self.machine == other.machine)
            }
        }
    }

    pub fn shares_kernel(&self, other: &Self) -> bool {
        self.boot.is_some() && self.boot == other.boot
    }

    pub fn shares_ports(&self, other: &Self) -> bool {
        self.shares_kernel(other) && self.network == other.network
    }

    pub fn title(&self) -> String {
        crate::text::printable(self.name.as_ref().unwrap_or(&self.host_name).as_bytes())
    }
}

/// Those at which another host may reach this one.
pub fn addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let usable = interfaces.filter_map(|it| {
        let address = it
            .address
            .filter(|_| it.flags.contains(InterfaceFlags::IFF_UP))?;
        let v4 = address.as_sockaddr_in().map(|it| it.ip());
        let v6 = address.as_sockaddr_in6().map(|it| it.ip());
        let v4 = v4.filter(|it| !it.is_link_local()).map(IpAddr::V4);
        let v6 = v6.filter(|it| !it.is_unicast_link_local()).map(IpAddr::V6);
        v4.or(v6).filter(|it| !it.is_loopback())
    });
    usable.collect()
}

/// The one from which this host would reach the nearest of another's. No packet is sent.
pub fn address_towards(theirs: &[IpAddr]) -> Option<IpAddr> {
    let own = addresses();
    let route = |target: &IpAddr| {
        let any = if target.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        };
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect((*target, 1)).ok()?;
        let source = socket.local_addr().ok()?.ip();
        let distance = match (source, target) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).into(),
            (IpAddr::V6(a), IpAddr::V6(b)) => a.to_bits() ^ b.to_bits(),
            _ => u128::MAX,
        };
        Some((distance, source))
    };
    // Each host may have a bridge for its containers, with the same address.
    let targets = theirs.iter().filter(|it| !own.contains(it));
    targets.filter_map(route).min().map(|(_, source)| source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_the_same_only_where_something_proves_it() {
        let node = |name: &str, boot: &str, machine: &str| {
            let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
            Node {
                name: given(name),
                boot: given(boot),
                machine: given(machine),
                ..Node::default()
            }
        };
        for (one, other, is_same) in [
            (node("", "1", ""), node("", "1", ""), true),
            (node("", "1", "m"), node("", "2", "m"), true),
            (node("a", "1", ""), node("a", "2", ""), true),
            (node("a", "1", "m"), node("", "1", ""), true),
            (node("a", "1", "m"), node("b", "1", "m"), false),
            (node("", "1", ""), node("", "2", ""), false),
            (node("", "", ""), node("", "", ""), false),
        ] {
            assert_eq!((one.is(&other), other.is(&one)), (is_same, is_same));
        }
    }
}
