//! The folders and devices of the host that a spec gives to the guest.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use uuid::Uuid;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    /// The tag by which the guest mounts it.
    pub name: String,
    pub path: PathBuf,
    pub read_only: bool,
    /// The source of the pod's volume, for `vmrunner manifest`.
    pub volume: Option<serde_json::Value>,
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HostDevice {
    #[serde(flatten)]
    pub kind: HostDeviceKind,
    #[serde(skip)]
    pub field: String,
}

/// It serializes as a manifest has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HostDeviceKind {
    Usb(UsbId),
    Claim(Claim),
    #[serde(untagged)]
    Vfio(Vfio),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vfio {
    /// As sysfs names it.
    Pci(String),
    Mdev(Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsbId {
    pub vendor: u16,
    pub product: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Claim {
    /// Among the pod's `resourceClaims`.
    pub name: String,
    /// `None` is all of its requests.
    pub request: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum ClaimSource {
    #[serde(rename = "resourceClaimName")]
    Named(String),
    #[serde(rename = "resourceClaimTemplateName")]
    Template(String),
}

impl HostDevice {
    pub fn usb(&self) -> Option<UsbId> {
        match self.kind {
            HostDeviceKind::Usb(id) => Some(id),
            _ => None,
        }
    }

    pub fn claim(&self) -> Option<&Claim> {
        match &self.kind {
            HostDeviceKind::Claim(claim) => Some(claim),
            _ => None,
        }
    }
}

fn hex(text: &str, digits: std::ops::RangeInclusive<usize>) -> Option<u32> {
    let fits = digits.contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit());
    u32::from_str_radix(text, 16).ok().filter(|_| fits)
}

impl Vfio {
    /// With or without the domain, as `lspci` prints it.
    pub fn pci(text: &str) -> Option<Self> {
        let (rest, function) = text.split_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
        let (domain, bus) = (hex(domain, 4..=8)?, hex(bus, 2..=2)?);
        let slot = hex(slot, 2..=2).filter(|it| *it < 32)?;
        let function = hex(function, 1..=1).filter(|it| *it < 8)?;
        Some(Self::Pci(format!(
            "{domain:04x}:{bus:02x}:{slot:02x}.{function}"
        )))
    }

    pub fn mdev(text: &str) -> Option<Self> {
        Uuid::parse_str(text).ok().map(Self::Mdev)
    }

    pub fn in_sysfs(&self) -> PathBuf {
        match self {
            Self::Pci(address) => format!("/sys/bus/pci/devices/{address}").into(),
            Self::Mdev(uuid) => format!("/sys/bus/mdev/devices/{uuid}").into(),
        }
    }
}

impl UsbId {
    pub fn parse(text: &str) -> Option<Self> {
        let (vendor, product) = text.split_once(':')?;
        Some(Self {
            vendor: hex(vendor, 4..=4)?.try_into().ok()?,
            product: hex(product, 4..=4)?.try_into().ok()?,
        })
    }
}

impl fmt::Display for Vfio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => write!(f, "PCI device {address}"),
            Self::Mdev(uuid) => write!(f, "mediated device {uuid}"),
        }
    }
}

impl fmt::Display for UsbId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.product)
    }
}

impl Serialize for UsbId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.request {
            Some(request) => write!(f, "{}/{request}", self.name),
            None => f.write_str(&self.name),
        }
    }
}
