//! Looks at the host, and takes what a device needs of it.

pub mod bell;
pub mod bridge;
pub mod bridge_helper;
pub mod descriptors;
pub mod disk;
mod findings;
pub mod firmware;
pub mod follower;
pub mod helper_sockets;
pub mod kernel;
pub mod kvm;
mod look;
pub mod memory;
pub mod network;
pub mod node;
pub mod pod_network;
pub mod ports;
pub mod programs;
mod qcow2;
pub mod runtime_dir;
pub mod shares;
pub mod spec_file;
pub mod tap;
pub mod termination_log;
mod unfinished;
pub mod uplink;
pub mod usb;
pub mod vfio;
mod watches;

pub use findings::{Findings, Verdict};
pub use look::{Fork, Leases, Look, Memory, Settings};
