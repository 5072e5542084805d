//! The real binary with a real guest, on the bare host. `scripts/test vm` runs these.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod accelerator;
mod agents;
mod boot_disk;
mod bootable;
mod buses;
mod cdrom;
mod disks;
mod display;
mod distributions;
mod edits;
mod firmware;
mod format;
mod java;
mod kernel;
mod live;
mod machine;
mod network;
mod ovmf;
mod pod_network;
mod refusals;
mod resize;
mod shares;
mod stopping;
mod tolerance;
mod user_network;
mod view;
