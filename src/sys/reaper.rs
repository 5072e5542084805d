//! The one reaper. It tells whoever started a child what becomes of it, and as PID 1 it also
//! collects strangers.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::StreamExt;
use nix::sys::signal::{SIGCHLD, SigSet, Signal, kill};
use nix::unistd::{Pid, getpid};
use rustix::process::{PidfdFlags, WaitOptions, WaitStatus, pidfd_open, waitpid};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::lifecycle::{ChildEnd, ChildEvent};

type Children = BTreeMap<Pid, UnboundedSender<ChildEvent>>;

/// Those that have not been reaped, so that their ids cannot be another's.
static CHILDREN: Mutex<Children> = Mutex::new(BTreeMap::new());
/// Held from a fork until the child is among them. An exec can hang, so the reaper never waits for it.
static SPAWNING: Mutex<()> = Mutex::new(());

fn children() -> MutexGuard<'static, Children> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug)]
pub struct Process(Pid);

impl Process {
    pub(super) fn spawn(
        command: &mut Command,
    ) -> io::Result<(Self, UnboundedReceiver<ChildEvent>)> {
        let (sender, events) = unbounded_channel();
        let turn = SPAWNING.lock();
        let spawned = command.spawn().map(|child| {
            let pid = Pid::from_raw(child.id().cast_signed());
            children().insert(pid, sender);
            (Self(pid), events)
        });
        drop(turn);
        // For whatever the reaper has had to leave meanwhile.
        let _ = kill(getpid(), SIGCHLD);
        spawned
    }

    pub fn id(self) -> u32 {
        self.0.as_raw().cast_unsigned()
    }

    /// Does nothing to a process that has ended.
    pub fn signal(self, signal: Signal) {
        if let Some((pid, _)) = children().get_key_value(&self.0) {
            let _ = kill(*pid, signal);
        }
    }

    /// A descriptor that means this process for good. Linux has them since 5.3.
    pub fn handle(self) -> io::Result<OwnedFd> {
        let children = children();
        let pid = rustix::process::Pid::from_raw(self.0.as_raw());
        let pid = pid.filter(|_| children.contains_key(&self.0));
        Ok(pidfd_open(
            pid.ok_or(nix::Error::ESRCH)?,
            PidfdFlags::empty(),
        )?)
    }
}

pub(super) fn start() -> io::Result<()> {
    let mut signals = signal_hook_tokio::Signals::new([SIGCHLD as i32])?;
    SigSet::from(SIGCHLD).thread_unblock()?;
    tokio::spawn(async move {
        while signals.next().await.is_some() {
            reap();
        }
    });
    Ok(())
}

fn reap() {
    let no_spawn = SPAWNING.try_lock();
    let mut children = children();
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
    let next = |children: &Children| match no_spawn {
        Ok(_) => rustix::process::wait(options).ok()?,
        // Any other could be the new child.
        Err(_) => children.keys().find_map(|pid| {
            waitpid(Some(rustix::process::Pid::from_raw(pid.as_raw())?), options).ok()?
        }),
    };
    while let Some((pid, status)) = next(&children) {
        let (pid, event) = (Pid::from_raw(pid.as_raw_pid()), event(status));
        let listener = match event {
            ChildEvent::Ended(_) => children.remove(&pid),
            _ => children.get(&pid).cloned(),
        };
        let _ = listener.map(|listener| listener.send(event));
    }
}

fn event(status: WaitStatus) -> ChildEvent {
    let name = |number| Signal::try_from(number).map_or("a real-time signal", Signal::as_str);
    match (status.exit_status(), status.terminating_signal()) {
        (Some(code), _) => ChildEvent::Ended(ChildEnd::Code(code)),
        (_, Some(signal)) => ChildEvent::Ended(ChildEnd::Signal(name(signal))),
        _ if status.stopped() => ChildEvent::Suspended,
        _ => ChildEvent::Continued,
    }
}
