//! A network namespace with no route out. The test's thread is in it, and so is every process,
//! thread and socket that it makes.

use std::fs::{self, File};
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::skip::Lack;
use super::{Value, run, wait_for};

/// The guest's TCP service, as seen from a bridge.
pub const GUEST_ON_BRIDGE: &str = "192.168.76.2:7000";
pub const HOST_ON_BRIDGE: &str = "192.168.76.1";
pub const GUEST_PORT: u16 = 7000;

const THIS_THREAD: &str = "/proc/thread-self/ns/net";

pub struct Network {
    outside: File,
    /// Held open, so that no other namespace can get its number.
    inside: File,
}

impl Network {
    pub fn enter() -> Result<Self, Lack> {
        let outside = File::open(THIS_THREAD).unwrap();
        unshare(CloneFlags::CLONE_NEWNET)
            .map_err(|error| format!("needs root, for a network namespace ({error})"))?;
        let inside = File::open(THIS_THREAD).unwrap();
        run(&["ip", "link", "set", "lo", "up"]);
        Ok(Self { outside, inside })
    }

    /// A bridge on which the host is `HOST_ON_BRIDGE`.
    pub fn add_bridge(&self, name: &str, mtu: u32) {
        let address = format!("{HOST_ON_BRIDGE}/24");
        run(&["ip", "link", "add", name, "type", "bridge"]);
        run(&["ip", "link", "set", name, "mtu", &mtu.to_string(), "up"]);
        run(&["ip", "address", "add", &address, "dev", name]);
    }

    /// As `ip -json -details link` has them.
    pub fn links(&self) -> Vec<Value> {
        serde_json::from_str(&run(&["ip", "-json", "-details", "link"])).unwrap()
    }

    pub fn taps(&self) -> Vec<Value> {
        let mut links = self.links();
        links.retain(|link| link["linkinfo"]["info_kind"] == "tun");
        links
    }

    /// The living processes in here, all of which descend from the test.
    pub fn processes(&self) -> Vec<Pid> {
        let ours = self.inside.metadata().unwrap().ino();
        let is_inside =
            |pid: &Pid| fs::metadata(format!("/proc/{pid}/ns/net")).is_ok_and(|n| n.ino() == ours);
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw)
            .filter(|pid| *pid != Pid::this() && is_inside(pid))
            .collect()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for pid in self.processes() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let _ = setns(&self.outside, CloneFlags::CLONE_NEWNET);
    }
}

/// A second host: another network namespace, at the end of a cable from the test's own.
pub struct Neighbour {
    network: Network,
}

impl Neighbour {
    pub fn of(own: &Network) -> Self {
        let network = Network::enter().unwrap();
        let home = format!("/proc/{}/fd/{}", Pid::this(), own.inside.as_raw_fd());
        run(&[
            "ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", &home,
        ]);
        for (namespace, address) in [(&network, "10.77.0.2/24"), (own, "10.77.0.1/24")] {
            setns(&namespace.inside, CloneFlags::CLONE_NEWNET).unwrap();
            run(&["ip", "address", "add", address, "dev", "cable"]);
            run(&["ip", "link", "set", "cable", "up"]);
        }
        Self { network }
    }

    /// As a node is for its pod. The test's own host is then 10.77.0.1 and fd77::1.
    pub fn become_gateway(&self, mtu: u32) {
        let cable = |host| {
            format!("ip link set cable mtu {mtu}; ip address add fd77::{host}/64 dev cable nodad")
        };
        self.enter(|| run(&["sh", "-ec", &cable(2)]));
        let routes = "ip route add default via 10.77.0.2; ip route add default via fd77::2";
        run(&["sh", "-ec", &format!("{}; {routes}", cable(1))]);
    }

    /// What `work` starts stays there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        setns(&self.network.inside, CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(&self.network.outside, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    pub fn processes(&self) -> Vec<Pid> {
        self.network.processes()
    }

    /// `up` or `down`.
    pub fn link(&self, state: &str) {
        self.enter(|| run(&["ip", "link", "set", "cable", state]));
    }

    /// So that a guest takes minutes to get there.
    pub fn throttle(&self, is_slow: bool) {
        let rate = if is_slow { "4mbit" } else { "100gbit" };
        let filter = ["tbf", "rate", rate, "burst", "1mb", "latency", "1s"];
        run(&[
            &["tc", "qdisc", "replace", "dev", "cable", "root"][..],
            &filter,
        ]
        .concat());
    }
}

/// What the guest's TCP service says at this address, once it answers.
#[track_caller]
pub fn ask_guest(address: &str) -> String {
    let address: SocketAddr = address.parse().unwrap();
    let limit = Duration::from_secs(10);
    let ask = || {
        let mut stream = TcpStream::connect_timeout(&address, limit)?;
        stream.set_read_timeout(Some(limit))?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    wait_for("an answer from the guest's port", || match ask() {
        Ok(answer) if !answer.is_empty() => Ok(answer.trim().to_owned()),
        other => Err(format!("{address}: {other:?}")),
    })
}
