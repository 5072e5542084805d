//! What no crate of ours offers safely. All `unsafe` is in this file.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SIGPIPE, SIGTERM, SigHandler, Signal, signal};
use nix::unistd::{self, ForkResult, Gid, Pid, Uid};

/// Keeps the descriptors that this process was started with from its children. It must be the
/// first thing that `main` does.
pub fn adopt_inherited_descriptors() {
    // SAFETY: nothing has opened a descriptor yet, so none of them has an owner.
    let _ = unsafe { command_fds::inherited::init_inherited_fds() };
}

pub(super) fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// What a child does to itself between fork and exec.
pub(super) struct Confinement {
    /// User, group and further groups.
    pub ids: Option<(Uid, Gid, Vec<Gid>)>,
    pub keeps_ambient_capabilities: bool,
    /// Sent when the thread that starts the child ends.
    pub death_signal: Option<Signal>,
}

pub(super) fn confine(command: &mut Command, confinement: Confinement) {
    let runner = unistd::getpid();
    let child = move || {
        // SAFETY: neither call installs a handler.
        unsafe {
            // Until the exec, the runner's handler would swallow the signal of its death.
            signal(SIGTERM, SigHandler::SigDfl)?;
            // A killed runner takes the output pipes with it, and the child must live to flush.
            signal(SIGPIPE, SigHandler::SigIgn)?;
        }
        if !confinement.keeps_ambient_capabilities {
            let _ = rustix::thread::clear_ambient_capability_set();
        }
        if let Some((uid, gid, groups)) = &confinement.ids {
            unistd::setgroups(groups)?;
            unistd::setgid(*gid)?;
            unistd::setuid(*uid)?;
        }
        // Last, as a change of user clears it.
        if let Some(death_signal) = confinement.death_signal {
            nix::sys::prctl::set_pdeathsig(death_signal)?;
            if unistd::getppid() != runner {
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

/// Whether the kernel and any seccomp filter allow a context for native AIO, limits aside.
pub fn may_set_up_aio(events: u32) -> Result<(), Errno> {
    let mut context: u64 = 1;
    // SAFETY: the pointer is valid, and a context that is not zero fails before anything is set up.
    let result = unsafe { libc::syscall(libc::SYS_io_setup, events, &raw mut context) };
    match Errno::result(result) {
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(errno) => Err(errno),
    }
}

/// Hands what has been written to the storage, without waiting for it or leaving the cache.
pub fn begin_writeback(file: &std::fs::File) {
    // SAFETY: it takes only numbers, and the descriptor is open for as long as `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Whether something that was sent on a socket has yet to be read.
pub fn has_unread_output(socket: BorrowedFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`, and this is one.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0
}

/// Returns the child's id to the parent, and `None` to the child. It fails once there are threads.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("this process has threads"));
    }
    // SAFETY: with one thread, no lock is held and no data is half written in the child.
    Ok(match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// From here on, a large block goes back to the system when it is freed. Once glibc has seen one
/// freed, it would otherwise keep the next of that size for as long as the VM runs.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes only numbers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
