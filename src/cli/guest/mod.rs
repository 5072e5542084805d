//! Programs and files in the guest, by way of the stock guest agent. `exec` and `cp` build on this.

pub mod agent;
mod captured;
pub mod file;
pub mod job;
pub mod process;
pub mod script;
mod spool;
mod streamed;
pub mod streams;
