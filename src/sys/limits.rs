//! This process's capabilities and limits, which its children inherit.

pub use nix::sys::resource::Resource;
use nix::sys::resource::{getrlimit, setrlimit};

pub use super::raw::return_large_blocks;
pub use rustix::thread::CapabilitySet;

pub fn may(capabilities: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|own| own.effective.contains(capabilities))
}

/// Raises the hard limit to `wanted` if that is allowed, and returns what it is then.
pub fn raise_ceiling(resource: Resource, wanted: u64) -> u64 {
    let (soft, hard) = getrlimit(resource).unwrap_or_default();
    match hard < wanted && setrlimit(resource, soft, wanted).is_ok() {
        true => wanted,
        false => hard,
    }
}

/// The same for the limit that is in force.
pub fn raise(resource: Resource, wanted: u64) -> u64 {
    let hard = raise_ceiling(resource, wanted);
    let _ = setrlimit(resource, hard, hard);
    hard
}
