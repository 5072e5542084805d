//! How far one NIC or disk is, and which errand comes next for it.
//!
//! ```text
//! coming ──> recording ──> plugging ──> present ──> (asked to leave)
//!    ^           │            │                          │
//!    └───────────┴────────────┴────── released <─────────┘
//! ```
//!
//! After a failed plug, a request to leave or a word from QEMU, it is in doubt whether QEMU has the
//! device. One errand then finds that out and, if it has not, takes away what was behind it.

use std::sync::Arc;

use super::forwards::Forwards;
use crate::api::status::Job;
use crate::lifecycle::errand::Errand;
use crate::lifecycle::event::Time;
use crate::lifecycle::pace::Pace;
use crate::lifecycle::wanted::Wanted;
use crate::machine::{Device, Setting};
use crate::spec::{Bytes, DiskFormat};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// The running machine does not have it.
    #[default]
    Coming,
    /// Its address is to be on disk before the guest can see it.
    Recording,
    Plugging,
    Present,
}

#[derive(Debug, Default)]
pub(super) struct Tracked {
    pub stage: Stage,
    pub pace: Pace,
    /// With the device as it was when that began.
    pub errand: Option<(Device, Errand)>,
    pub is_called_off: bool,
    pub is_in_doubt: bool,
    pub problem: Option<String>,
    pub warnings: Vec<String>,
    /// With the time that it began, and in words.
    pub job: Option<(Job, Time, String)>,
    /// Where the agent last saw it mounted, since it left the spec.
    pub mount: Option<String>,
    /// The agent has had its say, just now.
    pub may_leave: bool,
    pub was_asked_to_leave: bool,
    pub may_have_to_grow: bool,
    pub forwards: Forwards,
}

/// What the next errand depends on, besides the device itself.
pub(super) struct Circumstances<'a> {
    pub wanted: &'a Wanted,
    pub has_agent: bool,
    /// Any NIC's, whose port another may be about to take.
    pub a_forward_is_closing: bool,
}

/// A read-only disk keeps its size. The size that a disk came with was met or warned of then.
pub(super) fn wanted_size(device: &Device) -> Option<Bytes> {
    let disk = device.disk()?;
    match device.setting {
        Some(Setting::Size(size)) if !disk.read_only && size != disk.size => size,
        _ => None,
    }
}

/// Whether the spec wants it larger than it is, on a bus on which it cannot grow now.
pub(super) fn grows_at_restart(device: &Device, wanted: &Wanted) -> bool {
    let size = wanted.host.disks.get(&device.id).map(|it| Bytes(it.size));
    device.disk().is_some_and(|disk| !disk.bus.grows_live()) && wanted_size(device) > size
}

impl Tracked {
    /// `is_thorough` also looks at files whose `size` has not changed.
    pub fn look_at_size(&mut self, device: &Device, wanted: &Wanted, is_thorough: bool) {
        let (Some(disk), Some(facts)) = (device.disk(), wanted.host.disks.get(&device.id)) else {
            return;
        };
        if !disk.bus.grows_live() {
            return;
        }
        let follows_host =
            disk.format == DiskFormat::Raw && !disk.read_only && facts.overlay.is_none();
        self.may_have_to_grow |= wanted_size(device) > Some(Bytes(facts.size))
            || (follows_host && (facts.block_device || is_thorough));
    }

    /// A disk that is being made is no part of the machine yet.
    pub fn is_steady(&self) -> bool {
        let is_at_rest = self.stage == Stage::Present && self.errand.is_none();
        self.stage == Stage::Coming || (is_at_rest && !self.is_in_doubt)
    }

    pub fn is_growing(&self) -> bool {
        self.may_have_to_grow || matches!(self.errand, Some((_, Errand::Grow(..))))
    }

    pub fn next_errand(&mut self, device: &Device, now: &Circumstances) -> Option<Errand> {
        let wanted = now.wanted;
        match self.stage {
            _ if std::mem::take(&mut self.is_in_doubt) => Some(Errand::Release),
            Stage::Coming => (wanted.in_the_way_of(device).is_none())
                .then(|| Errand::Prepare(Arc::new(wanted.latest.spec.clone()))),
            Stage::Recording => None,
            Stage::Plugging => Some(Errand::Plug),
            Stage::Present if wanted.changes.departures.contains(&device.id) => {
                let is_cleared = std::mem::take(&mut self.may_leave);
                if !is_cleared && now.has_agent && device.disk().is_some() {
                    Some(Errand::FindMount)
                } else {
                    // A guest that reboots has not let go of it.
                    self.mount.is_none().then_some(Errand::AskToLeave)
                }
            }
            Stage::Present if std::mem::take(&mut self.may_have_to_grow) => {
                let facts = wanted.host.disks.get(&device.id)?.clone();
                Some(Errand::Grow(wanted_size(device), facts))
            }
            Stage::Present => {
                let forwards = device.forwards();
                let to_open = self.forwards.next_to_open(forwards);
                let to_open = to_open.filter(|_| !now.a_forward_is_closing);
                (self
                    .forwards
                    .next_to_close(forwards)
                    .map(Errand::CloseForward))
                .or(to_open.map(Errand::OpenForward))
            }
        }
    }
}
