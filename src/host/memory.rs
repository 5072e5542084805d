//! Whether the VM fits the host's memory, and the limits that this process is under.

use std::fs;
use std::path::Path;

use super::look::Look;
use crate::lifecycle::remedies::NO_MEMORY;
use crate::machine::facts::{Accelerator, ExtraArgs};
use crate::machine::ram_sizes::{bounds, footprint};
use crate::spec::Bytes;

/// cgroup v1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

/// All that a process has touched, wherever that is now.
pub fn in_use_by(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = |line: &str| {
        let (key, value) = line.split_once(':')?;
        let number = value.split_whitespace().next()?.parse::<u64>().ok();
        number.filter(|_| ["RssAnon", "RssShmem", "VmSwap", "HugetlbPages"].contains(&key))
    };
    Some(status.lines().filter_map(kibibytes).sum::<u64>() << 10)
}

/// Returns the limit.
pub fn check(look: &mut Look, accelerator: Accelerator, extra: ExtraArgs) -> Option<Bytes> {
    let (needed, findings) = (footprint(look.spec), &mut look.findings);
    let (bounds, limit) = (bounds(look.spec), limit());
    let (field, counted) = match bounds.can_plug() {
        true => ("minimumRam", "the guest's RAM and overhead"),
        false => ("maximumRam", "maximumRam and overhead"),
    };
    let regardless = if bounds.can_plug() {
        ""
    } else {
        ", whatever currentRam says"
    };
    match limit {
        _ if !extra.may_provide_ram && !can_reserve([bounds.boot.0, code_buffer(accelerator)]) => {
            let text = format!(
                "the host refuses to reserve {} (spec.vm.{field}) and QEMU's own memory; {NO_MEMORY}",
                bounds.boot
            );
            findings.fail("memory", text);
        }
        Some(limit) if limit < needed => findings.warn(
            "memory",
            format!(
                "the memory limit is {limit}, but {counted} may take {needed}{regardless}; raise \
                 the limit, or the OOM killer may end the VM"
            ),
        ),
        Some(limit) => findings.fine(
            "memory",
            format!("needs up to {needed}; the limit is {limit}"),
        ),
        None => findings.fine("memory", format!("needs up to {needed}; there is no limit")),
    }
    limit
}

/// Asks as QEMU will, so the kernel applies its overcommit mode and our limits. The memory is not
/// touched, and so costs nothing.
fn can_reserve(sizes: [u64; 2]) -> bool {
    let reserved = sizes.map(|size| {
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(size.try_into().ok()?).ok()?;
        Some(room)
    });
    // The compiler may drop an allocation that nothing uses.
    std::hint::black_box(&reserved).iter().all(Option::is_some)
}

/// What QEMU reserves for the code that it translates.
fn code_buffer(accelerator: Accelerator) -> u64 {
    match (accelerator, nix::sys::sysinfo::sysinfo()) {
        (Accelerator::Tcg, Ok(host)) => (host.ram_total() / 8).min(1 << 30),
        _ => 0,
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
