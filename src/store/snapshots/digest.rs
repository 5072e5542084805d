//! Enough about a file to notice damage.

use std::fs::File;
use std::io;

use super::manifest::Digest;
use crate::sys::sparse::Pages;

/// Tells `go_on` how far it is, which may call it off. Zeros count by their place alone, so that a
/// file of holes is done at once, and a copy without holes gives the same.
pub(super) fn of(file: &File, mut go_on: impl FnMut(u64) -> bool) -> io::Result<Digest> {
    let (mut pages, mut checksum) = (Pages::of(file), crc32fast::Hasher::new());
    let mut add = |offset: u64, page: &[u8]| {
        checksum.update(&offset.to_be_bytes());
        checksum.update(page);
    };
    while pages.read(&mut add)? {
        if !go_on(pages.position()) {
            return Err(io::Error::other("it was called off"));
        }
    }
    Ok(Digest {
        length: file.metadata()?.len(),
        checksum: checksum.finalize(),
    })
}
