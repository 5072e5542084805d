//! A port of the host that leads to one of the guest, in a spec and in the status.

use std::fmt;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Forward {
    /// 0 takes a free port.
    pub host_port: u16,
    pub guest_port: u16,
    pub protocol: Protocol,
    /// QEMU forwards IPv4 only.
    pub address: Ipv4Addr,
    /// Where it leads. Only in the status: a spec has it beside the forwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_address: Option<Ipv4Addr>,
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (protocol, address, to) = (self.protocol, self.address, self.guest_port);
        write!(
            f,
            "{protocol} {address}:{} to guest port {to}",
            self.host_port
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}
