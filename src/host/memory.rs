//! Whether the VM fits the memory limit that this process is under.

use std::fs;
use std::path::Path;

use super::look::Look;
use crate::machine::memory::footprint;
use crate::spec::Bytes;

/// cgroup v1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

pub fn check(look: &mut Look) {
    let (needed, findings) = (footprint(look.spec), &mut look.findings);
    match limit() {
        Some(limit) if limit < needed => findings.warn(
            "memory",
            format!(
                "the memory limit is {limit}, but maximumRam and overhead may take {needed}, \
                 whatever currentRam says; raise the limit, or the OOM killer may end the VM"
            ),
        ),
        Some(limit) => findings.fine(
            "memory",
            format!("needs up to {needed}; the limit is {limit}"),
        ),
        None => findings.fine("memory", format!("needs up to {needed}; there is no limit")),
    }
}

/// The lowest limit of our cgroup and its ancestors, in either version of cgroups.
fn limit() -> Option<Bytes> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        // A container may see its own group at the mount's root, which is the last ancestor.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let read = |group| fs::read_to_string(Path::new(mount).join(group).join(file)).ok();
        groups
            .filter_map(|group| read(group)?.trim().parse::<u64>().ok())
            .min()
    });
    limits.min().filter(|limit| *limit < UNLIMITED).map(Bytes)
}
