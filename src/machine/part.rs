//! One of the things that QEMU builds a machine from, such as a device or what is behind it.

use std::path::{Path, PathBuf};

use crate::spec::Secret;

#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// QEMU's word for it: `device`, `chardev`, `blockdev`, ...
    pub class: &'static str,
    /// Its driver or type, if it has one.
    pub driver: String,
    pub properties: Vec<(&'static str, Value)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Text(String),
    Number(u64),
    Switch(bool),
    /// On a PCI bus.
    Slot(u8),
    /// The numbers that these have in QEMU.
    Descriptors(Vec<Descriptor>),
    /// A name by which QEMU can open it.
    PathOf(Descriptor),
    /// Properties in QEMU's own syntax, from a field that the spec documents as raw.
    Raw(String),
}

/// Something that the runner opens or makes, and a child inherits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// One end of a socket pair.
    Channel(Channel),
    /// One queue of the tap of the NIC with this number and label.
    Tap {
        number: String,
        nic: String,
        bridge: String,
    },
    /// A device of the host, open for reading and writing.
    Node(PathBuf),
    /// A file in memory, with what it is for. The user of `--run-as` may not get at the original.
    Secret(&'static str, Secret),
    /// A socket at which QEMU waits for passt, and for each one that takes its place.
    ForPasst,
    /// A connection to the virtiofsd of the share with this name.
    ToVirtiofsd(String),
    Seed,
    Screenshot,
    DataLock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Qmp,
    Serial,
    GuestAgent,
    VmopAgent,
    /// Between QEMU and swtpm. The others lead to the runner.
    Tpm,
}

impl Part {
    pub fn new(class: &'static str, driver: &str) -> Self {
        Self {
            class,
            driver: driver.to_owned(),
            properties: Vec::new(),
        }
    }

    /// For a class that has properties only.
    pub fn of(class: &'static str) -> Self {
        Self::new(class, "")
    }

    pub fn device(driver: &str) -> Self {
        Self::new("device", driver)
    }

    pub fn socket(id: &str, channel: Channel) -> Self {
        let chardev = Self::new("chardev", "socket").set("id", id);
        chardev.set("fd", Descriptor::Channel(channel))
    }

    pub fn set(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.properties.push((key, value.into()));
        self
    }

    pub fn set_some(mut self, key: &'static str, value: Option<impl Into<Value>>) -> Self {
        self.properties
            .extend(value.map(|value| (key, value.into())));
        self
    }

    pub fn on_if(self, key: &'static str, on: bool) -> Self {
        self.set_some(key, on.then_some(true))
    }

    pub fn raw(self, properties: &str) -> Self {
        let properties = Some(properties.trim_matches(',')).filter(|text| !text.is_empty());
        self.set_some("", properties.map(|text| Value::Raw(text.to_owned())))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.properties.iter().find_map(|property| match property {
            (name, Value::Text(text)) if *name == key => Some(text.as_str()),
            _ => None,
        })
    }

    /// Of a device, where raw properties may give it too.
    pub fn id(&self) -> Option<&str> {
        let raw = self.properties.iter().find_map(|(_, value)| match value {
            Value::Raw(text) => text.split(',').find_map(|it| it.strip_prefix("id=")),
            _ => None,
        });
        raw.or(self.text("id"))
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.properties.iter().find_map(|property| match property {
            (name, Value::Number(number)) if *name == key => Some(*number),
            _ => None,
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.properties.iter().flat_map(|(_, value)| match value {
            Value::Descriptors(descriptors) => descriptors.as_slice(),
            Value::PathOf(descriptor) => std::slice::from_ref(descriptor),
            _ => &[],
        })
    }
}

/// A raw `model,property,...` value of the spec.
pub(super) fn split_model(value: &str) -> (&str, &str) {
    value.split_once(',').unwrap_or((value, ""))
}

macro_rules! values {
    ($($type:ty => $convert:expr,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

values! {
    String => Value::Text,
    &str => |text: &str| Value::Text(text.to_owned()),
    &String => |text: &String| Value::Text(text.clone()),
    &Path => |path: &Path| Value::Text(path.display().to_string()),
    u32 => |number: u32| Value::Number(number.into()),
    bool => Value::Switch,
    Descriptor => |descriptor| Value::Descriptors(vec![descriptor]),
}
