//! Whether the VM fits the host's memory, and the limits that this process is under.

use std::fs;
use std::path::Path;

use super::look::Look;
use crate::lifecycle::remedies::NO_MEMORY;
use crate::machine::facts::Accelerator;
use crate::machine::memory::footprint;
use crate::qemu::extra_args::may_provide_ram;
use crate::spec::Bytes;

/// cgroup v1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

pub fn check(look: &mut Look, accelerator: Accelerator) {
    let (needed, findings) = (footprint(look.spec), &mut look.findings);
    let (ram, extra) = (look.spec.ram.maximum, &look.settings.extras.arguments);
    let is_plain = !may_provide_ram(&look.spec.extra_args) && !may_provide_ram(extra);
    if is_plain && !can_reserve([ram.0, code_buffer(accelerator)]) {
        let text = format!(
            "the host refuses to reserve {ram} (spec.vm.maximumRam) and QEMU's own memory; {NO_MEMORY}"
        );
        return findings.fail("memory", text);
    }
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
