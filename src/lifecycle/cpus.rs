//! Brings the number of CPUs to its target, one CPU at a time.

use std::time::Duration;

use super::event::{Answer, Call, CallError, CpuSlot, Step, Time};
use super::pace::Pace;
use crate::api::status::Level;

/// A target that is still unmet after this many tries gets one warning.
const PATIENCE: u32 = 4;
const LOOK_FOR_OS: Duration = Duration::from_secs(2);

/// What QEMU is known not to survive under TCG. None of it is known to apply to KVM.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hazards {
    pub removing: bool,
    pub adding: bool,
    /// TCG sets aside room for each possible CPU, and never takes it back.
    pub adds_left: Option<u32>,
}

#[derive(Debug)]
pub(super) struct Cpus {
    pub hazards: Hazards,
    /// Firmware with SMM starts a CPU that it has not counted, which then hangs in there for good.
    waits_for_os: bool,
    is_waiting_for_os: bool,
    desired: u32,
    maximum: u32,
    slots: Vec<CpuSlot>,
    query: Pace,
    change: Pace,
    ids_used: u64,
    refusal: Option<String>,
    warned: bool,
}

impl Cpus {
    pub fn new(desired: u32, maximum: u32, has_smm: bool) -> Self {
        Self {
            hazards: Hazards::default(),
            waits_for_os: has_smm,
            is_waiting_for_os: false,
            desired,
            maximum,
            slots: Vec::new(),
            query: Pace::due_at_once(),
            change: Pace::default(),
            ids_used: 0,
            refusal: None,
            warned: false,
        }
    }

    pub fn want(&mut self, count: u32, step: &mut Step) {
        let count = count.clamp(1, self.maximum);
        if count != self.desired {
            step.info(format!(
                "CPUs: changing from {} to {count}",
                self.present().count()
            ));
            self.desired = count;
            self.start_over();
        }
    }

    fn start_over(&mut self) {
        self.change.restart();
        self.refusal = None;
        self.warned = false;
    }

    /// QEMU's events do not say which CPU went, so they only prompt a query.
    pub fn look_again(&mut self) {
        self.query.hurry();
    }

    pub fn is_known(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn is_steady(&self) -> bool {
        !self.change.is_in_flight()
    }

    fn present(&self) -> impl Iterator<Item = &String> {
        self.slots.iter().filter_map(|slot| slot.path.as_ref())
    }

    fn current(&self) -> u32 {
        u32::try_from(self.present().count()).unwrap_or(u32::MAX)
    }

    pub fn queried(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.query.finished();
        let Ok(Answer::Cpus(slots)) = result else {
            return self.query.back_off(step.now);
        };
        let before = self.current();
        self.slots = slots;
        if self.current() != before {
            self.start_over();
            if before > 0 {
                step.info(format!("CPUs: now {}", self.current()));
            }
        }
    }

    pub fn changed(&mut self, call: &Call, result: Result<Answer, CallError>, now: Time) {
        self.change.finished();
        self.is_waiting_for_os = result == Ok(Answer::NotYet);
        if self.is_waiting_for_os {
            self.refusal = None;
            return self.change.repeat_at(now + LOOK_FOR_OS);
        }
        self.change.back_off(now);
        self.query.hurry();
        let refused = matches!(result, Err(CallError::Refused(_)));
        if let (Call::AddCpu { .. }, Some(left), false) =
            (call, &mut self.hazards.adds_left, refused)
        {
            *left = left.saturating_sub(1);
        }
        self.refusal = result
            .err()
            .map(|error| format!("QEMU did not make the change: {error}"));
    }

    pub fn observe(&mut self, step: &mut Step) {
        if self.query.take(step.now) {
            step.call(Call::QueryCpus);
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        if !self.query.is_idle() {
            return;
        }
        if self.current() == self.desired {
            return self.change.cancel();
        }
        let hazard = self.hazard();
        if !self.warned && (hazard.is_some() || self.change.attempts() >= PATIENCE) {
            self.warned = true;
            let reason = self.reason().unwrap_or_default();
            step.warn(format!(
                "CPUs: {} instead of {}: {reason}",
                self.current(),
                self.desired
            ));
        }
        match self.next_change().filter(|_| hazard.is_none()) {
            Some(call) if self.change.take(step.now) => {
                self.ids_used += 1;
                step.call(call);
            }
            Some(_) => {}
            None => self.change.cancel(),
        }
    }

    fn next_change(&self) -> Option<Call> {
        if self.current() > self.desired {
            return self
                .present()
                .next()
                .map(|path| Call::RemoveCpu { path: path.clone() });
        }
        let slot = self.slots.iter().rfind(|slot| slot.path.is_none())?.clone();
        Some(Call::AddCpu {
            id: format!("cpu-{}", self.ids_used),
            slot,
            waits_for_os: self.waits_for_os,
        })
    }

    fn hazard(&self) -> Option<&'static str> {
        if self.current() > self.desired {
            let text = "under TCG, QEMU before 10 crashes after a CPU is removed; restart the VM";
            self.hazards.removing.then_some(text)
        } else if self.hazards.adding {
            Some("under TCG, a guest with Secure Boot freezes when a CPU is added; restart the VM")
        } else {
            let text = "under TCG, QEMU has no room to add more CPUs in this run; restart the VM";
            (self.hazards.adds_left == Some(0)).then_some(text)
        }
    }

    fn reason(&self) -> Option<String> {
        if self.current() == self.desired {
            return None;
        }
        let under_way = if !self.is_known() {
            "QEMU is starting"
        } else if let Some(hazard) = self.hazard() {
            hazard
        } else if self.current() > self.desired {
            "the guest was asked to give up a CPU and has not done so (Windows never does)"
        } else if self.is_waiting_for_os {
            "with Secure Boot, a CPU is added only once the guest's operating system runs"
        } else {
            "adding a CPU"
        };
        self.refusal.clone().or(Some(under_way.to_owned()))
    }

    pub fn next_query(&self) -> Option<Time> {
        self.query.next()
    }

    pub fn next_change_at(&self) -> Option<Time> {
        self.change.next().filter(|_| self.query.is_idle())
    }

    pub fn level(&self) -> Level {
        Level {
            current: self.current().into(),
            desired: self.desired.into(),
            maximum: self.maximum.into(),
            reason: self.reason(),
            needs_restart: self.is_known()
                && self.current() != self.desired
                && self.hazard().is_some(),
        }
    }
}
