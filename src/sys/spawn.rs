//! The one way to start a child. All of it blocks, and so belongs beside the loop.

use std::ffi::OsStr;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use command_fds::{CommandFdExt, FdMapping};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SIGKILL, Signal};
use nix::unistd::{AccessFlags, access};
use tokio::sync::mpsc::UnboundedReceiver;

use super::account::Account;
use super::raw::{self, Confinement};
use super::reaper::Process;
use super::runtime::wait_at_most;
use crate::lifecycle::{ChildEnd, ChildEvent};

/// A child's first descriptor after stderr; the others follow without gaps.
pub const FIRST_DESCRIPTOR: RawFd = 3;
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const KEPT_OUTPUT: usize = 256 << 10;
const TICK_MS: u8 = 50;
/// A process that outlives SIGKILL by this long is stuck in the kernel, as a rule on storage.
const KILL_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Helper<'a> {
    /// It gets these, and no others. The runner keeps no copy, and so sees each of them close.
    pub descriptors: Vec<OwnedFd>,
    pub directory: Option<&'a Path>,
    pub account: Option<&'a Account>,
    pub keeps_ambient_capabilities: bool,
    /// What it gets when the runner dies, and also when the thread that starts it ends.
    pub death_signal: Option<Signal>,
}

pub struct Started {
    pub process: Process,
    pub events: UnboundedReceiver<ChildEvent>,
    /// Its stdout and stderr.
    pub output: PipeReader,
}

impl Helper<'_> {
    pub fn start(self, argv: &[impl AsRef<OsStr>]) -> io::Result<Started> {
        let (program, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let (output, writer) = io::pipe()?;
        let mapping = |(parent_fd, child_fd)| FdMapping {
            parent_fd,
            child_fd,
        };
        let numbered = self.descriptors.into_iter().zip(FIRST_DESCRIPTOR..);
        let mappings: Vec<_> = numbered.map(mapping).collect();

        // A failed exec is reported on a new pipe, which must not get a number that the child needs.
        let last = mappings.last().map_or(0, |mapping| mapping.child_fd);
        let copies = std::iter::from_fn(|| output.try_clone().ok());
        let _fillers: Vec<_> = copies.take_while(|copy| copy.as_raw_fd() <= last).collect();

        let mut command = Command::new(program);
        command.args(arguments).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null());
        command.stdout(writer.try_clone()?).stderr(writer);
        command.fd_mappings(mappings).map_err(io::Error::other)?;
        // Out of reach of Ctrl-C, but in our session: when the runner is killed, the kernel then
        // wakes a suspended child and hangs it up.
        command.process_group(0);
        if let Some(directory) = self.directory {
            command.current_dir(directory);
        }
        let confinement = Confinement {
            ids: self.account.map(|it| (it.uid, it.gid, it.groups.clone())),
            keeps_ambient_capabilities: self.keeps_ambient_capabilities,
            death_signal: self.death_signal,
        };
        raw::confine(&mut command, confinement);
        let (process, events) = Process::spawn(&mut command)?;
        Ok(Started {
            process,
            events,
            output,
        })
    }

    /// Runs a program to its end, and returns the last of what it printed. Every 50 ms or sooner,
    /// `go_on` gets that text so far, and may have the program killed.
    pub fn run(
        mut self,
        argv: &[impl AsRef<OsStr>],
        go_on: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<(ChildEnd, String)> {
        self.death_signal = Some(SIGKILL);
        self.start(argv)?.follow(go_on)
    }

    /// For a program that answers at once: whether it succeeded, and what it printed.
    pub fn ask(self, program: &Path, arguments: &[&str]) -> io::Result<(bool, String)> {
        let mut argv = vec![program.as_os_str()];
        argv.extend(arguments.iter().map(OsStr::new));
        let began = Instant::now();
        let (end, text) = self.run(&argv, |_| began.elapsed() < ANSWER_TIMEOUT)?;
        if began.elapsed() >= ANSWER_TIMEOUT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok((end == ChildEnd::Code(0), text))
    }
}

impl Started {
    /// The second half of [`Helper::run`].
    pub fn follow(
        &mut self,
        mut go_on: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<(ChildEnd, String)> {
        let (mut text, mut piece) = (Vec::new(), [0; 4096]);
        let mut has_output = true;
        let end = loop {
            if !go_on(&text) {
                break self.kill()?;
            }
            let mut waits = [PollFd::new(self.output.as_fd(), PollFlags::POLLIN)];
            if !has_output {
                if let Some(end) = self.wait(Duration::from_millis(TICK_MS.into())) {
                    break end?;
                }
            } else if poll(&mut waits, TICK_MS) == Ok(1) {
                let length = self.output.read(&mut piece).unwrap_or(0);
                has_output = length > 0;
                text.extend(&piece[..length]);
                text.drain(..text.len().saturating_sub(KEPT_OUTPUT));
            }
        };
        Ok((end, String::from_utf8_lossy(&text).into_owned()))
    }

    pub fn kill(&mut self) -> io::Result<ChildEnd> {
        self.process.signal(SIGKILL);
        self.wait(KILL_PATIENCE).unwrap_or_else(|| {
            let pid = self.process.id();
            let text = format!("process {pid} does not end on SIGKILL; its storage may hang");
            Err(io::Error::new(io::ErrorKind::TimedOut, text))
        })
    }

    /// `None` if it is still there.
    fn wait(&mut self, patience: Duration) -> Option<io::Result<ChildEnd>> {
        wait_at_most(patience, async {
            loop {
                if let ChildEvent::Ended(end) =
                    self.events.recv().await.ok_or(nix::Error::ECHILD)?
                {
                    return Ok(end);
                }
            }
        })
    }
}

/// As a shell would find it, but absolute.
pub fn find_program(name: &Path) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    let found = if name.components().count() > 1 {
        Some(name.to_owned()).filter(runnable)
    } else {
        let search = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
        std::env::split_paths(&search)
            .map(|directory| directory.join(name))
            .find(runnable)
    };
    std::path::absolute(found?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No reaper runs here, so the child's end is never seen, as with one that is stuck.
    #[test]
    fn a_program_without_output_can_be_killed_and_is_not_awaited_for_ever() {
        let mut looks = 0..5;
        let argv = ["sh", "-c", "exec sleep 1000 >&- 2>&-"];
        let result = Helper::default().run(&argv, |_| looks.next().is_some());
        assert!(result.unwrap_err().to_string().contains("on SIGKILL"));
    }
}
