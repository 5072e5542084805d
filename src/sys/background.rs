//! Moves this process into the background, while its parent waits to hear how the start went.

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use command_fds::inherited::take_fd_ownership;
use nix::sys::signal::{SIGINT, SIGTERM, SigSet};
use nix::unistd::{Pid, dup2, dup2_stdin, dup2_stdout, setsid};

use super::files::{entries, open_device};
use super::raw;

/// Each has its end of a line to the other.
pub enum Side {
    Parent(Pid, UnixStream),
    Child(UnixStream),
}

/// Before any thread is started. Both sides are to catch their signals next, which wait until then.
pub fn split() -> io::Result<Side> {
    let (parents, childs) = UnixStream::pair()?;
    SigSet::from_iter([SIGINT, SIGTERM]).thread_block()?;
    if let Some(child) = raw::fork()? {
        return Ok(Side::Parent(child, parents));
    }
    // Out of reach of the terminal's hang-up.
    setsid()?;
    Ok(Side::Child(childs))
}

/// Lets go of what the caller has passed on, who may be waiting for a pipe to end or for a lock.
/// That leaves stderr, and the `spec`'s file, as in `-c /dev/fd/3`.
pub fn leave_caller(spec: Option<&Path>) -> io::Result<()> {
    let is_spec = |path: &Path| path.read_link().is_ok_and(|it| Some(&*it) == spec);
    let null = open_device("/dev/null")?;
    if !is_spec(Path::new("/proc/self/fd/0")) {
        dup2_stdin(&null)?;
    }
    dup2_stdout(&null)?;
    let open = Vec::from_iter(entries(Path::new("/proc/self/fd")));
    let number = |path: &Path| path.file_name()?.to_str()?.parse::<RawFd>().ok();
    for path in open.iter().filter(|path| !is_spec(path)) {
        if let Some(inherited) = number(path).and_then(|it| take_fd_ownership(it).ok()) {
            replace(inherited, &null)?;
        }
    }
    Ok(())
}

/// The number stays taken, so that a path such as `/dev/fd/63` never comes to mean another file.
fn replace(mut descriptor: OwnedFd, null: &File) -> io::Result<()> {
    dup2(null, &mut descriptor)?;
    let close_on_exec = rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC);
    std::mem::forget(descriptor);
    Ok(close_on_exec?)
}
