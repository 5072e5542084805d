//! The runner's ends of a QEMU that has been started.

use std::fs::File;

use tokio::sync::Mutex;

use super::agent::GuestAgent;
use super::qmp::Qmp;

pub struct Connection {
    pub qmp: Qmp,
    pub agent: GuestAgent,
    /// The file, and QEMU's name for it. QEMU may be another user's, and so has no other to write.
    pub screenshot: Mutex<(File, String)>,
}
