//! A snapshot's folder. All of it blocks.
//!
//! ```text
//! disk0.qcow2, ...   each writable disk; perhaps backed by an image of the base
//! identity/          the files of the data directory
//! spec.yaml          for people
//! hardware.json      the machine
//! memory.raw         the boot RAM, and
//! devices.state      the rest of QEMU's stream, in a snapshot with memory
//! snapshot.json      the manifest, which is written last
//! ```

mod digest;
pub mod identity;
pub mod manifest;
pub mod planning;
mod reading;
mod writing;

pub use reading::Snapshot;
pub use writing::Draft;
