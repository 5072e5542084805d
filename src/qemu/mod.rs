//! A machine as arguments and as QMP commands, and the sockets of the QEMU that runs it.

mod agent;
pub mod arguments;
mod calls;
mod command;
mod connection;
pub mod disks;
pub mod extra_args;
pub mod forwards;
pub mod plugging;
mod port;
mod qmp;
mod questions;
mod queue;
mod screen;
pub mod serial;
pub mod snapshot;
#[cfg(test)]
mod tests;
pub mod transit;
mod usage;

pub use agent::{GuestAgent, VmopAgent};
pub use calls::perform;
pub use command::Command;
pub use connection::Connection;
pub use qmp::Qmp;
pub use questions::answer;
