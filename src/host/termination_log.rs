//! The file from which `kubectl describe pod` shows why a container ended.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use crate::sys::runtime::within;

const PATH: &str = "/dev/termination-log";
/// The kubelet keeps only the last this many bytes, and the cause comes first.
const LONGEST: usize = 4096;
/// The file is on the node's disk, which may hang.
const PATIENCE: Duration = Duration::from_secs(1);

/// In place, as the file is a mount of its own. Outside a pod there is none.
pub fn write(message: &str) {
    let text = message[..message.floor_char_boundary(LONGEST)].to_owned();
    let _ = within(PATIENCE, move || {
        let mut file = File::options().write(true).truncate(true).open(PATH)?;
        file.write_all(text.as_bytes())
    });
}
