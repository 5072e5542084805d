//! Routes each event to the part of the lifecycle that it concerns.

use super::cpus::Hazards;
use super::event::Step;
use super::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, Event, FLUSH_GRACE, Lifecycle,
    Phase, QemuEvent, Request,
};
use crate::failure::Failure;
use crate::plan::{self, Accelerator};
use crate::spec::{Loaded, SpecErrors};

impl Lifecycle {
    pub(super) fn take_in(&mut self, event: Event, step: &mut Step) {
        match event {
            Event::Spec(result) => self.spec_edited(*result, step),
            Event::Terminate => self.begin_stop("SIGTERM", step),
            Event::Interrupt => {
                self.begin_stop("SIGINT; a second one forces it", step);
                if std::mem::replace(&mut self.interrupted, true) {
                    self.force_off("before a second SIGINT", step);
                }
            }
            Event::Request(request) => {
                let response = self.requested(request, step);
                step.act(Action::Respond(response));
            }
            Event::Qemu(event) => self.qemu_said(event, step),
            Event::Reply(call, result) => self.replied(call, result, step),
            Event::VmopAgent(code, text) => self.login.heard(code, &text, step),
            Event::Child(child, event) => self.child_changed(child, event, step),
            Event::Tick => {}
        }
    }

    fn spec_edited(&mut self, result: Result<Loaded, SpecErrors>, step: &mut Step) {
        let reset = self.wanted.edit(result, step);
        let spec = &self.wanted.latest.spec;
        self.media.want(&spec.cdroms);
        self.display.want(spec);
        self.login.want(spec.display.logged_in_user.as_ref(), step);
        if reset && self.takes_changes().is_ok() {
            step.info("resetting the guest, as resetCounter went up");
            step.call(Call::Reset);
        }
    }

    fn takes_changes(&self) -> Result<(), String> {
        if self.stop.is_some() || !self.children.qemu_is_up() {
            Err("the VM is stopping".into())
        } else if self.phase != Phase::Started {
            Err(super::STILL_STARTING.into())
        } else {
            Ok(())
        }
    }

    fn requested(&mut self, request: Request, step: &mut Step) -> Result<(), String> {
        if !matches!(request, Request::Stop { .. }) {
            self.takes_changes()?;
        }
        match request {
            Request::Stop { force } => {
                self.begin_stop("on request", step);
                if force {
                    self.force_off("before `stop --force`", step);
                }
            }
            Request::Resize { cpus, ram } => self.wanted.resize(cpus, ram)?,
            Request::Reset => {
                step.info("resetting the guest, on request");
                step.call(Call::Reset);
            }
            Request::Pause => self.execution.hold(true),
            Request::Resume => self.execution.hold(false),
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
            QemuEvent::Reset => {
                self.execution.look_again();
                self.cpus.look_again();
                self.ram.was_reset();
            }
            QemuEvent::CpusChanged => self.cpus.look_again(),
            QemuEvent::BalloonChanged(size) => self.ram.balloon_moved(size),
            QemuEvent::IoError { node, no_space } => {
                let mut disks = self.wanted.booted.disks.iter().enumerate();
                let disk = disks.find(|(index, _)| plan::disk_node(*index) == node);
                let label = disk.map_or(node, |(_, disk)| plan::disk_label(disk));
                self.execution.io_error(&label, no_space, step);
            }
            QemuEvent::TrayOpened { id } => self.media.tray_opened(&id),
            QemuEvent::Port { id, open } => match id.as_str() {
                plan::GUEST_AGENT_PORT => self.guest_agent.port_changed(open),
                plan::VMOP_AGENT_PORT if !open => self.login.disconnected(),
                _ => {}
            },
            QemuEvent::SpiceConnected(client) => self.display.connected(client, step),
            QemuEvent::SpiceDisconnected(client) => self.display.disconnected(&client, step),
            QemuEvent::Panicked => {
                self.base.guest.panics += 1;
                // A guest can panic as often as it likes; the log need not follow.
                if self.base.guest.panics <= 10 {
                    step.error("the guest's kernel panicked; its serial console may say why");
                }
                if self.ends_on_panic {
                    self.fail("the guest's kernel panicked", step);
                }
            }
            QemuEvent::ShuttingDown { by_guest, reason } => {
                // QEMU also credits the guest with a power-off that we asked for.
                self.left_unasked = self.stop.is_none();
                self.children.shutting_down(by_guest, reason);
                if !by_guest {
                    // With the guest still writing, QEMU can hang in its exit.
                    self.children
                        .terminate_qemu(step.now + FLUSH_GRACE, FLUSH_GRACE);
                }
            }
        }
    }

    fn greeted(&mut self, version: (u32, u32, u32), step: &mut Step) {
        if self.phase != Phase::AwaitingGreeting {
            return;
        }
        self.qemu_version = version;
        self.phase = Phase::Preparing { recorded: false };
        if self.accelerator == Accelerator::Tcg {
            let spec = &self.wanted.booted;
            self.cpus.hazards = Hazards {
                removing: version.0 < 10,
                adding: spec.firmware.is_secure(),
                adds_left: Some(spec.cpus.maximum.saturating_sub(spec.cpus.current)),
            };
        }
        if self.children.qemu_is_up() {
            step.call(Call::RecordMachine);
        }
    }

    fn replied(&mut self, call: Call, result: Result<Answer, CallError>, step: &mut Step) {
        if !call.is_for_agent() && result != Err(CallError::Closed) {
            self.set_responsive(result != Err(CallError::Timeout), step);
        }
        match call {
            Call::RecordMachine => match result {
                Ok(Answer::MachineType(name)) => {
                    self.base.machine_type = name;
                    self.phase = Phase::Preparing { recorded: true };
                }
                Err(CallError::Refused(error)) => {
                    self.end_qemu(Err(Failure::host(error)), step);
                }
                Err(CallError::Timeout) if self.children.qemu_is_up() => {
                    step.call(Call::RecordMachine)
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
            Call::PowerButton => {}
            Call::QueryCpus => self.cpus.queried(result, step),
            Call::AddCpu { .. } | Call::RemoveCpu { .. } => {
                self.cpus.changed(&call, result, step.now)
            }
            Call::QueryBalloon => self.ram.queried(result, step),
            Call::SetBalloon(target) => self.ram.was_set(target, result, step.now),
            Call::SetPassword(password) => self.display.password_set(password, result, step),
            Call::ChangeMedium { drive, image } => self.media.changed(drive, image, result, step),
            Call::AgentOsInfo => self.guest_agent.answered(result, step),
            Call::AgentShutdown => {
                if let (Some(stop), Err(CallError::Refused(_))) = (&mut self.stop, result) {
                    stop.agent_failed(step.now);
                }
            }
        }
    }

    fn set_responsive(&mut self, responsive: bool, step: &mut Step) {
        match (
            std::mem::replace(&mut self.responsive, responsive),
            responsive,
        ) {
            (true, false) => step.error(super::view::HUNG),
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
                if end != ChildEnd::Code(0) {
                    self.swtpm_died(end, step);
                } else if self.talks_to_qemu() {
                    // QEMU ends swtpm as it exits, and we may see that first.
                    self.swtpm_end = Some(end);
                    step.call(Call::Ping);
                }
            }
            (Child::Swtpm, ChildEvent::Suspended) => {
                step.error("swtpm was suspended; the TPM hangs")
            }
            (Child::Swtpm, ChildEvent::Continued) => {}
        }
    }

    fn swtpm_died(&mut self, end: ChildEnd, step: &mut Step) {
        let how = end.describe(Child::Swtpm);
        if !self.execution.has_run() && self.forced.is_none() && end != ChildEnd::Code(0) {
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
