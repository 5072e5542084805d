//! The runner's ends of a QEMU that has been started.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::PoisonError;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::timeout;

use super::agent::GuestAgent;
use super::qmp::Qmp;
use crate::sys::raw::has_unread_output;

const DEAF_SECONDS: u32 = 3;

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

    /// For work during which the guest stands still, and which flushes every target. That may take long
    /// for the guest's own disks, but a target that does not even read the request is cut off.
    pub async fn unless_deaf<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let has_unread = || {
            let streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
            streams.iter().any(|it| has_unread_output(it.as_fd()))
        };
        let (mut work, mut looks) = (std::pin::pin!(work), 0);
        while looks < DEAF_SECONDS {
            match timeout(Duration::from_secs(1), &mut work).await {
                Ok(result) => return Some(result),
                Err(_) => looks = if has_unread() { looks + 1 } else { 0 },
            }
        }
        self.cut_stream();
        work.await;
        None
    }

    /// QEMU takes no command while it is stuck in its last writes.
    pub fn cut_stream(&self) {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        for socket in streams.drain(..) {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
    }
}
