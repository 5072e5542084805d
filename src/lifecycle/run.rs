//! One run from its first check to its exit, which passes each event to the stage that it is in.

use super::event::{Action, Event, Outcome, Step, Time};
use super::preview::Baseline;
use super::start::{Start, Started};
use super::vm::{Phase, Setup, Vm};
use super::work::{Launch, Work};
use crate::api::status::{self, Ended, Level, SpiceStatus, Status, VncStatus};
use crate::api::{Change, Way};

enum Stage {
    Start(Box<Start>),
    Vm(Box<Vm>),
}

pub struct Lifecycle {
    setup: Setup,
    /// What is known before any work.
    first_status: Status,
    stage: Stage,
    /// A stop that one launch has taken in must keep another from following it.
    stop_asked: bool,
    ended: Option<Ended>,
}

impl Lifecycle {
    /// `status` has what only the process knows, such as its id. The first step is a [`Event::Tick`].
    pub fn new(setup: Setup, status: Status) -> Self {
        let spec = &setup.loaded.spec;
        let level = |desired, maximum| Level {
            desired,
            maximum,
            reason: Some("QEMU is starting".into()),
            ..Level::default()
        };
        let first_status = Status {
            name: spec.name.to_string(),
            responsive: true,
            on_termination: (setup.on_termination.unwrap_or(spec.on_termination).name()).into(),
            cpus: level(spec.cpus.current.into(), spec.cpus.maximum.into()),
            ram: level(
                spec.ram.current.unwrap_or(spec.ram.maximum).0,
                spec.ram.maximum.0,
            ),
            specs_applied: 1,
            ..status
        };
        Self {
            stage: Stage::Start(Box::new(Start::new(setup.stands_by))),
            setup,
            first_status,
            stop_asked: false,
            ended: None,
        }
    }

    pub fn step(&mut self, event: Event, now: Time) -> Vec<Action> {
        let mut step = Step {
            now,
            actions: Vec::new(),
        };
        self.stop_asked |= matches!(
            event,
            Event::Terminate | Event::Interrupt | Event::Change(Change::Stop { .. })
        );
        if let Some(outcome) = self.pass_on(event, &mut step) {
            self.ended = Some(match &outcome.result {
                Ok(why) => Ended {
                    code: 0,
                    reason: (*why).to_owned(),
                },
                Err(failure) => Ended {
                    code: failure.exit as u8,
                    reason: failure.message.clone(),
                },
            });
            step.act(Action::Begin(Work::Leave));
            step.act(Action::Finish(outcome));
        }
        step.actions
    }

    fn pass_on(&mut self, event: Event, step: &mut Step) -> Option<Outcome> {
        match &mut self.stage {
            Stage::Start(start) => match start.step(event, step)? {
                Started::Ended(outcome) => Some(outcome),
                Started::Launched(mut launch) => {
                    if let Some(loaded) = launch.reread.take() {
                        self.setup.loaded = loaded;
                    }
                    let jobs = start.jobs();
                    let status = self.launch_status(&launch);
                    let vm = Vm::new(self.setup.clone(), *launch, status, jobs, step.now);
                    self.enter(Stage::Vm(Box::new(vm)), step)
                }
            },
            Stage::Vm(vm) => {
                vm.take_in(event, step);
                let outcome = vm.advance(step)?;
                if let Some(arrival) = &vm.arrival {
                    let failure = outcome.result.clone().err();
                    let Some(failure) = failure.filter(|_| arrival.leaves_a_standby()) else {
                        return Some(outcome);
                    };
                    let start = Start::stand_back(failure.message, step);
                    return self.enter(Stage::Start(Box::new(start)), step);
                }
                let is_recorded = vm.wanted.running.board.machine_type.is_none();
                let was_refused =
                    vm.phase != Phase::Started && vm.last_words.blame_the_machine_type();
                let Some(dropped) = (vm.wanted.running.record.machine_type.take())
                    .filter(|_| is_recorded && was_refused && outcome.result.is_err())
                else {
                    return Some(outcome);
                };
                self.enter(
                    Stage::Start(Box::new(Start::again((dropped, outcome)))),
                    step,
                )
            }
        }
    }

    fn enter(&mut self, stage: Stage, step: &mut Step) -> Option<Outcome> {
        self.stage = stage;
        let first = self.stop_asked.then_some(Event::Terminate);
        self.pass_on(first.unwrap_or(Event::Tick), step)
    }

    fn launch_status(&self, launch: &Launch) -> Status {
        let (incoming, host) = (launch.incoming.as_ref(), &launch.host);
        let spec = incoming.map_or(&self.setup.loaded.spec, |it| &it.spec);
        let spice = spec.display.spice.as_ref().zip(host.spice_port);
        Status {
            accelerator: host.accelerator.name().to_owned(),
            uuid: host.uuid.map(|uuid| uuid.to_string()).unwrap_or_default(),
            hardware_revision: Some(launch.machine.record.revision().number),
            started: match incoming.map(|it| it.way) {
                None => status::Started::Cold,
                Some(_) if self.setup.is_ephemeral => status::Started::Forked,
                Some(Way::Save) => status::Started::Resumed,
                Some(Way::Handover) => status::Started::TakenOver,
            },
            machine_type: incoming.map_or("", |it| it.machine.machine_type()).into(),
            pids: launch.pids,
            warnings: launch.warnings.clone(),
            spice: spice.map(|(spice, port)| SpiceStatus {
                address: spice.address.map_or("0.0.0.0".into(), |it| it.to_string()),
                port,
                tls: spice.tls.is_some(),
                ..SpiceStatus::default()
            }),
            vnc: (spec.display.vnc.as_ref().zip(host.vnc_port)).map(|(vnc, port)| VncStatus {
                address: vnc.address.to_string(),
                port,
            }),
            ..self.first_status.clone()
        }
    }

    /// When [`Event::Tick`] is due, if no other event comes first.
    pub fn next_tick(&self) -> Option<Time> {
        match &self.stage {
            Stage::Start(start) => start.next_tick(),
            Stage::Vm(vm) => Some(vm.next_tick()),
        }
    }

    pub fn baseline(&self) -> Option<Baseline> {
        match &self.stage {
            Stage::Start(_) => None,
            Stage::Vm(vm) => Some(vm.wanted.baseline()),
        }
    }

    pub fn status(&self) -> Status {
        let status = match &self.stage {
            Stage::Start(start) => {
                let mut status = self.first_status.clone();
                start.describe(&mut status);
                status
            }
            Stage::Vm(vm) => vm.status(),
        };
        Status {
            ended: self.ended.clone(),
            ..status
        }
    }
}
