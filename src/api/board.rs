//! Where the supervisor posts the status. Posting never waits, so no reader can hold up the VM.

use tokio::sync::{broadcast, watch};

use super::ailment::Ailment;
use super::device::{DeviceState, DeviceStatus};
use super::status::{State, Status};

/// Moments that a slow reader of the latest status could miss.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transition {
    VmStarted,
    VmBooted,
    VmTerminating,
    ConsoleConnected(String),
    ConsoleDisconnected(String),
    SpecRefused(String),
    GuestPanicked,
    WatchdogExpired,
    FellIll(Ailment),
    /// With the device in words.
    Device(DeviceNews, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceNews {
    Adding,
    Added,
    Grown,
    Removing,
    Removed,
    Failed,
    NeedsRestart,
}

#[derive(Clone)]
pub struct Board {
    latest: watch::Sender<Status>,
    transitions: broadcast::Sender<Transition>,
}

impl Board {
    pub fn new(first: Status) -> Self {
        Self {
            latest: watch::Sender::new(first),
            transitions: broadcast::Sender::new(64),
        }
    }

    pub(super) fn watch(&self) -> watch::Receiver<Status> {
        self.latest.subscribe()
    }

    pub(super) fn transitions(&self) -> broadcast::Receiver<Transition> {
        self.transitions.subscribe()
    }

    pub fn post(&self, status: Status) {
        self.latest.send_if_modified(|latest| {
            for transition in between(latest, &status) {
                let _ = self.transitions.send(transition);
            }
            std::mem::replace(latest, status) != *latest
        });
    }
}

fn between(old: &Status, new: &Status) -> Vec<Transition> {
    let mut found = Vec::new();
    if old.state == State::Starting && matches!(new.state, State::Running | State::Paused) {
        found.push(Transition::VmStarted);
    }
    if new.guest.booted && !old.guest.booted {
        found.push(Transition::VmBooted);
    }
    if new.state == State::Stopping && old.state != State::Stopping {
        found.push(Transition::VmTerminating);
    }
    let client = |status: &Status| status.spice.as_ref().and_then(|spice| spice.client.clone());
    if client(old) != client(new) {
        found.extend(client(old).map(Transition::ConsoleDisconnected));
        found.extend(client(new).map(Transition::ConsoleConnected));
    }
    if new.spec_error != old.spec_error {
        found.extend(new.spec_error.clone().map(Transition::SpecRefused));
    }
    if new.guest.panics > old.guest.panics {
        found.push(Transition::GuestPanicked);
    }
    if new.guest.watchdog_expiries > old.guest.watchdog_expiries {
        found.push(Transition::WatchdogExpired);
    }
    let ailments = new.ailments.iter().filter(|it| !it.is_among(&old.ailments));
    found.extend(ailments.cloned().map(Transition::FellIll));
    if old.state != State::Starting && old.devices != new.devices {
        found.extend(device_news(&old.devices, &new.devices));
    }
    found
}

fn device_news(old: &[DeviceStatus], new: &[DeviceStatus]) -> Vec<Transition> {
    let find = |all: &[DeviceStatus], it: &DeviceStatus| {
        let same = all
            .iter()
            .find(|other| (&other.kind, &other.name) == (&it.kind, &it.name));
        same.cloned().unwrap_or_default()
    };
    let mut found = Vec::new();
    let mut tell = |news, text| found.push(Transition::Device(news, text));
    for gone in old.iter().filter(|it| it.present && !find(new, it).present) {
        tell(DeviceNews::Removed, format!("{} was removed", gone.title()));
    }
    for device in new {
        let (before, title) = (find(old, device), device.title());
        if device.present && !before.present {
            let address = device.address.as_deref().unwrap_or_default();
            tell(DeviceNews::Added, format!("{title} was added at {address}"));
        } else if let Some(size) = device.size.filter(|_| device.size > before.size) {
            tell(
                DeviceNews::Grown,
                format!("{title} has grown to {size} bytes"),
            );
        }
        let news = match device.state {
            state if state == before.state => continue,
            DeviceState::Adding => DeviceNews::Adding,
            DeviceState::Removing => DeviceNews::Removing,
            DeviceState::Failed => DeviceNews::Failed,
            DeviceState::NeedsRestart => DeviceNews::NeedsRestart,
            _ => continue,
        };
        tell(news, device.sentence());
    }
    found
}
