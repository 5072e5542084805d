//! The failures that several steps share.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::api::Failure;

pub const MAKE_ROOM: &str =
    "; the image is too large for that volume: free some space, or use a larger one";

pub fn cannot(verb: &str, path: &Path, error: &io::Error) -> Failure {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => MAKE_ROOM,
        ErrorKind::PermissionDenied => "; give this user access to it",
        ErrorKind::NotFound => "; put it there, or correct the path",
        _ => "",
    };
    Failure::host(format!("cannot {verb} {}: {error}{remedy}", path.display()))
}

pub fn refusal(source: &str, reason: &str) -> Failure {
    Failure::bad_input(format!("the source {source} {reason}"))
}
