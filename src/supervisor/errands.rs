//! The errands that are under way, and what each device holds of the host between them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::errand::{Holding, Runner};
use super::helper::Keeper;
use crate::api::Failure;
use crate::host::Leases;
use crate::lifecycle::{Errand, Event, Found};
use crate::machine::DeviceId;
use crate::sys::runtime::beside;

type Finished = (DeviceId, Holding, Result<Found, Failure>);

#[derive(Default)]
pub(super) struct Errands {
    /// An errand takes its device's holding along.
    pub holdings: BTreeMap<DeviceId, Holding>,
    under_way: FuturesUnordered<BoxFuture<'static, Finished>>,
    call_offs: BTreeMap<DeviceId, Arc<AtomicBool>>,
}

impl Errands {
    pub fn begin(&mut self, runner: Runner, errand: Errand) {
        let id = runner.device.id.clone();
        let mut holding = self.holdings.remove(&id).unwrap_or_default();
        if matches!(errand, Errand::Prepare(_)) {
            self.call_offs
                .insert(id.clone(), Arc::clone(&runner.is_called_off));
        }
        self.under_way.push(Box::pin(async move {
            let result = runner.carry_out(errand, &mut holding).await;
            (id, holding, result)
        }));
    }

    pub async fn next(&mut self) -> Option<Event> {
        let (id, mut holding, result) = self.under_way.next().await?;
        let added_meanwhile = self.holdings.remove(&id).map(|it| it.taken.leases);
        holding
            .taken
            .leases
            .extend(added_meanwhile.into_iter().flatten());
        let was_preparing = self.call_offs.remove(&id).is_some();
        if result.is_ok() || !was_preparing {
            self.holdings.insert(id.clone(), holding);
        }
        Some(Event::Errand(id, result))
    }

    pub fn add_leases(&mut self, leases: Leases) {
        for (id, leases) in leases {
            self.holdings
                .entry(id)
                .or_default()
                .taken
                .leases
                .extend(leases);
        }
    }

    pub fn call_off(&self, id: &DeviceId) {
        if let Some(flag) = self.call_offs.get(id) {
            flag.store(true, Ordering::Relaxed);
        }
    }

    /// The last close of a block device waits for its storage.
    pub fn let_go(&mut self, id: &DeviceId) {
        let taken = self.holdings.remove(id).map(|holding| holding.taken);
        if let Some(taken) = taken.filter(|it| !it.leases.is_empty() || it.folder.is_some()) {
            let _ = beside(move || drop(taken));
        }
    }

    /// Each tap's NIC, by its name or number, and the tap's own name.
    pub fn taps(&self) -> Vec<(String, String)> {
        let taps = self.holdings.values().filter_map(|it| it.tap.as_ref());
        taps.map(|(it, _)| (it.nic.clone(), it.tap.clone()))
            .collect()
    }

    /// Has the jobs clean up, and lets go of everything.
    pub async fn finish(mut self) {
        self.call_offs.keys().for_each(|id| self.call_off(id));
        while !self.call_offs.is_empty() && self.next().await.is_some() {}
        let helpers = self.holdings.values_mut().filter_map(|it| it.helper.take());
        join_all(helpers.map(Keeper::end)).await;
        let holds_any = |it: &Holding| !it.taken.leases.is_empty();
        if (self.holdings.values().any(holds_any) || !self.under_way.is_empty())
            && let Ok(dropped) = beside(move || drop(self))
        {
            let _ = dropped.await;
        }
    }
}
