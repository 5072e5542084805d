//! NICs, and what they are connected to.

use std::net::Ipv4Addr;

use serde::Serialize;

pub use crate::api::{Forward, Protocol};
use crate::spec::values::Mac;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Nic {
    pub name: Option<String>,
    /// QEMU's `-device` value, so it may carry properties.
    pub device: String,
    pub mac: Option<Mac>,
    pub bootindex: Option<u32>,
    #[serde(flatten)]
    pub link: Link,
    /// Where the file names its bridge or user network, for messages.
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    Tap {
        bridge: String,
        mtu: Option<u32>,
    },
    User {
        net: Option<String>,
        forwards: Vec<Forward>,
        restrict: bool,
        #[serde(rename = "guestAddress")]
        guest_address: Option<Ipv4Addr>,
    },
    Pod {},
}
