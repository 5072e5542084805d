//! The file from which `kubectl describe pod` shows why a container ended.

use std::fs::File;
use std::io::Write;

const PATH: &str = "/dev/termination-log";
/// The kubelet keeps only the last this many bytes, and the cause comes first.
const LONGEST: usize = 4096;

/// In place, as the file is a mount of its own. Outside a pod there is none.
pub fn write(message: &str) {
    if let Ok(mut file) = File::options().write(true).truncate(true).open(PATH) {
        let _ = file.write_all(&message.as_bytes()[..message.floor_char_boundary(LONGEST)]);
    }
}
