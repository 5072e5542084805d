//! Makes and grows image files, and the throw-away overlays of `--ephemeral`.
//!
//! All of it blocks. A new disk is built in a hidden folder beside its place, and gets its name
//! only when it is complete and synced.

mod cache;
mod chain;
mod check;
mod content;
mod disk;
mod document;
mod download;
mod edition;
mod failures;
mod header;
mod http;
mod image;
mod imported;
mod inspection;
mod job;
mod layout;
mod qcow2;
pub mod qemu_img;
mod retry_after;
pub mod room;
mod sectors;
mod sink;
mod source;
mod staging;
mod sums;
#[cfg(test)]
mod tests;
mod unpack;

pub use chain::{check_confined, whole_chain, with_named_files};
pub use check::{Start, check};
pub use disk::{about, exists, has_work, live_size, overlay, prepare, size_of};
pub use image::{FileId, Image};
pub use job::{Job, Meter, TICK};
pub use staging::Staging;
