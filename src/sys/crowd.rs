//! Keeps any number of clients from locking out the next one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, Semaphore};

use crate::api::status::State;
use crate::api::{Handle, Refusal};

const MOST_PROBES: usize = 8;

/// Room for so many clients. A newcomer always gets in, at the cost of the one who came first.
pub struct Room {
    size: usize,
    present: Mutex<VecDeque<Arc<Notify>>>,
}

impl Room {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            present: Mutex::default(),
        }
    }

    pub fn enter(&self) -> Place<'_> {
        let place = Place {
            room: self,
            bell: Arc::default(),
        };
        place.take();
        place
    }

    fn present(&self) -> MutexGuard<'_, VecDeque<Arc<Notify>>> {
        self.present.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Place<'room> {
    room: &'room Room,
    bell: Arc<Notify>,
}

impl Place<'_> {
    /// `None` if the place went to a newcomer first.
    pub async fn keep_for<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.bell.notified() => None,
        }
    }

    /// For work that has a limit of its own, and must not be cut short.
    pub async fn step_out_for<T>(&self, work: impl Future<Output = T>) -> T {
        self.leave();
        let result = work.await;
        self.take();
        result
    }

    fn take(&self) {
        let mut present = self.room.present();
        present.push_back(Arc::clone(&self.bell));
        if present.len() > self.room.size
            && let Some(first) = present.pop_front()
        {
            first.notify_one();
        }
    }

    fn leave(&self) {
        (self.room.present()).retain(|other| !Arc::ptr_eq(other, &self.bell));
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

/// While several probes are waiting for QEMU, a further one gets the latest verdict at once.
pub struct Probes {
    turns: Semaphore,
    hung: AtomicBool,
}

impl Default for Probes {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(MOST_PROBES),
            hung: AtomicBool::new(false),
        }
    }
}

impl Probes {
    pub async fn live(&self, vm: &Handle) -> Result<(), Refusal> {
        if let Ok(_turn) = self.turns.try_acquire() {
            let verdict = vm.live().await;
            self.hung.store(verdict.is_err(), Ordering::Relaxed);
            verdict
        } else if self.hung.load(Ordering::Relaxed) || !vm.status().responsive {
            Err(Refusal::Hung)
        } else {
            Ok(())
        }
    }

    pub async fn ready(&self, vm: &Handle) -> Result<(), Refusal> {
        match vm.status().state {
            State::Running => self.live(vm).await,
            _ => vm.ready().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_first_of_too_many_is_put_out() {
        let is_out = |place: &Place| place.keep_for(pending::<()>()).now_or_never().is_some();
        let room = Room::new(2);
        let (served, first) = (room.enter(), room.enter());
        let mut serving = Box::pin(served.step_out_for(pending::<()>()));
        assert!((&mut serving).now_or_never().is_none());
        (0..5).for_each(|_| drop(room.enter()));
        let second = room.enter();
        assert!(!is_out(&first));
        let third = room.enter();
        let out = [&served, &first, &second, &third].map(is_out);
        assert_eq!(out, [false, true, false, false]);
    }
}
