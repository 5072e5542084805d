//! Turns transitions into Kubernetes events, and posts them in order.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::{broadcast, mpsc};
use tokio::time::sleep;

use super::api::{API_VERSION, Api, Error, Retry};
use super::observer::Phase;
use crate::api::board::{DeviceNews, Transition};

const QUEUE: usize = 64;
/// The room that is kept for the events that tell how the run ended.
const LAST_EVENTS: usize = 3;
/// Bounds the load that a guest or a console client can cause.
const PAUSE: Duration = Duration::from_millis(200);
/// The API server refuses longer ones.
const REASON_LIMIT: usize = 128;
const NOTE_LIMIT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    kind: &'static str,
    action: &'static str,
    reason: String,
    note: String,
}

impl Notice {
    fn phase(phase: Phase) -> Self {
        let (reason, message) = phase.why();
        Self {
            kind: "Normal",
            ..Self::warning(reason, message)
        }
    }

    fn warning(reason: &str, note: &str) -> Self {
        Self {
            kind: "Warning",
            action: "StatusUpdate",
            reason: reason.into(),
            note: note.into(),
        }
    }

    fn console(text: String) -> Self {
        Self {
            kind: "Normal",
            action: "ConsoleConnectionUpdate",
            reason: text.clone(),
            note: text,
        }
    }

    fn of(transition: Transition) -> Self {
        match transition {
            Transition::VmStarted => Self::phase(Phase::VmStarted),
            Transition::VmBooted => Self::phase(Phase::VmBooted),
            Transition::VmTerminating => Self::phase(Phase::VmTerminating),
            Transition::ConsoleConnected(from) => Self::console(format!("Connected from {from}")),
            Transition::ConsoleDisconnected(from) => {
                Self::console(format!("Disconnected from {from}"))
            }
            Transition::SpecRefused(why) => Self::warning("SpecRefused", &why),
            Transition::FellIll(ailment) => {
                Self::warning(&format!("{:?}", ailment.kind), &ailment.message)
            }
            Transition::Device(news, text) => Self {
                kind: match news {
                    DeviceNews::Failed | DeviceNews::NeedsRestart => "Warning",
                    _ => "Normal",
                },
                ..Self::warning(&format!("Device{news:?}"), &text)
            },
            Transition::GuestPanicked => {
                Self::warning("GuestPanicked", "The guest's kernel has panicked")
            }
            Transition::WatchdogExpired => {
                Self::warning("WatchdogExpired", "The guest's watchdog has expired")
            }
        }
    }

    /// The name follows from the time, so a repeated post makes no second event.
    fn event(&self, time: Timestamp, namespace: &str, vm: &str, uid: &str) -> Value {
        let cut = |text: &str, limit| text[..text.floor_char_boundary(limit)].to_owned();
        json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {
                "name": format!("{vm}-{:x}", time.as_microsecond()),
                "generateName": format!("{vm}-"),
            },
            "eventTime": MicroTime(time),
            "type": self.kind,
            "action": self.action,
            "reason": cut(&self.reason, REASON_LIMIT),
            "note": cut(&self.note, NOTE_LIMIT),
            "reportingController": "vmoperator.jdrupes.org/vm-runner",
            "reportingInstance": vm,
            "regarding": {
                "apiVersion": API_VERSION,
                "kind": "VirtualMachine",
                "namespace": namespace,
                "name": vm,
                "uid": uid,
            },
        })
    }
}

type Dated = (Timestamp, Notice);

/// Dates each transition as it happens, however long it then waits for the API server. The
/// handle's own queue would not do: it has no dates, and keeps no room for the last events.
pub struct Queue {
    transitions: broadcast::Receiver<Transition>,
    queued: mpsc::Sender<Dated>,
    latest: Timestamp,
    terminating: bool,
}

impl Queue {
    pub fn new(transitions: broadcast::Receiver<Transition>) -> (Self, mpsc::Receiver<Dated>) {
        let (queued, receiver) = mpsc::channel(QUEUE);
        let mut queue = Self {
            transitions,
            queued,
            latest: Timestamp::UNIX_EPOCH,
            terminating: false,
        };
        queue.push(Notice::phase(Phase::RunnerStarted));
        (queue, receiver)
    }

    pub async fn follow(&mut self) {
        loop {
            match self.transitions.recv().await {
                Ok(transition) => self.accept(transition),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return,
            }
        }
    }

    pub fn close(mut self, failure: Option<&str>) {
        loop {
            match self.transitions.try_recv() {
                Ok(transition) => self.accept(transition),
                Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => break,
            }
        }
        if !self.terminating {
            self.push(Notice::phase(Phase::VmTerminating));
        }
        if let Some(cause) = failure {
            self.push(Notice::warning("VmFailed", cause));
        }
        self.push(Notice::phase(Phase::VmStopped));
    }

    fn accept(&mut self, transition: Transition) {
        if self.queued.capacity() > LAST_EVENTS {
            self.terminating |= transition == Transition::VmTerminating;
            self.push(Notice::of(transition));
        }
    }

    /// No two get the same time, which keeps their order and makes their names differ.
    fn push(&mut self, notice: Notice) {
        let next = self.latest.checked_add(SignedDuration::from_micros(1));
        self.latest = Timestamp::now().max(next.unwrap_or(self.latest));
        let _ = self.queued.try_send((self.latest, notice));
    }
}

pub struct Poster<'a> {
    api: &'a Api,
    queued: mpsc::Receiver<Dated>,
    /// Kept here until it is posted, so that cancelling `follow` loses nothing.
    next: Option<Dated>,
    retry: Retry,
}

impl<'a> Poster<'a> {
    pub fn new(api: &'a Api, queued: mpsc::Receiver<Dated>) -> Self {
        Self {
            api,
            queued,
            next: None,
            retry: Retry::new("post Kubernetes events"),
        }
    }

    pub async fn follow(&mut self) {
        while let Some(result) = self.post_next().await {
            let wait = result.map_or_else(|error| self.retry.failed(&error), |()| PAUSE);
            sleep(wait).await;
        }
    }

    /// The queue must be closed.
    pub async fn finish(&mut self) {
        while let Some(result) = self.post_next().await {
            if !self.retry.worth_another_try(result).await && self.next.is_some() {
                return;
            }
        }
    }

    async fn post_next(&mut self) -> Option<Result<(), Error>> {
        if self.next.is_none() {
            self.next = self.queued.recv().await;
        }
        let (time, notice) = self.next.as_ref()?;
        let api = self.api;
        let post = async {
            let event = notice.event(*time, &api.namespace, &api.name, &api.uid().await?);
            api.post_event(&event).await
        };
        let result = match post.await {
            Ok(()) | Err(Error::Conflict) => {
                self.retry.succeeded();
                Ok(())
            }
            Err(error @ Error::Invalid(_)) => Err(error),
            Err(error) => return Some(Err(error)),
        };
        self.next = None;
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::events::v1::Event;

    use super::*;

    fn whole_run(transitions: Vec<Transition>, failure: Option<&str>) -> Vec<Event> {
        let (sender, receiver) = broadcast::channel(QUEUE);
        for transition in transitions {
            sender.send(transition).unwrap();
        }
        let (queue, mut queued) = Queue::new(receiver);
        queue.close(failure);
        std::iter::from_fn(|| queued.try_recv().ok())
            .map(|(time, notice)| notice.event(time, "vms", "desk", "u"))
            .map(|sent| {
                let read: Event = serde_json::from_value(sent.clone()).unwrap();
                assert_eq!(json!(read), sent);
                read
            })
            .collect()
    }

    fn reasons(events: &[Event]) -> Vec<&str> {
        events.iter().filter_map(|e| e.reason.as_deref()).collect()
    }

    #[test]
    fn every_run_terminates_exactly_once() {
        let expected = ["RunnerStarted", "VmStarted", "VmTerminating", "VmStopped"];
        let asked = vec![Transition::VmStarted, Transition::VmTerminating];
        assert_eq!(reasons(&whole_run(asked, None)), expected);
        assert_eq!(
            reasons(&whole_run(vec![Transition::VmStarted], None)),
            expected
        );
    }

    #[test]
    fn a_flood_leaves_room_for_the_cause_of_a_failure() {
        let cause = "€".repeat(NOTE_LIMIT);
        let events = whole_run(vec![Transition::GuestPanicked; 500], Some(&cause));
        assert_eq!(events.len(), QUEUE);
        let last = &events[QUEUE - LAST_EVENTS..];
        assert_eq!(reasons(last), ["VmTerminating", "VmFailed", "VmStopped"]);
        assert_eq!(last[1].type_.as_deref(), Some("Warning"));
        assert_eq!(last[1].note.as_ref().unwrap().len(), NOTE_LIMIT - 1);
        assert!(events.is_sorted_by(|a, b| a.metadata.name < b.metadata.name));
    }
}
