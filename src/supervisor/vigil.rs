//! Looks at what a running VM depends on in the host, and turns that into events.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tokio::sync::mpsc::Sender;
use tokio::task::AbortHandle;

use crate::host::uplink::Uplink;
use crate::host::{Settings, runtime_dir};
use crate::lifecycle::{Event, Kept, Sighting};
use crate::spec::VmSpec;
use crate::store::data_dir;
use crate::sys::runtime::beside;

/// But for the disks, which come and go. An ephemeral run has nothing to lose.
pub(super) fn kept_files(settings: &Settings, spec: &VmSpec) -> Vec<Kept> {
    let mut kept = vec![Kept::ControlSocket(runtime_dir::socket(
        &settings.runtime_dir,
    ))];
    if settings.scratch.is_none() {
        kept.extend(data_dir::kept_files(&settings.data_dir, spec));
    }
    kept
}

/// On a thread of its own, as any of them may hang.
pub(super) fn look_at_files(paths: Vec<PathBuf>, events: Sender<Event>) {
    let unseen = vec![Event::File(Sighting::Unclear); paths.len()];
    let sender = events.clone();
    let look = move || {
        for path in paths {
            let _ = sender.blocking_send(Event::File(sight(&path)));
        }
    };
    if beside(look).is_err() {
        tokio::spawn(async move {
            for event in unseen {
                let _ = events.send(event).await;
            }
        });
    }
}

fn sight(path: &Path) -> Sighting {
    use ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
    match path.metadata().map_err(|error| error.kind()) {
        Ok(about) => Sighting::There(about.dev(), about.ino()),
        Err(NotFound | NotADirectory | StaleNetworkFileHandle) => Sighting::Gone,
        Err(_) => Sighting::Unclear,
    }
}

/// Until the loop lets go of `events`.
pub(super) fn keep_attached(uplink: Uplink, events: Sender<Event>) -> AbortHandle {
    let task = tokio::spawn(async move {
        let nic = &uplink.nic;
        let report = |fault| {
            let (events, nic) = (events.clone(), nic.clone());
            async move { drop(events.send(Event::Network { nic, fault }).await) }
        };
        tokio::select! {
            Err(error) = uplink.keep(report) => {
                tracing::warn!("network {nic}: changes to its bridge will go unnoticed: {error}");
            }
            () = events.closed() => {}
        }
    });
    task.abort_handle()
}
