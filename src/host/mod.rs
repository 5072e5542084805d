//! Everything that touches the host. All `unsafe` lives here, in [`sys`].

pub mod account;
pub mod alarm;
pub mod backstop;
pub mod bridge;
mod cgroup;
pub mod data_dir;
mod disk;
pub mod doctor;
mod files;
mod firmware;
mod kvm;
pub mod memory;
mod ports;
pub mod process;
pub mod provision;
pub mod runtime_dir;
pub mod scratch;
pub mod signals;
pub mod spec_file;
pub mod survey;
mod sys;
pub mod tap;
pub mod terminal;

pub use files::memory_file;
