//! Locks on bytes of a file. One lasts until the last copy of its descriptor is closed.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// QEMU locks byte 100 + n of an image for a permission that it holds, and 200 + n for one that it
/// does not share. Writing is permission 1.
pub const QEMU_USES: Range<i64> = 100..204;
pub const QEMU_WRITES: Range<i64> = 101..102;
pub const QEMU_FORBIDS_WRITING: Range<i64> = 201..202;

fn write_lock(bytes: Range<i64>) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK.try_into().unwrap_or_default(),
        l_whence: 0,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    }
}

/// False if another has any of these bytes.
pub fn try_lock(file: impl AsFd, bytes: Range<i64>) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(bytes))) {
        Err(nix::Error::EAGAIN | nix::Error::EACCES) => Ok(false),
        result => Ok(result.map(|_| true)?),
    }
}

/// For all who share this descriptor.
pub fn unlock(file: impl AsFd, bytes: Range<i64>) {
    let lock = libc::flock {
        l_type: libc::F_UNLCK.try_into().unwrap_or_default(),
        ..write_lock(bytes)
    };
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&lock));
}

pub fn is_locked(file: impl AsFd, bytes: Range<i64>) -> bool {
    let mut lock = write_lock(bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}
