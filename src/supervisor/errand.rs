//! Carries out one errand for one device. What can hang in the host has a thread of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use super::arrival::{self, Taken};
use super::helper::Keeper;
use super::run::Run;
use super::vigil;
use crate::api::Failure;
use crate::api::status::Progress;
use crate::host::descriptors::Descriptors;
use crate::host::ports;
use crate::host::uplink::Uplink;
use crate::lifecycle::{CallError, Errand, Event, Found};
use crate::machine::facts::DiskFacts;
use crate::machine::{Device, network};
use crate::qemu::{Connection, disks, forwards, plugging};
use crate::spec::{Bytes, Forward, VmSpec};
use crate::store::images::{self, Job};
use crate::sys::runtime::beside;

/// For work in the host that gives no sign of life. Its thread is then left behind.
const PATIENCE: Duration = Duration::from_secs(120);

/// All that one device holds of the host.
#[derive(Default)]
pub(super) struct Holding {
    pub taken: Taken,
    /// With the task that keeps it on its bridge.
    pub tap: Option<(Uplink, AbortHandle)>,
    pub helper: Option<Keeper>,
    /// QEMU has refused it, so one of that name is from the raw arguments.
    lacks_backend: bool,
}

pub(super) struct Runner {
    pub run: Arc<Run>,
    pub qemu: Arc<Connection>,
    pub events: mpsc::Sender<Event>,
    pub is_called_off: Arc<AtomicBool>,
    pub device: Arc<Device>,
}

fn from_qemu(error: CallError) -> Failure {
    Failure::failed(format!("QEMU: {error}"))
}

fn hung() -> Failure {
    let seconds = PATIENCE.as_secs();
    Failure::host(format!(
        "the host has not answered for {seconds} s; check its storage"
    ))
}

pub(super) async fn in_host<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let result = tokio::time::timeout(PATIENCE, beside(work)?).await;
    result.map_err(|_| hung())?.map_err(Failure::failed)?
}

impl Runner {
    pub async fn carry_out(&self, errand: Errand, holding: &mut Holding) -> Result<Found, Failure> {
        let (qmp, device) = (&self.qemu.qmp, &*self.device);
        let network = device.backend_name().unwrap_or_default();
        let done = |result: Result<(), CallError>| result.map(|()| Found::Done).map_err(from_qemu);
        match errand {
            Errand::Prepare(spec) => {
                let found;
                (found, holding.taken) = self.prepare(spec).await?;
                Ok(found)
            }
            Errand::Plug => self.plug(holding).await,
            Errand::FindMount => match plugging::find_mount(&self.qemu, device).await {
                // While it is frozen for a backup, an agent refuses what it could tell later.
                Err(CallError::Refused(why)) if !why.contains("frozen") => Ok(Found::Done),
                mount => mount.map(Found::Mount).map_err(Failure::failed),
            },
            Errand::AskToLeave => done(plugging::ask_to_leave(qmp, device).await),
            Errand::Release if plugging::is_present(qmp, device).await.map_err(from_qemu)? => {
                Ok(Found::StillThere)
            }
            Errand::Release => {
                // Its tap is about to go, and that is no fault.
                holding
                    .tap
                    .take()
                    .into_iter()
                    .for_each(|(_, task)| task.abort());
                OptionFuture::from(holding.helper.take().map(Keeper::end)).await;
                done(plugging::release(qmp, device, !holding.lacks_backend).await)?;
                // Before another device may ask for the same lock.
                let leases = std::mem::take(&mut holding.taken.leases);
                let close = move || {
                    drop(leases);
                    Ok(Found::Done)
                };
                in_host(close).await
            }
            Errand::Grow(size, facts) => self.grow(size, facts).await.map(Found::Size),
            Errand::OpenForward(forward) => self.open_forward(forward).await.map(Found::Forward),
            Errand::CloseForward(forward) => done(forwards::close(qmp, network, forward).await),
        }
    }

    async fn prepare(&self, spec: Arc<VmSpec>) -> Result<(Found, Taken), Failure> {
        let (run, device) = (Arc::clone(&self.run), Arc::clone(&self.device));
        let cancelled = Arc::clone(&self.is_called_off);
        let (reporter, mut reports) = watch::channel((Progress::default(), String::new()));
        let mut result = beside(move || {
            let job = Job {
                account: run.settings.account.as_ref(),
                cancelled: &cancelled,
                progress: &|progress, text| drop(reporter.send((progress, text.to_owned()))),
            };
            arrival::prepare(&device, &spec, &run.settings, &job)
        })?;
        loop {
            tokio::select! {
                result = &mut result => return result.map_err(Failure::failed)?,
                Ok(()) = reports.changed() => {
                    let (progress, text) = reports.borrow().clone();
                    let id = self.device.id.clone();
                    let _ = self.events.try_send(Event::ErrandProgress(id, progress, text));
                }
                () = tokio::time::sleep(PATIENCE) => {
                    self.is_called_off.store(true, Ordering::Relaxed);
                    return Err(hung());
                }
            }
        }
    }

    async fn plug(&self, holding: &mut Holding) -> Result<Found, Failure> {
        let wanted: Vec<_> = self.device.descriptors().cloned().collect();
        let (mut files, tap_maker) = (Vec::new(), holding.taken.tap_maker);
        if !wanted.is_empty() {
            let open = move || {
                let mut descriptors = Descriptors {
                    tap_maker,
                    ..Descriptors::default()
                };
                Ok((descriptors.open(&wanted)?, descriptors.taps.pop()))
            };
            let uplink;
            (files, uplink) = in_host(open).await?;
            holding.tap =
                uplink.map(|it| (it.clone(), vigil::keep_attached(it, self.events.clone())));
        }
        // Our copy keeps the tap until its watch has ended.
        let copy = files.first().and_then(|file| file.try_clone().ok());
        let mut plugged = plugging::add_backend(&self.qemu.qmp, &self.device, files).await;
        holding.lacks_backend = matches!(plugged, Err(CallError::Refused(_)));
        if plugged.is_ok() {
            plugged = plugging::plug(&self.qemu.qmp, &self.device).await;
        }
        holding
            .taken
            .leases
            .extend(copy.filter(|_| plugged.is_err()));
        plugged.map_err(from_qemu)?;
        if let Some(folder) = holding.taken.folder.take() {
            let _ = beside(move || drop(folder));
        }
        Ok(Found::Done)
    }

    async fn grow(&self, size: Option<Bytes>, facts: DiskFacts) -> Result<u64, Failure> {
        let known = facts.size;
        let target = match self
            .device
            .disk()
            .filter(|_| facts.overlay.is_none())
            .cloned()
        {
            Some(disk) => in_host(move || images::live_size(&disk, size, facts.alignment)).await?,
            None => size.map_or(0, |size| size.0),
        };
        if target <= known {
            return Ok(known);
        }
        let node = self.device.backend_name().unwrap_or_default();
        disks::grow(&self.qemu.qmp, node, target)
            .await
            .map_err(from_qemu)
    }

    async fn open_forward(&self, written: Forward) -> Result<Forward, Failure> {
        let address = SocketAddr::new(written.address.into(), written.host_port);
        let what = format!("for guest port {}", written.guest_port);
        let is_ephemeral = self.run.settings.scratch.is_some();
        let reserved = ports::reserve_for(written.protocol, address, &what, is_ephemeral);
        let (host_port, _held) = reserved.map_err(Failure::host)?;
        let actual = Forward {
            host_port,
            guest_address: self.device.nic().and_then(network::guest_address),
            ..written
        };
        let network = self.device.backend_name().unwrap_or_default();
        forwards::open(&self.qemu.qmp, network, actual)
            .await
            .map_err(from_qemu)?;
        Ok(actual)
    }
}
