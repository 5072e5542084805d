//! The addresses that QEMU makes of a user network's `net`.

use std::fmt;
use std::net::Ipv4Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserNet {
    base: u32,
    prefix: u32,
}

impl Default for UserNet {
    fn default() -> Self {
        Self {
            base: Ipv4Addr::new(10, 0, 2, 0).to_bits(),
            prefix: 24,
        }
    }
}

impl UserNet {
    /// QEMU takes no prefix below 4, and needs room for the guest at the 15th address.
    pub fn parse(text: &str) -> Option<Self> {
        let (address, mask) = text.split_once('/').unzip();
        let address: Ipv4Addr = address.unwrap_or(text).parse().ok()?;
        let prefix = match mask {
            None => implied_prefix(address),
            Some(mask) => match mask.parse::<Ipv4Addr>().map(Ipv4Addr::to_bits) {
                Ok(bits) => Some(bits.leading_ones()).filter(|ones| *ones == bits.count_ones()),
                Err(_) => mask.parse().ok(),
            }
            .filter(|prefix| (4..=27).contains(prefix))?,
        };
        let base = address.to_bits() & !(u32::MAX >> prefix);
        Some(Self { base, prefix })
    }

    /// For the `net` of a valid spec.
    pub fn of(net: Option<&str>) -> Self {
        net.and_then(Self::parse).unwrap_or_default()
    }

    /// What DHCP gives the guest, and where forwards lead, by default.
    pub fn guest(self) -> Ipv4Addr {
        self.address(0x20f)
    }

    /// Returns why the guest cannot have it.
    pub fn refuses(self, address: Ipv4Addr) -> Option<String> {
        let taken = [
            (0, "the network's own address"),
            (0x202, "the gateway"),
            (0x203, "the name server"),
            (u32::MAX, "the broadcast address"),
        ];
        let role = match taken.iter().find(|(at, _)| self.address(*at) == address) {
            Some((_, role)) => format!("is {role} in"),
            None if self.address(address.to_bits()) != address => "is outside".to_owned(),
            None => return None,
        };
        let example = self.guest();
        Some(format!(
            "{role} the network {self}; change `net`, or use an address such as {example}"
        ))
    }

    fn address(self, host: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.base | (host & (u32::MAX >> self.prefix)))
    }
}

impl fmt::Display for UserNet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(0), self.prefix)
    }
}

/// QEMU's guess, which goes by classes and private ranges.
fn implied_prefix(address: Ipv4Addr) -> u32 {
    match address.octets() {
        [0..128, ..] => 8,
        [172, 16..32, ..] => 12,
        [128..192, ..] | [192, 168, ..] => 16,
        [198, 18, ..] => 15,
        [224..=255, ..] => 24,
        _ => 28,
    }
}
