//! Follows the USB devices of the spec as they leave the host and come back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::Sender;
use tokio::time::timeout;

use super::errand::in_host;
use super::run::Run;
use crate::api::AilmentKind;
use crate::host::usb::{self, Watch};
use crate::lifecycle::Event;
use crate::machine::facts::UsbNode;
use crate::machine::passthrough::{assign_usb, usb_device};
use crate::qemu::{Connection, plugging};
use crate::spec::UsbId;

/// For udev to give a new node its owner, and for a hub's devices to follow.
const SETTLING: Duration = Duration::from_millis(300);
const BETWEEN_TRIES: Duration = Duration::from_secs(10);

pub(super) struct UsbDevices {
    pub run: Arc<Run>,
    pub qemu: Arc<Connection>,
    pub events: Sender<Event>,
    pub wanted: Vec<UsbId>,
    /// What QEMU has for each of them.
    pub attached: Vec<Option<UsbNode>>,
}

impl UsbDevices {
    /// Until the loop lets go of `events`.
    pub async fn follow(mut self) {
        let events = self.events.clone();
        tokio::select! {
            Err(error) = self.keep_up() => {
                tracing::warn!("a USB device that comes back will go unnoticed: {error}");
            }
            () = events.closed() => {}
        }
    }

    async fn keep_up(&mut self) -> std::io::Result<()> {
        let mut watch = Watch::new()?;
        loop {
            watch.renew();
            if self.reconcile().await {
                watch.changed().await?;
            } else if let Ok(changed) = timeout(BETWEEN_TRIES, watch.changed()).await {
                changed?;
            }
            tokio::time::sleep(SETTLING).await;
        }
    }

    /// Returns whether all has been done that can be.
    async fn reconcile(&mut self) -> bool {
        let Ok(present) = in_host(|| Ok(usb::plugged_in())).await else {
            return false;
        };
        let (assigned, mut is_done) = (assign_usb(&self.wanted, &self.attached, &present), true);
        for (index, node) in assigned.into_iter().enumerate() {
            let id = self.wanted[index];
            let absence = node.is_none().then(|| usb::missing(id));
            let problem = self.exchange(index, node).await.err();
            is_done &= problem.is_none();
            let twins_before = self.wanted[..index].iter().filter(|it| **it == id).count();
            let event = Event::Attachment {
                kind: AilmentKind::DeviceMissing,
                subject: match twins_before {
                    0 => id.to_string(),
                    count => format!("{id} #{}", count + 1),
                },
                fault: problem.or(absence),
            };
            let _ = self.events.send(event).await;
        }
        is_done
    }

    async fn exchange(&mut self, index: usize, node: Option<UsbNode>) -> Result<(), String> {
        let (qmp, id) = (&self.qemu.qmp, self.wanted[index]);
        let refused = |why| format!("QEMU does not take the USB device {id}: {why}");
        let Some(any) = node.as_ref().or(self.attached[index].as_ref()) else {
            return Ok(());
        };
        if node == self.attached[index] {
            return Ok(());
        }
        // Also one whose plugging has timed out. QEMU removes it without asking the guest.
        let device = usb_device(index, any);
        if plugging::is_present(qmp, &device).await.map_err(refused)? {
            plugging::ask_to_leave(qmp, &device)
                .await
                .map_err(refused)?;
        }
        self.attached[index] = None;
        let Some(node) = node else { return Ok(()) };
        let (run, path) = (Arc::clone(&self.run), node.clone());
        let access = move || Ok(usb::check_access(&path, run.settings.account.as_ref()));
        in_host(access).await.map_err(|it| it.message)??;
        plugging::plug(qmp, &device).await.map_err(refused)?;
        self.attached[index] = Some(node);
        Ok(())
    }
}
