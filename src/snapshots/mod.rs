//! What the commands do with snapshots, in their own process and with their own user's rights. All
//! of it blocks.
//!
//! A runner never touches a snapshot's folder. The command writes it, through a storage daemon of
//! its own, so that a folder which is full or hangs can hold up nothing but that command.

mod daemon;
pub mod forking;
pub mod live;
pub mod merging;
mod placing;
pub mod restoring;
pub mod stopped;
pub mod taking;
mod tenancy;

pub use daemon::Daemon;
