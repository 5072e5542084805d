//! The operating system's plumbing: children, signals, files, locks, the terminal and the log.

pub mod account;
pub mod background;
pub mod backstop;
pub mod crowd;
pub mod files;
pub mod limits;
pub mod locks;
pub mod log;
pub mod log_file;
pub mod raw;
pub mod reaper;
pub mod runtime;
pub mod signals;
pub mod sparse;
pub mod spawn;
pub mod stderr;
pub mod terminal;
