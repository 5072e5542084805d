//! Tells the service manager behind `NOTIFY_SOCKET` how far the VM is.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::api::status::State;
use crate::api::{Failure, Handle};
use crate::sys::runtime::{beside, wait_for};

const EXTENSION_USEC: u32 = 120_000_000;

/// On a thread, which waits while the manager's socket is full, so that `READY=1` is not lost.
pub fn start(vm: &Handle) -> Result<(), Failure> {
    if let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) {
        let (vm, mut has_failed) = (vm.clone(), false);
        let notify = move |message: &str| {
            if let Err(error) = send(&name, message)
                && !std::mem::replace(&mut has_failed, true)
            {
                let name = name.display();
                tracing::warn!(
                    "cannot notify the service manager at {name} (NOTIFY_SOCKET): {error}"
                );
            }
        };
        beside(move || wait_for(follow(vm, notify)))?;
    }
    Ok(())
}

/// The sd-notify crate takes an abstract name for a path.
fn send(socket: &OsStr, message: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(socket),
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address?)
}

async fn follow(vm: Handle, mut notify: impl FnMut(&str)) {
    let mut changes = vm.watch();
    let (mut ready, mut told) = (false, None);
    loop {
        let (state, reason, has_job) = {
            let status = changes.borrow_and_update();
            (
                status.state,
                status.state_reason.clone(),
                status.job.is_some(),
            )
        };
        let reason = reason.map(|reason| reason.replace('\n', " "));
        let is_new = told.replace(state) != Some(state);
        match state {
            // A disk that takes long to copy is no reason to time the start out, as long as the
            // job gives signs of life.
            State::Starting if has_job => {
                let progress = reason.as_deref().unwrap_or_default();
                notify(&format!(
                    "STATUS={progress}\nEXTEND_TIMEOUT_USEC={EXTENSION_USEC}\n"
                ));
            }
            // A QEMU that ends during the start may get a second try, and systemd would then
            // never stop a unit that has said that it is stopping.
            State::Stopping if ready && is_new => notify("STOPPING=1\n"),
            State::Running | State::Paused if !std::mem::replace(&mut ready, true) => {
                notify("READY=1\n");
            }
            _ => {}
        }
        if is_new && state != State::Starting {
            let reason = reason
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            notify(&format!("STATUS={}{reason}\n", state.name()));
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}
