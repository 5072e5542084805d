//! A device: the half that the guest sees, and the half that this host provides.

use serde::Serialize;
use serde_json::json;

use super::context::Context;
use super::part::{Descriptor, Part, Value};
use super::record::DeviceId;
use crate::spec::{Bytes, Location, Password, User};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub id: DeviceId,
    /// The path in a manifest that asks for it.
    pub field: String,
    /// How people know it, where there can be several.
    pub label: Option<String>,
    pub guest: Guest,
    pub backend: Backend,
    /// What can change while the guest runs.
    pub setting: Option<Setting>,
}

/// This must be the same wherever and whenever the guest runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    /// On the root bus.
    pub slot: Option<u8>,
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

    pub(super) fn labelled(self, label: String) -> Self {
        Self {
            label: Some(label),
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
        self.guest([part.set("bus", "pcie.0").set("addr", Value::Slot(slot))])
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
