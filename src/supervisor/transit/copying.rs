//! The chores of a runner whose guest is being copied into a snapshot.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::RecvFlags;

use crate::api::snapshot::{Order, Taken};
use crate::host::{Settings, runtime_dir};
use crate::qemu::snapshot::give_target;
use crate::qemu::transit::stream;
use crate::store::snapshots::identity;
use crate::supervisor::claim::Claim;
use crate::sys::runtime::wait_for;

const GREETING_PATIENCE: Duration = Duration::from_secs(30);

/// QEMU gets sockets and no paths, as it may be another user's, and a socket can be cut.
pub(super) fn connect(order: &Order, claim: &Claim, settings: &Settings) -> Result<(), String> {
    let qemu = claim.connection()?;
    let open = |name: String, greets: bool| -> Result<OwnedFd, String> {
        let open = || {
            let socket = runtime_dir::connect_to(&settings.runtime_dir, &name)?;
            // QEMU would wait for the server with the guest standing still.
            if greets {
                socket.set_read_timeout(Some(GREETING_PATIENCE))?;
                rustix::net::recv(&socket, &mut [0], RecvFlags::PEEK)?;
                socket.set_read_timeout(None)?;
            }
            qemu.keep_stream(socket.try_clone()?.into());
            Ok(socket.into())
        };
        open().map_err(|error: io::Error| {
            format!("cannot reach the command that asked for it: {error}")
        })
    };
    for task in &order.tasks {
        let socket = open(order.disk_socket(), true)?;
        wait_for(give_target(&qemu.qmp, task, socket)).map_err(stream::explain)?;
    }
    if order.with_memory {
        let socket = open(order.memory_socket(), false)?;
        wait_for(stream::give_descriptor(&qemu.qmp, socket)).map_err(stream::explain)?;
    }
    Ok(())
}

pub(super) fn read_identity(settings: &Settings) -> Result<Box<Taken>, String> {
    Ok(Box::new(Taken {
        identity: identity::read(&settings.data_dir)?,
        arguments: settings.extras.arguments.clone(),
        ..Taken::default()
    }))
}
