//! The machine as a value. It is made from the spec, facts about the host and the record, and from
//! nothing else, so another process can make the very same one.
//!
//! A [`Machine`] is a board and a list of devices. Each kind of device has a file here, with a
//! function `devices` that `assembly` calls.

mod assembly;
mod board;
pub mod cdrom;
mod chipset;
mod context;
pub mod cpus;
mod device;
mod diff;
pub mod disk;
pub mod display;
pub mod facts;
pub mod firmware;
pub mod java;
pub mod memory;
pub mod network;
mod part;
pub mod ports;
pub mod record;
mod revision;
pub mod seed;
mod summary;
#[cfg(test)]
pub mod tests;
mod tpm;
pub mod variables;

pub use assembly::Machine;
pub use device::Setting;
pub use diff::diff;
pub use part::{Channel, Descriptor, Part, Value};
pub use record::DeviceId;
pub use summary::summary;
