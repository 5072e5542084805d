//! The harness of the suites that run the real binary with a real guest. A suite takes it with
//! `#[path = "../support/mod.rs"] mod support;`. A test reads like this:
//!
//! ```ignore
//! let host = need!(Host::new());
//! host.guest_disk(BOOT_DISK, "agent=absent");
//! host.write_spec(&manifest(json!({"currentCpus": 2})));
//! let mut vm = host.boot();
//! assert_eq!(vm.sh("show cpus"), "2");
//! vm.shut_down();
//! host.assert_nothing_left();
//! ```
//!
//! The guest's commands are the files in `tests/guest/root/bin`; its `init` tells the rest.

// Each suite uses a part of this, and a failure here is a failed test.
#![allow(dead_code, unused_imports, unused_macros)]
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

pub mod browser;
pub mod command;
mod cores;
pub mod fixtures;
pub mod host;
pub mod mounts;
pub mod network;
pub mod process;
pub mod runner;
pub mod skip;
pub mod spec;
pub mod spice;
pub mod vnc;
pub mod wait;

pub use command::{Finished, run, try_run};
pub use host::{BOOT_DISK, DATA_DIR, Host, RUNTIME_DIR, SPEC};
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use runner::Runner;
pub use serde_json::{Value, json};
pub(crate) use skip::need;
pub use spec::{manifest, merged, runner_config};
pub use wait::{PATIENCE, wait_for, wait_until};

pub const MIB: u64 = 1 << 20;

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// Whether a list of texts in a status, such as its warnings, has one that contains `part`.
pub fn mentions(list: &Value, part: &str) -> bool {
    let mut texts = list.as_array().unwrap().iter().filter_map(Value::as_str);
    texts.any(|text| text.contains(part))
}
