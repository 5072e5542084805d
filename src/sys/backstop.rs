//! A process that outlives a killed runner, to kill a QEMU that does not end on its SIGTERM.
//!
//! It is this program once more, holding nothing but a handle each on the runner and on QEMU.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use command_fds::inherited::take_fd_ownership;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use super::reaper::Process;
use super::spawn::{FIRST_DESCRIPTOR, Helper, Started};
use crate::lifecycle::FLUSH_PATIENCE;

/// The program's only argument in this role.
pub const ARGUMENT: &str = "--internal-backstop";

/// The process ends when this is dropped.
pub struct Backstop(Started);

impl Backstop {
    /// PID 1 needs none, as its death kills its whole namespace.
    pub fn start(qemu: Process) -> io::Result<Option<Self>> {
        if getpid().is_init() {
            return Ok(None);
        }
        let helper = Helper {
            descriptors: vec![pidfd_open(getpid(), PidfdFlags::empty())?, qemu.handle()?],
            ..Helper::default()
        };
        helper
            .start(&["/proc/self/exe", ARGUMENT])
            .map(Self)
            .map(Some)
    }
}

impl Drop for Backstop {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

/// The whole life of the process. It handles no signal, so none cuts a wait short.
pub fn serve() -> io::Result<()> {
    let inherited = |number| take_fd_ownership(number).map_err(io::Error::other);
    let (runner, qemu) = (
        inherited(FIRST_DESCRIPTOR)?,
        inherited(FIRST_DESCRIPTOR + 1)?,
    );
    nix::sys::prctl::set_name(c"vm-backstop")?;

    poll(&mut [end_of(&runner), end_of(&qemu)], PollTimeout::NONE)?;
    let patience = PollTimeout::try_from(FLUSH_PATIENCE).map_err(io::Error::other)?;
    if poll(&mut [end_of(&qemu)], patience)? == 0 {
        pidfd_send_signal(&qemu, Signal::KILL)?;
    }
    Ok(())
}

fn end_of(process: &OwnedFd) -> PollFd<'_> {
    PollFd::new(process.as_fd(), PollFlags::POLLIN)
}
