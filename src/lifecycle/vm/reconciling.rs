//! One step of a VM: each part does what is due, in an order that is safe, and says when it is next due.

use super::{HEARTBEAT, Phase, Vm};
use crate::lifecycle::event::{Action, Call, Outcome, Step, Time};
use crate::lifecycle::snapshot::shot::Shot;
use crate::lifecycle::stop::Stop;
use crate::lifecycle::transit::arrival::Arrival;
use crate::lifecycle::transit::departure::Departure;
use crate::lifecycle::work::Work;
use crate::machine::Device;

/// An older QEMU can deadlock in its exit, after the flush, if a disk's I/O thread is busy. Its
/// commit ca2a5e630d mends that.
const FIRST_QEMU_TO_EXIT_SAFELY: (u32, u32, u32) = (8, 0, 4);

impl Vm {
    /// Does what is due. Returns the outcome once all children have ended.
    pub fn advance(&mut self, step: &mut Step) -> Option<Outcome> {
        self.now = step.now;
        self.enforce_deadline(step);
        self.beat_if_due(step);
        self.advance_arrival(step);
        self.advance_snapshot(step);
        self.advance_departure(step);
        if self.talks_to_qemu() {
            self.reconcile(step);
        }
        let is_awaited = self.departure.is_some() || self.awaits_checksum(step);
        (self.children.reconcile(step) && !is_awaited).then(|| self.outcome())
    }

    pub fn next_tick(&self) -> Time {
        let mut times = vec![self.children.next(), self.deadline(), self.panic.next()];
        times.push(self.next_transit_tick());
        // In transit it ticks often enough for all else.
        if self.talks_to_qemu() && self.next_transit_tick().is_none() {
            times.extend([
                self.execution.next().filter(|_| self.has_its_cpus()),
                self.cpus.next_query(),
            ]);
            times.push(self.ram.next_query().filter(|_| self.has_its_ram()));
            times.extend([
                self.media.next(),
                self.display.next(),
                self.guest_agent.next(),
                self.freeze.next(),
                (self.clock.next())
                    .filter(|_| self.guest_agent.answers() && !self.freeze.is_owed()),
                self.health.next().filter(|_| self.has_moved_in()),
            ]);
            let stop = self.stop.as_ref().filter(|_| !self.execution.is_looking);
            times.push(stop.map(Stop::next_press));
            if self.stop.is_none() {
                times.push(self.ram.next_change_at().filter(|_| self.has_its_ram()));
                if self.phase == Phase::Started {
                    let recording = self.wanted.recording.next();
                    times.extend([self.cpus.next_change_at(), self.devices.next(), recording]);
                }
            }
        }
        times
            .into_iter()
            .flatten()
            .fold(self.next_heartbeat, Time::min)
    }

    /// What is said about the balloon before the guest is loaded is overwritten.
    fn has_its_ram(&self) -> bool {
        self.arrival.as_ref().is_none_or(Arrival::is_bound)
    }

    /// An arriving guest must not be run until it is ours, nor asked about during its blink.
    fn has_its_cpus(&self) -> bool {
        (self.arrival.as_ref()).is_none_or(|it| it.is_owned() && self.lanes.qemu_is_free())
    }

    fn beat_if_due(&mut self, step: &Step) {
        if self.next_heartbeat <= step.now {
            self.next_heartbeat = step.now + HEARTBEAT;
            if !self.execution.stands_still() && self.heartbeats > 0 {
                self.wanted.running.has_booted();
            }
            // One query at a time keeps an idle runner asleep, and makes up for any lost event.
            self.heartbeats = (self.heartbeats + 1) % 3;
            match self.heartbeats {
                _ if self.phase != Phase::Started => {}
                0 => self.cpus.look_again(),
                1 => self.execution.look_again(),
                _ => self.ram.look_again(),
            }
        }
    }

    fn reconcile(&mut self, step: &mut Step) {
        // Any command of ours could start its CPUs, or keep QEMU from sending it.
        if (self.departure.as_ref()).is_some_and(Departure::has_the_guest)
            || self.snapshot.as_ref().is_some_and(Shot::has_the_guest)
        {
            return;
        }
        let may_change = self.departure.is_none()
            && self.snapshot.as_ref().is_none_or(Shot::is_past_its_instant);
        // A moving balloon can stall a shutdown.
        if self.stop.is_none() && may_change && self.has_its_ram() {
            let is_new = self.ram.want(self.wanted.ram, step);
            if let Some(warning) = is_new.then(|| self.wanted.memory_warning()).flatten() {
                step.warn(warning);
            }
            self.ram.reconcile(step);
            if self.phase == Phase::Started {
                self.cpus.want(self.wanted.cpus, step);
                self.cpus.reconcile(step);
                self.reconcile_devices(step);
                self.hold_if_needed(step);
            }
        }
        self.cpus.observe(step);
        if self.has_its_ram() {
            self.ram.observe(step);
        }
        // QEMU would wait for a snapshot's target, and may then hang for good.
        if may_change && self.snapshot.is_none() {
            self.media.reconcile(step);
        }
        self.display.reconcile(step);
        self.guest_agent.reconcile(step);
        self.freeze.reconcile(step);
        // The agent of a frozen guest refuses it.
        if self.guest_agent.answers() && !self.freeze.is_owed() {
            self.clock.reconcile(step);
        }
        if self.has_moved_in() {
            // So that a forced stop can say what held the guest up.
            let stop = self.stop.as_ref().filter(|_| !self.execution.is_looking);
            if stop.is_some_and(|stop| stop.next_press() <= step.now) {
                self.health.stalls.examine();
            }
            let disks = self.wanted.running.disks();
            let needs_backstop = !disks.is_empty() && self.qemu_version < FIRST_QEMU_TO_EXIT_SAFELY;
            if needs_backstop && !std::mem::replace(&mut self.has_backstop, true) {
                step.act(Action::Begin(Work::StartBackstop));
            }
            self.health
                .follow(&self.wanted.running, &disks, self.is_ephemeral, step);
            (self.health).reconcile(&disks, self.execution.stands_still(), step);
        }
        if self.phase == (Phase::Preparing { recorded: true }) && self.is_prepared() {
            if self.arrival.is_some() {
                return self.begin_arrival(step);
            }
            self.phase = Phase::AwaitingFirstState;
            self.execution.begin();
        }
        if !self.has_its_cpus() {
            return;
        }
        if !self.execution.stands_still() && std::mem::take(&mut self.owes_announcement) {
            step.call(Call::Announce);
        }
        if !self.execution.stands_still()
            && std::mem::take(&mut self.owes_address)
            && let Some(network) = self.pod_nic().and_then(Device::backend_name)
        {
            step.call(Call::Replug(network.to_owned()));
        }
        self.execution.reconcile(step);
        // A guest that stands still would miss the press.
        if let Some(stop) = self.stop.as_mut().filter(|_| !self.execution.is_looking) {
            stop.press_if_due(step);
        }
    }

    fn reconcile_devices(&mut self, step: &mut Step) {
        if self.reread.take(step.now) {
            step.act(Action::Reread);
        }
        let wanted = &mut self.wanted;
        // QEMU can neither grow nor let go of a disk that it is copying.
        if self.snapshot.is_none() {
            self.devices
                .reconcile(wanted, self.guest_agent.is_connected(), step);
        }
        wanted.recording.reconcile(&wanted.running.record, step);
    }

    fn is_prepared(&self) -> bool {
        self.cpus.is_known()
            && (self.ram.is_prepared() || self.arrival.is_some())
            && self.media.is_prepared()
            && self.display.is_prepared()
    }
}
