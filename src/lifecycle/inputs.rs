//! Routes each event to the part of the lifecycle that it concerns.

use super::cpus::Hazards;
use super::diagnosis::TPM_GAVE_UP;
use super::event::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, Event, QemuEvent, Step,
};
use super::execution::{IoCause, RunState};
use super::view::HUNG;
use super::vm::{FLUSH_GRACE, Phase, Vm};
use super::work::{Done, Work};
use crate::api::{Change, Failure, Refusal};
use crate::machine::facts::Accelerator;
use crate::machine::{Device, ports};
use crate::spec::Bytes;

impl Vm {
    pub fn take_in(&mut self, event: Event, step: &mut Step) {
        match event {
            Event::Spec(result) => match &mut self.arrival {
                Some(arrival) => arrival.edited(*result),
                None => self.spec_edited(*result, step),
            },
            Event::Terminate => self.terminated(step),
            Event::Chore(chore, result) => self.chore_done(&chore, result, step),
            Event::Progress(progress, _) => {
                if let Some(arrival) = &mut self.arrival {
                    arrival.progressed(progress, step.now);
                }
            }
            Event::Interrupt => {
                self.stop_or_defer("SIGINT; a second one forces it", false, step);
                if std::mem::replace(&mut self.interrupted, true) {
                    self.force_off("before a second SIGINT", step);
                }
            }
            Event::Hangup => self.reread.hurry(),
            Event::Reread => {
                self.reread.finished();
                self.devices.start_over(&self.wanted, true);
            }
            Event::Errand(id, result) => self.devices.finished(&id, result, &mut self.wanted, step),
            Event::ErrandProgress(id, progress, text) => {
                self.devices.progressed(&id, progress, text, step.now);
            }
            Event::Done(Ok(Done::Stored(problem))) => {
                self.wanted.recording.finished(problem.as_deref(), step);
                if let Some(problem) = problem {
                    self.devices.record_failed(&problem, &mut self.wanted, step);
                }
            }
            Event::Change(change) => {
                let response = self.requested(change, step);
                step.act(Action::Respond(response));
            }
            Event::Snapshot(order) => {
                let refusal = self.asked_for_snapshot(order, step).err();
                step.act(refusal.map_or(Action::AcceptSnapshot, |it| Action::Respond(Err(it))));
            }
            Event::Qemu(event) => self.qemu_said(event, step),
            Event::Reply(call, result) => self.replied(call, result, step),
            Event::VmopAgent(code, text) => self.login.heard(code, &text, step),
            Event::Child(child, event) => self.child_changed(child, event, step),
            Event::Output(child, line) => {
                self.health.tpm_gave_up |= line.contains(TPM_GAVE_UP);
                self.last_words.hear(child, &line, step);
            }
            Event::FilesTouched => self.health.files.look_again(),
            Event::File(sighting) => self.health.files.seen(sighting, step.now),
            Event::Network { nic, fault } => {
                // A new passt knows the guest's MAC only from its next frame.
                let is_it = |it: &Device| it.label.as_ref() == Some(&nic);
                self.owes_announcement |= fault.is_none() && self.pod_nic().is_some_and(is_it);
                self.health.network_changed(nic, fault);
            }
            Event::Attachment {
                kind,
                subject,
                fault,
            } => self.health.attachment_changed(kind, subject, fault),
            // Lines that come while an agent answers are not its own kernel's.
            Event::Console(sign) => {
                (self.panic).follow(sign.filter(|_| !self.guest_agent.answers()), step.now);
            }
            Event::Drained => self.children.drained(),
            Event::Done(Ok(Done::Recorded)) => self.phase = Phase::Preparing { recorded: true },
            Event::Done(Err(failure)) => self.end_qemu(Err(failure), step),
            Event::Done(Ok(_)) | Event::Tick => {}
        }
        if let Some(cause) = self.panic.confirmed_by_silence(step.now) {
            self.panicked(Some(&cause), step);
        }
    }

    pub fn takes_changes(&self) -> Result<(), Refusal> {
        if self.stopping_since().is_some() || !self.children.qemu_is_up() {
            Err(Refusal::InState("stopping"))
        } else if self.departure.is_some() {
            Err(Refusal::InTransit)
        } else if self.phase != Phase::Started {
            Err(Refusal::Starting)
        } else {
            Ok(())
        }
    }

    fn requested(&mut self, change: Change, step: &mut Step) -> Result<(), Refusal> {
        if !matches!(
            change,
            Change::Stop { .. } | Change::Examine | Change::Stay | Change::DropSnapshot(_)
        ) {
            self.takes_changes()?;
        }
        if matches!(change, Change::Reset | Change::Resume) {
            self.execution.check_resumable()?;
        }
        match change {
            Change::Stop { force } => {
                self.stop_or_defer("on request", false, step);
                if force {
                    self.force_off("before `stop --force`", step);
                }
            }
            Change::Resize { cpus, ram } => self.wanted.resize(cpus, ram.map(Bytes))?,
            Change::Reset => {
                step.info("resetting the guest, on request");
                self.health.stalls.examine();
                self.execution.reset();
            }
            Change::Pause => {
                // QEMU will wait for its disks, and answer nothing meanwhile.
                self.health.stalls.examine();
                self.execution.hold(true);
            }
            Change::Leave(way) => self.asked_to_leave(way, step)?,
            Change::Stay => self.call_off_departure(),
            Change::DropSnapshot(id) => {
                if self.snapshot.as_ref().is_some_and(|it| it.order.id == id) {
                    self.cancel_snapshot("it was called off", step);
                }
            }
            Change::Examine if self.departure.is_some() => {}
            Change::Examine => self.health.examine(),
            Change::Reread => self.reread.hurry(),
            Change::Resume => self.execution.hold(false),
        }
        Ok(())
    }

    fn qemu_said(&mut self, event: QemuEvent, step: &mut Step) {
        match event {
            QemuEvent::Greeted { version } => self.greeted(version, step),
            QemuEvent::Closed => {
                // Without QMP nothing could stop the guest. As a rule, QEMU is exiting anyway.
                if !self.children.qemu_is_leaving() {
                    self.children
                        .terminate_qemu(step.now + FLUSH_GRACE, FLUSH_GRACE);
                }
                self.children.qmp_closed();
            }
            QemuEvent::RunStateChanged => self.execution.look_again(),
            QemuEvent::Stopped => {
                self.execution.look_again();
                // To set the clock after so short a pause would only make it jump.
                let shot = self.snapshot.as_ref().filter(|it| !it.order.with_memory);
                if !shot.is_some_and(|it| it.stops_the_guest()) {
                    self.clock.stopped();
                }
            }
            QemuEvent::Resumed => {
                self.execution.look_again();
                self.clock.resumed();
                self.guest_resumed();
                self.check_instant(step);
                self.devices.ask_again(&self.wanted);
            }
            QemuEvent::Reset { by_guest } => {
                if let Some(cause) = self.panic.confirmed().filter(|_| by_guest) {
                    self.panicked(Some(&cause), step);
                }
                self.health.resets.happened(by_guest, step);
                self.health.tpm_gave_up = false;
                self.clock.was_reset();
                self.freeze.guest_was_reset();
                self.execution.look_again();
                self.cpus.look_again();
                self.ram.was_reset();
                self.guest_agent.port_changed(false);
            }
            QemuEvent::CpusChanged => self.cpus.look_again(),
            QemuEvent::DeviceDeleted(id) => {
                self.cpus.look_again();
                self.devices.deleted(&id, &self.wanted);
                self.machine_changed();
                self.spoil_snapshot("a device has left the machine; try again", step);
            }
            QemuEvent::StreamChanged => self.stream_changed(),
            QemuEvent::PluggedRamChanged => self.ram.look_again(),
            QemuEvent::BalloonChanged(size) => self.ram.balloon_moved(size),
            QemuEvent::IoError {
                node,
                pauses: true,
                no_space,
                why,
            } => {
                let cause = match no_space {
                    _ if self.health.faults.is_corrupt(&node) => IoCause::Corrupt,
                    true => IoCause::NoSpace,
                    false => IoCause::Other(why),
                };
                let mut disks = self.wanted.running.disks().into_iter();
                let disk = disks.find(|disk| disk.node == node);
                let label = disk.map_or(node, |disk| disk.label);
                self.execution.io_error(&label, cause, step);
            }
            QemuEvent::IoError { node, why, .. } => self.health.faults.failed(node, why, step.now),
            QemuEvent::ImageCorrupted { node, why } => self.health.faults.corrupted(node, why),
            QemuEvent::TrayMoved { id, open } => self.media.tray_moved(&id, open),
            QemuEvent::Port { id, open } => match id.as_str() {
                ports::GUEST_AGENT => self.guest_agent.port_changed(open),
                ports::VMOP_AGENT if !open => self.login.disconnected(),
                _ => {}
            },
            QemuEvent::SpiceConnected(client) => self.display.connected(client, step),
            QemuEvent::SpiceDisconnected(client) => self.display.disconnected(&client, step),
            QemuEvent::Panicked => {
                let cause = self.panic.confirmed();
                self.panicked(cause.as_deref(), step);
            }
            QemuEvent::WatchdogExpired(action) => self.watchdog_expired(&action, step),
            QemuEvent::ShuttingDown { by_guest, reason } => {
                // QEMU also credits the guest with a power-off that we asked for.
                self.left_unasked = self.stop.is_none();
                self.children.shutting_down(by_guest, reason);
                // QEMU can hang in its exit: on its storage, or with the guest still writing.
                self.children
                    .terminate_qemu(step.now + FLUSH_GRACE, FLUSH_GRACE);
            }
        }
    }

    fn greeted(&mut self, version: (u32, u32, u32), step: &mut Step) {
        if self.phase != Phase::AwaitingGreeting {
            return;
        }
        self.qemu_version = version;
        // The record of a guest that arrives is not ours to write yet.
        let recorded = self.arrival.is_some();
        self.phase = Phase::Preparing { recorded };
        if self.wanted.host.accelerator == Accelerator::Tcg {
            let board = &self.wanted.running.board;
            self.cpus.hazards = Hazards {
                removing: version.0 < 10,
                adding: board.firmware.is_secure(),
                adds_left: Some(board.maximum_cpus.saturating_sub(board.first_cpus)),
            };
        }
        if self.children.qemu_is_up() && !recorded {
            step.call(Call::QueryMachineType);
        }
    }

    fn replied(&mut self, call: Call, result: Result<Answer, CallError>, step: &mut Step) {
        if !call.is_for_agent() && result != Err(CallError::Closed) {
            self.set_responsive(result != Err(CallError::Timeout), step);
        }
        match call {
            Call::QueryMachineType => match result {
                Ok(Answer::MachineType(name)) => {
                    self.base.machine_type.clone_from(&name);
                    step.act(Action::Begin(Work::Record(name)));
                }
                Err(CallError::Refused(error)) => {
                    self.end_qemu(Err(Failure::host(error)), step);
                }
                Err(CallError::Timeout) if self.children.qemu_is_up() => {
                    step.call(Call::QueryMachineType)
                }
                _ => {}
            },
            Call::Ping => {
                if let (Some(end), false) =
                    (self.swtpm_end.take(), result == Err(CallError::Closed))
                {
                    self.swtpm_died(end, step);
                }
            }
            Call::QueryRunState => {
                self.execution.queried(result, step);
                self.run_state_seen(step);
            }
            Call::Continue | Call::Pause => self.execution.commanded(&call, result, step),
            Call::Reset => {
                if let Err(CallError::Refused(error)) = result {
                    step.warn(format!("QEMU refused to reset the guest: {error}"));
                }
            }
            Call::PowerButton | Call::Announce | Call::Replug(_) => {}
            Call::QueryCpus => self.cpus.queried(result, step),
            Call::AddCpu { .. } | Call::RemoveCpu { .. } => {
                self.cpus.changed(&call, result, step.now)
            }
            Call::QueryRam { .. } => self.ram.queried(result, step),
            Call::SetRam(target) => self.ram.was_set(target, result, step.now),
            Call::SetPassword(password) => self.display.password_set(password, result, step),
            Call::ChangeMedium { drive, image } => self.media.changed(drive, image, result, step),
            Call::QueryDiscs => self.media.queried(result, step.now),
            Call::QueryDiskQueues(_) => self.health.stalls.seen(result, step.now),
            Call::AgentFreeze => self.freeze.frozen(result),
            Call::AgentThaw => self.freeze.thawed(result, step),
            Call::AgentSetTime => self.clock.was_set(result, step),
            Call::AgentOsInfo => {
                self.guest_agent.answered(result, step);
                if self.guest_agent.answers() {
                    self.wanted.running.has_booted();
                    self.devices.ask_again(&self.wanted);
                }
            }
            Call::AgentShutdown => {
                if let (Some(stop), Err(CallError::Refused(_))) = (&mut self.stop, result) {
                    stop.agent_failed(step.now);
                }
            }
        }
    }

    fn run_state_seen(&mut self, step: &mut Step) {
        match self.execution.observed() {
            Some(RunState::InternalError) => self.fail(
                "KVM reported an internal error and cannot run the guest; check nested \
                 virtualization and the kernel log, or use `accelerator: tcg`",
                step,
            ),
            // Its copy may be running elsewhere, so it can neither go on nor power off.
            Some(RunState::Other(name)) if name == "postmigrate" && self.stop.is_some() => {
                self.force_off("as it had been migrated or saved over QMP", step);
            }
            Some(_) if self.phase == Phase::AwaitingFirstState => {
                self.phase = Phase::Started;
                self.announce(step);
                self.finish_arrival(step);
            }
            _ => {}
        }
    }

    fn set_responsive(&mut self, responsive: bool, step: &mut Step) {
        match (
            std::mem::replace(&mut self.responsive, responsive),
            responsive,
        ) {
            (true, false) => {
                step.error(HUNG);
                self.health.files.look_again();
            }
            (false, true) => step.info("QEMU answers again"),
            _ => {}
        }
    }

    fn child_changed(&mut self, child: Child, event: ChildEvent, step: &mut Step) {
        match (child, event) {
            (Child::Qemu, ChildEvent::Ended(end)) => self.children.ended(child, end, step.now),
            (Child::Qemu, ChildEvent::Suspended) => self.set_responsive(false, step),
            (Child::Qemu, ChildEvent::Continued) => self.set_responsive(true, step),
            (Child::Swtpm, ChildEvent::Ended(end)) => {
                self.children.ended(child, end, step.now);
                self.health.tpm_is_suspended = false;
                if end != ChildEnd::Code(0) {
                    self.swtpm_died(end, step);
                } else if self.talks_to_qemu() {
                    // QEMU ends swtpm as it exits, and we may see that first.
                    self.swtpm_end = Some(end);
                    step.call(Call::Ping);
                }
            }
            (Child::Swtpm, _) => self.health.tpm_is_suspended = event == ChildEvent::Suspended,
        }
    }

    fn swtpm_died(&mut self, end: ChildEnd, step: &mut Step) {
        let how = end.describe(Child::Swtpm);
        if self.children.were_killed() {
            return;
        }
        let is_unused = !self.execution.has_run() && self.forced.is_none();
        if is_unused && end != ChildEnd::Code(0) {
            self.fail(how, step);
        } else if self.children.qemu_is_up() {
            step.error(format!(
                "{how}; the guest has lost its TPM and is shut down"
            ));
            self.fault.get_or_insert(Failure::failed(format!(
                "{how}, so the guest was shut down"
            )));
            self.begin_stop("swtpm is gone", step);
        }
    }
}
