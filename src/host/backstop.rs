//! A process that outlives a killed runner, to kill a QEMU that does not end on its SIGTERM.
//!
//! It is this program once more, holding nothing but a handle each on the runner and on QEMU.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};

use super::memory::ProgramPages;
use super::process::Spawn;
use super::sys;
use crate::plan::FIRST_DESCRIPTOR;

/// The program's only argument in this role.
pub const ARGUMENT: &str = "--internal-backstop";
/// How long the QEMU of a killed runner may take to flush and exit.
pub const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

/// The process ends when this is dropped.
pub struct Backstop(OwnedFd);

impl Backstop {
    /// `qemu` must not have been reaped. PID 1 needs none, as its death kills its whole namespace.
    pub fn start(qemu: Pid) -> io::Result<Option<Self>> {
        if getpid().as_raw() == 1 {
            return Ok(None);
        }
        let handles = [sys::open_process(getpid())?, sys::open_process(qemu)?];
        let spawn = Spawn {
            descriptors: handles.iter().map(AsFd::as_fd).collect(),
            ..Spawn::default()
        };
        let spawned = spawn.start(&["/proc/self/exe".into(), ARGUMENT.into()])?;
        sys::open_process(spawned.pid).map(Self).map(Some)
    }
}

impl Drop for Backstop {
    fn drop(&mut self) {
        if sys::kill_process(self.0.as_fd()).is_ok() {
            let _ = waitid(Id::PIDFd(self.0.as_fd()), WaitPidFlag::WEXITED);
        }
    }
}

/// The whole life of the process.
pub fn serve() -> io::Result<()> {
    let runner = sys::inherited(FIRST_DESCRIPTOR)?;
    let qemu = sys::inherited(FIRST_DESCRIPTOR + 1)?;
    nix::sys::prctl::set_name(c"vm-backstop")?;
    ProgramPages::find().release();

    has_any_ended(&[runner.as_fd(), qemu.as_fd()], PollTimeout::NONE)?;
    let patience = FLUSH_PATIENCE.try_into().map_err(io::Error::other)?;
    if !has_any_ended(&[qemu.as_fd()], patience)? {
        sys::kill_process(qemu.as_fd())?;
    }
    Ok(())
}

fn has_any_ended(processes: &[BorrowedFd], timeout: PollTimeout) -> io::Result<bool> {
    let wait = |process| PollFd::new(process, PollFlags::POLLIN);
    let mut waits: Vec<_> = processes.iter().copied().map(wait).collect();
    loop {
        match poll(&mut waits, timeout) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
