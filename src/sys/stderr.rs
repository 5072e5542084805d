//! A runner's way to stderr. A thread does the writing, as a terminal, a pipe or a file can each
//! block for good. While it does, the oldest lines make way for the newest.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;

use super::log_file::Writer;

const KEPT: usize = 1 << 20;
/// What a slow reader still gets at the exit.
const LAST_WORDS: usize = 8 << 10;
/// At the exit: once for all that is left, and once more for the last words.
const PATIENCE: Duration = Duration::from_secs(1);

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog::new());
static CHANGED: Condvar = Condvar::new();
static OUTLET: Mutex<Outlet> = Mutex::new(Outlet::Inherited);

enum Outlet {
    Inherited,
    /// The same, with a copy of the newest lines for the file that is to come.
    Copied(Backlog),
    File(Writer),
}

thread_local!(static IS_WRITER: Cell<bool> = const { Cell::new(false) });

struct Backlog {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: u64,
    is_writing: bool,
}

impl Backlog {
    const fn new() -> Self {
        Self {
            lines: VecDeque::new(),
            bytes: 0,
            dropped: 0,
            is_writing: false,
        }
    }

    fn push(&mut self, line: &[u8]) {
        self.bytes += line.len();
        self.lines.push_back(line.to_vec());
        self.cut_to(KEPT);
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }

    /// The newest line stays, however long it is.
    fn cut_to(&mut self, bytes: usize) {
        while self.bytes > bytes && self.lines.len() > 1 {
            self.pop();
            self.dropped += 1;
        }
    }
}

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

fn outlet() -> MutexGuard<'static, Outlet> {
    OUTLET.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Before the log starts.
pub fn expect_file() {
    *outlet() = Outlet::Copied(Backlog::new());
}

pub(super) fn is_inherited_for_good() -> bool {
    matches!(*outlet(), Outlet::Inherited)
}

/// The log goes on in this folder, which first gets the lines so far. It blocks.
pub fn move_to(folder: &Path) -> io::Result<()> {
    finish();
    let mut outlet = outlet();
    let file = Outlet::File(Writer::open(folder)?);
    if let Outlet::Copied(copy) = std::mem::replace(&mut *outlet, file) {
        copy.lines.iter().for_each(|line| outlet.write(line));
    }
    Ok(())
}

impl Outlet {
    fn write(&mut self, line: &[u8]) {
        match self {
            Self::Inherited => {}
            Self::Copied(copy) => copy.push(line),
            Self::File(file) => file.make_room(),
        }
        write_out(line);
    }
}

/// Takes one line with each write, and never waits.
pub(super) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // The word about dropped lines goes where they are missing.
        if IS_WRITER.get() {
            outlet().write(line);
        } else {
            backlog().push(line);
            CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn start() -> io::Result<()> {
    std::thread::Builder::new().spawn(serve).map(drop)
}

fn serve() {
    IS_WRITER.set(true);
    // A write can raise SIGTTOU, which suspends the runner, or SIGXFSZ, which would be logged in turn.
    let _ = SigSet::all().thread_block();
    loop {
        let mut waiting = (CHANGED.wait_while(backlog(), |it| it.lines.is_empty()))
            .unwrap_or_else(PoisonError::into_inner);
        let (dropped, line) = (std::mem::take(&mut waiting.dropped), waiting.pop());
        waiting.is_writing = true;
        drop(waiting);
        if dropped > 0 {
            tracing::warn!("{dropped} lines were dropped while nobody read this log");
        }
        outlet().write(&line.unwrap_or_default());
        backlog().is_writing = false;
        CHANGED.notify_all();
    }
}

/// Not through std's handle, whose lock a blocked thread would keep.
fn write_out(mut line: &[u8]) {
    let stderr = io::stderr();
    while !line.is_empty() {
        match nix::unistd::write(&stderr, line) {
            Ok(length @ 1..) => line = &line[length..],
            // Whoever shares the descriptor may have made it non-blocking.
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let mut waits = [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)];
                let _ = poll(&mut waits, PollTimeout::NONE);
            }
            _ => return,
        }
    }
}

/// Waits briefly for the rest to be written.
pub fn finish() {
    for kept in [KEPT, LAST_WORDS] {
        let mut waiting = backlog();
        waiting.cut_to(kept);
        let is_busy = |it: &mut Backlog| it.is_writing || !it.lines.is_empty();
        drop(CHANGED.wait_timeout_while(waiting, PATIENCE, is_busy));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_stay_in_order_and_the_others_are_counted() {
        let mut backlog = Backlog::new();
        (0..10).for_each(|number| backlog.push(&vec![number; KEPT / 4]));
        assert_eq!(backlog.dropped, 6);
        let kept: Vec<_> = backlog.lines.iter().map(|line| line[0]).collect();
        assert_eq!(kept, [6, 7, 8, 9]);
        backlog.cut_to(LAST_WORDS);
        assert_eq!((backlog.dropped, backlog.pop().unwrap()[0]), (9, 9));
    }
}
