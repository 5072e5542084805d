//! The only loop. It feeds events to the lifecycle and carries out its actions, and decides
//! nothing. No reply is awaited in it, so a stuck QEMU cannot delay a signal.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGTERM, Signal as UnixSignal};
use nix::unistd::Pid;

use super::launch::{Launched, Process};
use super::prepare::Prepared;
use super::{Supervisor, diagnosis};
use crate::control::access::Machine;
use crate::host::alarm::Alarm;
use crate::host::backstop::Backstop;
use crate::host::process;
use crate::host::signals::Signal;
use crate::host::spec_file::Follower;
use crate::host::survey::Verdict;
use crate::lifecycle::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, Event, Lifecycle, Outcome,
    QemuEvent, Request, Setup,
};
use crate::log;
use crate::report::status::{SpiceStatus, State, Status};

impl Supervisor {
    /// Also returns the last lines of QEMU and swtpm, if the run failed.
    pub(super) async fn serve(
        &mut self,
        mut launched: Launched,
        prepared: &Prepared,
    ) -> (Outcome, Vec<String>) {
        let setup = Setup {
            loaded: self.run.loaded.clone(),
            accelerator: prepared.survey.facts.accelerator,
            paused: self.run.paused,
            ends_on_panic: self.held.scratch.is_some(),
            status: self.launch_status(&launched, prepared),
        };
        let mut lifecycle = Lifecycle::new(setup, self.started.elapsed());
        self.board.post(lifecycle.status());
        self.machine
            .send_replace(Some(Arc::clone(&launched.machine)));
        let mut follower = Follower::new(&self.run.config, self.run.loaded.clone());
        let mut calls = FuturesUnordered::new();
        let mut alarm = Alarm::new();
        let mut _backstop = None;
        let mut in_heartbeat = false;
        let mut was_starting = true;

        let mut outcome = 'run: loop {
            let mut responder = None;
            let events = tokio::select! {
                biased;
                signal = self.signals.next() => match signal {
                    Signal::Terminate => vec![Event::Terminate],
                    Signal::Interrupt => vec![Event::Interrupt],
                    Signal::Child => reap(&mut launched.processes),
                    Signal::Hangup => {
                        follower.reread_now();
                        continue;
                    }
                },
                Some((request, sender)) = self.requests.recv() => {
                    responder = Some(sender);
                    vec![Event::Request(request)]
                }
                // Before replies, so that they are seen in the order in which QEMU sent them.
                Some(event) = launched.events.recv() => vec![event],
                Some((call, result)) = calls.next() => vec![self.complete(call, result, prepared)],
                result = follower.changed() => vec![Event::Spec(Box::new(result))],
                () = alarm.sleep_until(self.started + lifecycle.next_tick()) => vec![Event::Tick],
            };
            for event in events {
                self.stop_asked |= matches!(
                    event,
                    Event::Terminate | Event::Interrupt | Event::Request(Request::Stop { .. })
                );
                if matches!(event, Event::Qemu(QemuEvent::ShuttingDown { .. })) {
                    follower.close();
                }
                for action in lifecycle.step(event, self.started.elapsed()) {
                    match action {
                        Action::Call(call) => {
                            calls.push(perform(Arc::clone(&launched.machine), call))
                        }
                        Action::TellVmopAgent(line) => launched.vmop_agent.tell(line),
                        Action::Terminate(child) => {
                            signal(&launched.processes, child, &[SIGTERM, SIGCONT])
                        }
                        Action::Kill(child) => signal(&launched.processes, child, &[SIGKILL]),
                        Action::StartBackstop => _backstop = start_backstop(&launched.processes),
                        Action::RereadSpec => {
                            follower.reread_soon();
                            in_heartbeat = true;
                        }
                        Action::Respond(response) => {
                            drop(responder.take().map(|sender| sender.send(response)))
                        }
                        Action::Log(level, message) => log::write(level, &message),
                        Action::Finish(outcome) => break 'run outcome,
                    }
                }
            }
            let status = lifecycle.status();
            if was_starting && matches!(status.state, State::Running | State::Paused) {
                was_starting = false;
                announce_ports(&status);
            }
            self.board.post(status);
            log::report_dropped_lines();
            if calls.is_empty() && std::mem::take(&mut in_heartbeat) {
                self.pages.release();
            }
        };

        let _ = tokio::time::timeout(Duration::from_secs(1), launched.serial).await;
        let mut last_lines = Vec::new();
        for process in launched.processes {
            last_lines.extend(process.output.last_lines().await);
        }
        outcome.result = outcome
            .result
            .map_err(|failure| diagnosis::explain(failure, &last_lines, was_starting));
        (outcome, last_lines)
    }

    /// Does the part of a call that is not QEMU's.
    fn complete(
        &self,
        call: Call,
        mut result: Result<Answer, CallError>,
        prepared: &Prepared,
    ) -> Event {
        if let Ok(Answer::MachineType(name)) = &result {
            let mut record = prepared.survey.record.clone();
            record.machine_type = Some(name.clone());
            if prepared.survey.stored.record.as_ref() != Some(&record)
                && let Err(failure) = prepared.data_dir.write_record(&record)
            {
                result = Err(CallError::Refused(failure.message));
            }
            // QEMU has opened its disks by now.
            self.held
                .scratch
                .iter()
                .for_each(|scratch| scratch.unlink_disks());
        }
        Event::Reply(call, result)
    }

    fn launch_status(&self, launched: &Launched, prepared: &Prepared) -> Status {
        let facts = &prepared.survey.facts;
        let mut status = self.access.status();
        let pid =
            |child| pid_of(&launched.processes, child).map(|pid| pid.as_raw().cast_unsigned());
        (status.pids.qemu, status.pids.swtpm) = (pid(Child::Qemu), pid(Child::Swtpm));
        status.accelerator = facts.accelerator.name().to_owned();
        status.uuid = prepared.uuid.to_string();
        status.warnings = prepared
            .survey
            .findings
            .texts(Verdict::Warning)
            .cloned()
            .collect();
        status.forwards = facts
            .networks
            .iter()
            .flat_map(|network| network.forwards.clone())
            .collect();
        let spice = self
            .run
            .loaded
            .spec
            .display
            .spice
            .as_ref()
            .zip(facts.spice_port);
        status.spice = spice.map(|(spice, port)| SpiceStatus {
            address: spice
                .address
                .map_or("0.0.0.0".into(), |address| address.to_string()),
            port,
            ..SpiceStatus::default()
        });
        status
    }
}

async fn perform(machine: Arc<Machine>, call: Call) -> (Call, Result<Answer, CallError>) {
    let result = match &call {
        Call::AgentOsInfo => machine.agent.os_info().await,
        Call::AgentShutdown => machine.agent.shutdown().await,
        call => machine.qmp.perform(call).await,
    };
    (call, result)
}

fn reap(processes: &mut [Process]) -> Vec<Event> {
    let changes = process::reap();
    let mut events = Vec::new();
    for process in processes {
        let Some(pid) = process.pid else { continue };
        let mut own: Vec<_> = changes
            .iter()
            .filter(|(other, _)| *other == pid)
            .map(|(_, event)| *event)
            .collect();
        if matches!(own.last(), Some(ChildEvent::Ended(_))) {
            process.pid = None;
        } else if process::is_gone(pid) {
            process.pid = None;
            own.push(ChildEvent::Ended(ChildEnd::Signal("a real-time signal")));
        }
        events.extend(
            own.into_iter()
                .map(|event| Event::Child(process.child, event)),
        );
    }
    events
}

fn pid_of(processes: &[Process], child: Child) -> Option<Pid> {
    processes.iter().find(|process| process.child == child)?.pid
}

fn signal(processes: &[Process], child: Child, signals: &[UnixSignal]) {
    if let Some(pid) = pid_of(processes, child) {
        signals
            .iter()
            .for_each(|signal| process::signal(pid, *signal));
    }
}

fn start_backstop(processes: &[Process]) -> Option<Backstop> {
    Backstop::start(pid_of(processes, Child::Qemu)?).unwrap_or_else(|error| {
        tracing::warn!(
            "if this runner is killed, its QEMU may hang until the next start ({error}); \
             QEMU 8.0.4 and later do not"
        );
        None
    })
}

fn announce_ports(status: &Status) {
    if let Some(spice) = &status.spice {
        tracing::info!("display: {}", spice.url());
    }
    for forward in &status.forwards {
        let address = SocketAddr::new(forward.address.into(), forward.host_port);
        tracing::info!(
            "forwarding {} {address} to guest port {}",
            forward.protocol,
            forward.guest_port
        );
    }
}
