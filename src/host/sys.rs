//! System calls that no crate of ours wraps safely.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use inotify::Inotify;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;
use tokio::io::unix::AsyncFd;

use super::alarm::Timer;
use super::memory::ProgramPages;

const USUAL_DESCRIPTOR_LIMIT: RawFd = 1024;

/// What a child does to itself between fork and exec.
pub struct Confinement {
    /// Pairs of source and target. Every source is above every target.
    pub descriptors: Vec<(RawFd, RawFd)>,
    /// This descriptor and all above it are closed.
    pub close_from: RawFd,
    /// User, group and further groups.
    pub ids: Option<(libc::uid_t, libc::gid_t, Vec<libc::gid_t>)>,
    pub keeps_ambient_capabilities: bool,
    /// SIGTERM when the spawning thread ends.
    pub ends_with_runner: bool,
}

pub fn confine(command: &mut Command, confinement: Confinement) {
    let runner = nix::unistd::getpid();
    let child = move || {
        let Confinement {
            descriptors,
            close_from,
            ids,
            ..
        } = &confinement;
        // SAFETY: plain system calls; the one pointer is to a vector that outlives its call.
        unsafe {
            for (source, target) in descriptors {
                Errno::result(libc::dup2(*source, *target))?;
            }
            // For what the runner itself inherited. Linux before 5.11 lacks this call.
            let flags = libc::CLOSE_RANGE_CLOEXEC;
            if libc::syscall(libc::SYS_close_range, *close_from, u32::MAX, flags) != 0 {
                for descriptor in *close_from..USUAL_DESCRIPTOR_LIMIT {
                    libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
            // Until the exec, the runner's handler would swallow the signal of its death.
            libc::signal(libc::SIGTERM, libc::SIG_DFL);
            // A killed runner takes the output pipes with it, and the child must live to flush.
            libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            if !confinement.keeps_ambient_capabilities {
                libc::prctl(
                    libc::PR_CAP_AMBIENT,
                    libc::PR_CAP_AMBIENT_CLEAR_ALL,
                    0u64,
                    0u64,
                    0u64,
                );
            }
            if let Some((uid, gid, groups)) = ids {
                Errno::result(libc::setgroups(groups.len(), groups.as_ptr()))?;
                Errno::result(libc::setgid(*gid))?;
                Errno::result(libc::setuid(*uid))?;
            }
        }
        // Last, as a change of user clears it.
        if confinement.ends_with_runner {
            nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGTERM)?;
            if nix::unistd::getppid() != runner {
                return Err(Errno::ESRCH.into());
            }
        }
        Ok(())
    };
    // SAFETY: the closure neither allocates nor locks, so it is sound after a fork.
    unsafe { command.pre_exec(child) };
}

/// Attaches an open `/dev/net/tun` to the tap `name`, which the kernel makes if need be.
pub fn attach_tap(tun: BorrowedFd, name: &str, multi_queue: bool) -> io::Result<()> {
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let flags = if multi_queue {
        flags | libc::IFF_MULTI_QUEUE
    } else {
        flags
    };
    let mut request = interface_request();
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    for (slot, byte) in request
        .ifr_name
        .iter_mut()
        .zip(name.bytes().take(libc::IFNAMSIZ - 1))
    {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, and this is one.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(())
}

pub fn tap_name(tap: BorrowedFd) -> io::Result<String> {
    let mut request = interface_request();
    // SAFETY: TUNGETIFF writes one `ifreq`, and this is one.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNGETIFF, &raw mut request) })?;
    let bytes = request
        .ifr_name
        .iter()
        .map(|c| c.to_ne_bytes()[0])
        .take_while(|byte| *byte != 0);
    Ok(bytes.map(char::from).collect())
}

fn interface_request() -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    unsafe { std::mem::zeroed() }
}

/// A descriptor that is already waiting on the socket.
pub fn receive_descriptor(socket: BorrowedFd) -> Option<OwnedFd> {
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags).ok()?;
    let ControlMessageOwned::ScmRights(descriptors) = message.cmsgs().ok()?.next()? else {
        return None;
    };
    // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
    descriptors
        .first()
        .map(|descriptor| unsafe { OwnedFd::from_raw_fd(*descriptor) })
}

/// A handle that means this process, even once its id is another's. Linux has them since 5.3.
pub fn open_process(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0u32) };
    let descriptor = Errno::result(result)?
        .try_into()
        .map_err(io::Error::other)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// SIGKILL, through a handle from [`open_process`].
pub fn kill_process(process: BorrowedFd) -> io::Result<()> {
    let (process, no_details) = (process.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
    let call = libc::SYS_pidfd_send_signal;
    // SAFETY: the one pointer may be null.
    Errno::result(unsafe { libc::syscall(call, process, libc::SIGKILL, no_details, 0u32) })?;
    Ok(())
}

/// A copy of a descriptor that this process was started with, numbered clear of any others.
pub fn inherited(number: usize) -> io::Result<OwnedFd> {
    const CLEAR: RawFd = 16;
    let number = RawFd::try_from(number).map_err(io::Error::other)?;
    // SAFETY: the call takes no pointer, and fails for a number that is not open.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, CLEAR) })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Whether the kernel and any seccomp filter allow Linux's native AIO.
pub fn has_native_aio() -> bool {
    let mut context: u64 = 0;
    // SAFETY: the pointer is valid, and a request for no events fails before anything is set up.
    let result = unsafe { libc::syscall(libc::SYS_io_setup, 0u32, &raw mut context) };
    Errno::result(result) == Err(Errno::EINVAL)
}

pub fn watch_readiness(inotify: Inotify) -> io::Result<AsyncFd<Inotify>> {
    // SAFETY: an `Inotify` owns its descriptor, and keeps that same one open until it is dropped.
    Ok(unsafe { AsyncFd::register(inotify) }?)
}

pub(super) fn watch_timer(timer: Timer) -> io::Result<AsyncFd<Timer>> {
    // SAFETY: as for an `Inotify`.
    Ok(unsafe { AsyncFd::register(timer) }?)
}

pub fn release_memory(pages: &ProgramPages) {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no precondition, and gives back only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
    for range in pages.ranges() {
        let start = std::ptr::without_provenance_mut(range.start);
        // SAFETY: these mappings last as long as the process, cannot be written, and have no page
        // that differs from its file. So whatever is read there next is what was there before.
        unsafe { libc::madvise(start, range.len(), libc::MADV_DONTNEED) };
    }
}
