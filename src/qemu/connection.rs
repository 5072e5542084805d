//! The runner's ends of a QEMU that has been started.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::PoisonError;

use tokio::sync::Mutex;

use super::agent::GuestAgent;
use super::qmp::Qmp;

pub struct Connection {
    pub qmp: Qmp,
    pub agent: GuestAgent,
    /// The file, and QEMU's name for it. QEMU may be another user's, and so has no other to write.
    pub screenshot: Mutex<(File, String)>,
    /// A copy of one end of each socket through which the guest is leaving, or being copied.
    pub streams: std::sync::Mutex<Vec<OwnedFd>>,
}

impl Connection {
    pub fn keep_stream(&self, socket: OwnedFd) {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        streams.push(socket);
    }

    /// QEMU takes no command while it is stuck in its last writes.
    pub fn cut_stream(&self) {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        for socket in streams.drain(..) {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
    }
}
