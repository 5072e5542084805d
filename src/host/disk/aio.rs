//! Whether QEMU can have native AIO. Version 7.2 does not start if it is told to use it and cannot.

use std::fs;

use crate::sys::raw;

/// What QEMU asks for in each of two threads: the main one, and that of the disks.
const EVENTS: u32 = 1024;
const NEEDED: u64 = 2 * EVENTS as u64;

/// With the remedy. It sets nothing up, as giving a context back takes tens of milliseconds.
pub fn obstacle() -> Option<String> {
    if let Err(errno) = raw::may_set_up_aio(EVENTS) {
        return Some(format!(
            "io_setup fails with {errno}; allow it in the seccomp profile, or raise fs.aio-max-nr"
        ));
    }
    let number = |name: &str| {
        let text = fs::read_to_string(format!("/proc/sys/fs/{name}")).ok()?;
        text.trim().parse::<u64>().ok()
    };
    let (used, most) = (number("aio-nr")?, number("aio-max-nr")?);
    (most.saturating_sub(used) < NEEDED).then(|| {
        format!(
            "{used} of the host's {most} events are taken, and QEMU needs {NEEDED}; raise the \
             sysctl fs.aio-max-nr"
        )
    })
}
