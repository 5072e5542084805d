//! Where this user's VMs keep their data and their logs, unless they are told otherwise.

use std::path::PathBuf;

use nix::unistd::geteuid;

use crate::api::Failure;
use crate::sys::files::directory_variable;

/// `in_home` is for a runner config, whose data is there for root too.
pub fn data_root(in_home: bool) -> Result<PathBuf, Failure> {
    if geteuid().is_root() && !in_home {
        return Ok("/var/lib/vmrunner".into());
    }
    own_folder("XDG_DATA_HOME", ".local/share")
        .ok_or_else(|| Failure::host("this user has no home directory; use --data-dir"))
}

pub fn data_roots() -> Vec<PathBuf> {
    let mut roots = Vec::from_iter([false, true].into_iter().flat_map(data_root));
    roots.dedup();
    roots
}

pub fn log_root() -> Result<PathBuf, Failure> {
    if geteuid().is_root() {
        return Ok("/var/log/vmrunner".into());
    }
    own_folder("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
        Failure::host("this user has no home directory for the log; set XDG_STATE_HOME")
    })
}

fn own_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let base = directory_variable(variable).or_else(|| Some(std::env::home_dir()?.join(in_home)));
    Some(base?.join("vmrunner"))
}
