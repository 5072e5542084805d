//! How the loop reaches the thread that follows the spec, which sleeps in `poll`. It never waits.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc;

/// A thread that hangs is left no more than this many.
const QUEUE: usize = 64;

pub enum Ring {
    /// The files are whole.
    TakeNow,
    /// Answered with `Event::Reread` once every edit so far has been reported.
    Reread,
    /// The files of whose coming and going to tell.
    Keep(Vec<PathBuf>),
}

pub struct Bell(UnixStream, mpsc::SyncSender<Ring>);

/// The thread's end.
pub struct BellWire(UnixStream, mpsc::Receiver<Ring>);

impl Bell {
    pub fn new() -> io::Result<(Self, BellWire)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (sender, rings) = mpsc::sync_channel(QUEUE);
        Ok((Self(ours, sender), BellWire(theirs, rings)))
    }

    /// Returns whether it will be heard.
    pub fn ring(&self, ring: Ring) -> bool {
        let is_queued = self.1.try_send(ring).is_ok();
        let _ = (&self.0).write(b"!");
        is_queued
    }

    pub fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl BellWire {
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Once the descriptor is readable. `None` if the bell is closed.
    pub(super) fn rings(&mut self) -> Option<Vec<Ring>> {
        let read = self.0.read(&mut [0; QUEUE]);
        matches!(read, Ok(1..)).then(|| self.1.try_iter().collect())
    }
}
