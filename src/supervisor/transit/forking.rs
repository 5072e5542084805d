//! The chores of a runner whose guest is a copy of one in a snapshot.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::arriving::fitting_guest;
use crate::host::Memory;
use crate::qemu::snapshot::pages;
use crate::qemu::transit::{receiving, stream};
use crate::supervisor::claim::Claim;
use crate::sys::runtime::wait_for;

const PIECE: usize = 256 << 10;

fn open(path: &Path) -> Result<File, String> {
    File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

pub(super) fn receive(memory: &Memory, claim: &mut Claim) -> Result<(), String> {
    let (qemu, machine) = (
        claim.connection()?,
        fitting_guest(claim)?.incoming.machine.clone(),
    );
    let loading = if memory.is_shared || memory.ram.is_none() {
        wait_for(receiving::load(
            &qemu.qmp,
            &machine,
            open(&memory.devices)?.into(),
        ))
    } else {
        let sockets = UnixStream::pair();
        let (ours, theirs) =
            sockets.map_err(|error| format!("cannot make a socket for QEMU: {error}"))?;
        claim.stream = Some(ours);
        wait_for(receiving::load_from(&qemu.qmp, &machine, theirs.into()))
    };
    loading.map_err(stream::explain)
}

/// Sends the whole stream to a QEMU that does not map the RAM's file.
pub(super) fn feed(memory: &Memory, claim: &mut Claim) -> Result<(), String> {
    let (Some(mut socket), Some((ram, place))) = (claim.stream.take(), &memory.ram) else {
        return Ok(());
    };
    let (devices, ram) = (open(&memory.devices)?, open(ram)?);
    let mut whole = BufReader::with_capacity(PIECE, pages::join(&devices, &ram, *place));
    match io::copy(&mut whole, &mut socket).map_err(|error| (error.kind(), error)) {
        // QEMU has its own word on that.
        Ok(_) | Err((io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset, _)) => Ok(()),
        Err((_, error)) => Err(format!("cannot read its memory: {error}")),
    }
}
