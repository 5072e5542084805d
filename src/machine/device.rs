//! A device: the half that the guest sees, and the half that this host provides.

use serde::Serialize;
use serde_json::json;

use super::context::Context;
use super::part::{Descriptor, Part, Value};
use super::record::DeviceId;
use super::slots;
use crate::spec::{Bytes, Disk, Forward, Link, Location, Nic, Password, User};

pub(super) const SHARES: &str = "spec.vm.shares";
pub(super) const HOST_DEVICES: &str = "spec.vm.devices";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub id: DeviceId,
    /// The path in a manifest that asks for it.
    pub field: String,
    /// How people know it, where there can be several.
    pub label: Option<String>,
    pub entry: Option<Entry>,
    pub guest: Guest,
    pub backend: Backend,
    /// What can change while the guest runs.
    pub setting: Option<Setting>,
}

/// What the spec said of a device that can come and go, when it came.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Disk(Box<Disk>),
    Nic(Box<Nic>),
}

/// This must be the same wherever and whenever the guest runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    pub slot: Option<u8>,
    /// It has registers in I/O space, which only some root ports pass on.
    pub needs_io: bool,
    pub parts: Vec<Part>,
}

/// This is worked out anew on each host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backend {
    /// What the spec asks of the host, each with its key under the device's `field`, or with none.
    pub wishes: Vec<(&'static str, serde_json::Value)>,
    pub parts: Vec<Part>,
    /// What QEMU inherits besides those that a part names.
    pub descriptors: Vec<Descriptor>,
    pub helper: Option<HelperCommand>,
}

/// A program that serves one device, for as long as QEMU has that.
#[derive(Clone, Debug, PartialEq)]
pub struct HelperCommand {
    pub name: &'static str,
    pub argv: Vec<String>,
    /// QEMU's side of it. The program has its own side as descriptor 3.
    pub socket: Descriptor,
}

/// None depends on a field that waits for a restart, so a size may be above the running maximum.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    Cpus(u32),
    /// No target leaves the balloon as it is. Writing down the default is a change too.
    Ram {
        target: Option<Bytes>,
        is_default: bool,
    },
    Disc {
        drive: usize,
        image: Option<Location>,
    },
    /// The least that a disk is to have.
    Size(Option<Bytes>),
    Forwards(Vec<Forward>),
    Password(Password),
    LoggedInUser(Option<User>),
    ResetCounter(Option<i64>),
}

impl Device {
    pub(super) fn new(id: impl Into<DeviceId>, field: &str) -> Self {
        Self {
            id: id.into(),
            field: field.to_owned(),
            ..Self::default()
        }
    }

    /// One that no field asks for.
    pub(super) fn built_in(id: &str) -> Self {
        Self::new(id, "spec.vm")
    }

    pub(super) fn listed(self, label: String, entry: Entry) -> Self {
        Self {
            label: Some(label),
            entry: Some(entry),
            ..self
        }
    }

    pub(super) fn live(self, setting: Option<Setting>) -> Self {
        Self { setting, ..self }
    }

    pub(super) fn guest(mut self, parts: impl IntoIterator<Item = Part>) -> Self {
        self.guest.parts.extend(parts);
        self
    }

    /// Adds a part to the guest half, in this device's recorded slot.
    pub(super) fn on_bus(mut self, cx: &Context, part: Part) -> Self {
        let slot = cx.slot(&self.id);
        self.guest.slot = Some(slot);
        let (bus, slot) = match slots::port(slot) {
            Some(port) => (slots::port_id(port), 0),
            None => ("pcie.0".to_owned(), slot),
        };
        self.guest([part.set("bus", bus).set("addr", Value::Slot(slot))])
    }

    pub(super) fn backend(mut self, parts: impl IntoIterator<Item = Part>) -> Self {
        self.backend.parts.extend(parts);
        self
    }

    pub(super) fn wish(mut self, key: &'static str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).unwrap_or_else(|error| json!(error.to_string()));
        self.backend.wishes.push((key, value));
        self
    }

    pub(super) fn helper(mut self, helper: Option<HelperCommand>) -> Self {
        self.backend.helper = helper;
        self
    }

    /// Gives an id to each part that the guest sees and that has none.
    pub(super) fn name_parts(&mut self) {
        let parts = self.guest.parts.iter_mut();
        for (rank, part) in parts.filter(|it| it.class == "device").enumerate() {
            let name = if rank == 0 { &self.id } else { &part.driver };
            if part.id().is_none() {
                let id = format!("vmr-{name}");
                part.properties.insert(0, ("id", id.into()));
            }
        }
    }

    /// What QEMU calls the part on the PCI bus. What is behind that comes and goes with it.
    pub fn qemu_id(&self) -> Option<&str> {
        self.guest.parts.first()?.id()
    }

    /// What QEMU calls the block node or the network behind it.
    pub fn backend_name(&self) -> Option<&str> {
        let part = self.backend.parts.last()?;
        part.text("node-name").or(part.text("id"))
    }

    pub fn address(&self) -> Option<String> {
        self.guest.slot.filter(|slot| *slot > 0).map(slots::address)
    }

    pub fn disk(&self) -> Option<&Disk> {
        match &self.entry {
            Some(Entry::Disk(disk)) => Some(disk),
            _ => None,
        }
    }

    pub fn nic(&self) -> Option<&Nic> {
        match &self.entry {
            Some(Entry::Nic(nic)) => Some(nic),
            _ => None,
        }
    }

    pub fn has_pod_address(&self) -> bool {
        self.nic().is_some_and(|it| it.link == Link::Pod {})
    }

    /// A share or a device of the host. Neither travels with a guest.
    pub fn is_of_host(&self) -> bool {
        [SHARES, HOST_DEVICES].contains(&self.field.as_str())
    }

    pub fn mac(&self) -> Option<&str> {
        self.guest.parts.last()?.text("mac")
    }

    /// Those that the spec wants now.
    pub fn forwards(&self) -> &[Forward] {
        match &self.setting {
            Some(Setting::Forwards(forwards)) => forwards,
            _ => &[],
        }
    }

    pub fn kind(&self) -> &'static str {
        if self.nic().is_some() {
            "network"
        } else {
            "disk"
        }
    }

    /// Such as `disk data`.
    pub fn title(&self) -> String {
        format!(
            "{} {}",
            self.kind(),
            self.label.as_deref().unwrap_or_default()
        )
    }

    /// Whether the two have one file or one MAC, and so cannot be in a machine together.
    pub fn clashes_with(&self, other: &Self) -> bool {
        let files = self.disk().zip(other.disk());
        files.is_some_and(|(a, b)| a.path == b.path)
            || (self.mac().is_some() && self.mac() == other.mac())
    }

    /// In the order in which QEMU creates them.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.backend.parts.iter().chain(&self.guest.parts)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.parts()
            .flat_map(Part::descriptors)
            .chain(&self.backend.descriptors)
    }
}
