//! Joins this process's stdin and stdout to a serial port.
//!
//! Each direction has a thread, as either may be a file, or shared with a shell, and so must
//! block. Neither can then keep the escape key or a signal from ending the session.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SIGTTIN, SIGTTOU, SigSet};
use nix::sys::termios::{self, SetArg, Termios};
use nix::unistd::{getpgrp, tcgetpgrp};

use super::runtime::within;

pub const ESCAPE_NAME: &str = "Ctrl-]";
const ESCAPE: u8 = 0x1d;
/// Keys that the guest does not take are dropped after this, so that the escape key gets through.
const KEY_PATIENCE: Duration = Duration::from_secs(1);
/// For a terminal that is stopped, or that nobody reads.
const SCREEN_PATIENCE: Duration = Duration::from_millis(500);
/// While the shell has input on the terminal that it has not read.
const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// Undoes what firmware and full-screen programs switch on: the second screen, a scroll region,
/// line drawing, colours, no wrapping, a hidden cursor, and key, paste and mouse modes.
const PLAIN_SCREEN: &str = "\x1b[?1047l\x1b7\x1b[r\x1b8\x1b(B\x1b[0m\x1b[?7h\x1b[?25h\
                            \x1b[?1l\x1b>\x1b[?2004l\x1b[?1000l\x1b[?1002l\x1b[?1006l";

static HAS_KEYBOARD: LazyLock<bool> = LazyLock::new(|| io::stdin().is_terminal());

/// Asks ahead of the loop whether stdin is a terminal, as a file can hang even on that question.
pub fn look_at_stdin() {
    LazyLock::force(&HAS_KEYBOARD);
}

/// Then the terminal is the shell's.
fn is_in_background() -> bool {
    *HAS_KEYBOARD && tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Keeps this thread's use of the terminal from suspending the process in the background.
fn evade_job_control() {
    let _ = (SIGTTIN | SIGTTOU).thread_block();
}

/// Gives up on a terminal that takes no output.
pub fn write_briefly(screen: impl AsFd + Send + 'static, text: String) {
    let _ = within(SCREEN_PATIENCE, move || {
        evade_job_control();
        let screen = screen.as_fd();
        if screen.is_terminal() {
            nix::unistd::write(screen, text.as_bytes())?;
        }
        Ok(())
    });
}

pub fn has_hung_up(stream: impl AsFd) -> bool {
    is_ready(stream, PollFlags::empty(), PollTimeout::ZERO)
}

/// Passes every key on to the guest, until it is dropped.
pub struct RawTerminal(Termios);

impl RawTerminal {
    /// `None` where stdin is no terminal, or not ours.
    pub fn enter() -> Option<Self> {
        if !*HAS_KEYBOARD || is_in_background() {
            return None;
        }
        let saved = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        // Log lines share the terminal, and end in a bare LF.
        raw.output_flags = saved.output_flags;
        set_mode(&raw).ok()?;
        Some(Self(saved))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        if !is_in_background() {
            let _ = set_mode(&self.0);
            write_briefly(io::stdout(), PLAIN_SCREEN.into());
        }
    }
}

/// In the background the kernel would raise SIGTTOU and try again, without end where that is caught.
fn set_mode(mode: &Termios) -> nix::Result<()> {
    let mask = SigSet::thread_get_mask()?;
    evade_job_control();
    let result = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, mode);
    mask.thread_set_mask().and(result)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The VM is off, and all its output has been shown.
    PortClosed,
    /// Nobody reads stdout any more.
    OutputClosed,
    /// For each press, on a terminal only.
    Escape,
}

/// Starts copying both ways. The end of stdin is no event, as the guest's answer is still to come.
pub fn relay(port: UnixStream, report: impl Fn(Event) + Clone + Send + 'static) -> io::Result<()> {
    // Not through std's buffers, whose locks a blocked thread would keep.
    let screen = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let keyboard = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    if !is_in_background() {
        let (port, report) = (port.try_clone()?, report.clone());
        thread::Builder::new().spawn(move || type_in(keyboard, port, || report(Event::Escape)))?;
    }
    thread::Builder::new().spawn(move || report(show(port, screen)))?;
    Ok(())
}

fn type_in(mut keyboard: File, mut port: UnixStream, escape: impl Fn()) {
    evade_job_control();
    let has_escape = *HAS_KEYBOARD;
    let _ = port.set_write_timeout(has_escape.then_some(KEY_PATIENCE));
    let mut buffer = [0; 4096];
    while is_ready(&keyboard, PollFlags::POLLIN, PollTimeout::NONE) {
        let length = match keyboard.read(&mut buffer) {
            Ok(length @ 1..) => length,
            Err(_) if is_in_background() => {
                thread::sleep(BETWEEN_TRIES);
                continue;
            }
            _ => return,
        };
        let runs = buffer[..length].split(|key| has_escape && *key == ESCAPE);
        for (index, keys) in runs.enumerate() {
            if index > 0 {
                escape();
            }
            if port.write_all(keys).is_err() && !has_escape {
                return;
            }
        }
    }
}

fn show(mut port: UnixStream, mut screen: File) -> Event {
    evade_job_control();
    let mut buffer = [0; 4096];
    loop {
        // A pipe whose reader has left, such as `grep -m1`, wakes us even if the guest is silent.
        let mut waits = [
            PollFd::new(port.as_fd(), PollFlags::POLLIN),
            PollFd::new(screen.as_fd(), PollFlags::empty()),
        ];
        wait(&mut waits, PollTimeout::NONE);
        if waits[1].any() == Some(true) {
            return Event::OutputClosed;
        }
        match port.read(&mut buffer) {
            Ok(0) | Err(_) => return Event::PortClosed,
            Ok(length) if screen.write_all(&buffer[..length]).is_ok() => {}
            Ok(_) => return Event::OutputClosed,
        }
    }
}

fn is_ready(stream: impl AsFd, flags: PollFlags, timeout: PollTimeout) -> bool {
    wait(&mut [PollFd::new(stream.as_fd(), flags)], timeout)
}

/// Returns whether something has happened.
fn wait(waits: &mut [PollFd], timeout: PollTimeout) -> bool {
    loop {
        match poll(waits, timeout) {
            Err(nix::Error::EINTR) => {}
            result => return matches!(result, Ok(1..)),
        }
    }
}
