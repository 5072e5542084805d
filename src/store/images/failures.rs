//! The failures that several steps share.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::unpack::{Fault, Packing};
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

pub fn damaged(source: &str, how: &str) -> Failure {
    refusal(
        source,
        &format!("is damaged or incomplete ({how}); fetch it again"),
    )
}

pub fn unpacking_failed(source: &str, packing: Packing, fault: &Fault) -> Failure {
    let tool = packing.name();
    match fault {
        Fault::Cut => damaged(source, &format!("its {tool} stream is cut short")),
        Fault::Damaged => damaged(source, &format!("its {tool} stream does not unpack")),
        Fault::WindowTooLarge => refusal(
            source,
            &format!(
                "needs more than 128 MiB of memory to unpack; unpack it with `{tool}`, and name \
                 the result"
            ),
        ),
        Fault::NoMemory => Failure::host(format!(
            "there is too little memory to unpack the source {source}; allow the runner more"
        )),
    }
}
