use std::collections::VecDeque;
use std::time::Duration;

use super::bus::Bus;
use crate::api::status::Status;
use crate::api::{AilmentKind, Change, Failure};
use crate::lifecycle::event::{CpuSlot, Time};
use crate::lifecycle::*;
use crate::machine::facts::Accelerator;
use crate::machine::ram_sizes::{self, Shares};
use crate::machine::record::Record;
use crate::machine::{self, Machine};
use crate::spec::{self, Bytes, Loaded, Location, SpecErrors};

pub const MIB: u64 = 1 << 20;

/// `vm` and `rest` are the fields of `spec.vm` and the others of `spec`, in flow style.
pub fn manifest(vm: &str, rest: &str) -> Result<Loaded, SpecErrors> {
    spec::from_text(&format!(
        "{{apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, metadata: {{name: a}},
          spec: {{vm: {{maximumRam: 1Gi, {vm}}}, {rest}}}}}"
    ))
}

#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Served,
    Refused,
    /// QEMU does it, but the reply comes too late.
    Late,
    Lost,
}

pub struct World {
    pub lifecycle: Lifecycle,
    pub now: Time,
    pub history: Vec<(Time, Action)>,
    pub outcome: Option<Outcome>,
    pub calls: VecDeque<Call>,
    pub events: VecDeque<Event>,
    /// What the lifecycle has begun, and the host has not done yet.
    pub work: VecDeque<Work>,
    pub bus: Bus,
    pub occupant: Option<Occupant>,
    /// The host's storage, which work needs.
    pub storage_hangs: bool,
    pub storage_is_full: bool,
    /// How many files the lifecycle waits to hear of.
    unseen_files: usize,
    pub data_is_gone: bool,
    /// The first disk holds a request, and has completed so many.
    pub disk_hangs: bool,
    pub completed: u64,
    pub has_agent: bool,
    pub is_frozen: bool,
    launch: Launch,

    pub cpus: Vec<bool>,
    asked_to_release: Option<usize>,
    pub balloon_target: Bytes,
    pub ram: Bytes,
    /// What the guest's driver last told QEMU.
    reported_ram: Bytes,
    boot_ram: Bytes,
    requested_ram: Bytes,
    pub plugged_ram: Bytes,
    pub run_state: &'static str,
    pub medium: Option<Location>,
    pub tray_locked: bool,
    pub password: Option<String>,
    /// Whether the guest releases CPUs and moves the balloon.
    pub cooperates: bool,
    pub hears_button: bool,
    pub in_firmware: bool,
    /// A QEMU that hangs serves no call and ignores SIGTERM.
    pub hangs: bool,
    exited: bool,
}

impl World {
    /// QEMU has been started, and its greeting is on the way.
    pub fn launch(loaded: Loaded, accelerator: Accelerator, paused: bool) -> Self {
        let mut world = Self::new(loaded, accelerator, paused);
        while !world.work.is_empty() {
            world.do_work();
        }
        world
    }

    pub fn new(loaded: Loaded, accelerator: Accelerator, paused: bool) -> Self {
        let spec = loaded.spec.clone();
        let (host, mut record) = (machine::tests::host(&spec, accelerator), Record::new(2));
        record.machine_type = Some("pc-q35-7.0".into());
        let mut launch = Launch {
            machine: Machine::new(&spec, &host, &mut record).unwrap(),
            host,
            warnings: Vec::new(),
            kept: vec![Kept::OpenData("/data/runner.lock".into())],
            pids: Default::default(),
            reread: None,
            incoming: None,
        };
        launch.host.spice_port = Some(5900);
        for device in &launch.machine.devices {
            let size = device.disk().and_then(|it| it.size);
            if let (Some(facts), Some(size)) = (launch.host.disks.get_mut(&device.id), size) {
                facts.size = size.0;
            }
        }
        launch.pids.swtpm = spec.use_tpm.then_some(2);
        let setup = Setup {
            loaded,
            paused,
            is_ephemeral: false,
            writes_past_overlays: false,
            stands_by: false,
            on_termination: None,
        };
        let boot_ram = ram_sizes::bounds(&spec).boot;
        let mut world = Self {
            lifecycle: Lifecycle::new(setup, Status::default()),
            work: VecDeque::new(),
            bus: Bus::new(&launch.machine),
            occupant: None,
            storage_hangs: false,
            storage_is_full: false,
            unseen_files: 0,
            data_is_gone: false,
            disk_hangs: false,
            completed: 0,
            has_agent: false,
            is_frozen: false,
            launch,
            now: Time::ZERO,
            history: Vec::new(),
            outcome: None,
            calls: VecDeque::new(),
            events: VecDeque::new(),
            cpus: (0..spec.cpus.maximum)
                .map(|index| index < spec.cpus.current)
                .collect(),
            asked_to_release: None,
            balloon_target: boot_ram,
            ram: boot_ram,
            reported_ram: boot_ram,
            boot_ram,
            requested_ram: Bytes(0),
            plugged_ram: Bytes(0),
            run_state: "prelaunch",
            medium: spec.cdroms.first().and_then(|cdrom| cdrom.image.clone()),
            tray_locked: false,
            password: None,
            cooperates: true,
            hears_button: true,
            in_firmware: false,
            hangs: false,
            exited: false,
        };
        world.feed(Event::Tick);
        world
    }

    pub fn do_work(&mut self) {
        let result = match self.work.pop_front().unwrap() {
            Work::Claim => Ok(match self.occupant.clone() {
                Some(occupant) => Done::Occupied(occupant),
                None => Done::Claimed((0..self.launch.machine.disks().len()).collect()),
            }),
            Work::Launch(_) => {
                self.exited = false;
                self.emit(QemuEvent::Greeted { version: (7, 2, 0) });
                Ok(Done::Launched(Box::new(self.launch.clone())))
            }
            Work::Settle | Work::Record(_) if self.storage_is_full => Err(Failure::host("no room")),
            Work::Store(_) if self.storage_is_full => Ok(Done::Stored(Some("no room".into()))),
            Work::Store(record) => {
                self.bus.record = *record;
                Ok(Done::Stored(None))
            }
            Work::Record(_) => Ok(Done::Recorded),
            Work::ListMachineTypes => Ok(Done::MachineTypes("pc-q35-8.0".into())),
            _ => Ok(Done::Nothing),
        };
        self.feed(Event::Done(result));
    }

    pub fn run_errand(&mut self, fate: Fate) {
        let Some((device, errand)) = self.bus.errands.pop_front() else {
            return;
        };
        let result = match fate {
            Fate::Served => self.bus.serve(&device, &errand),
            _ => Err(self.bus.fail(&device, &errand, matches!(fate, Fate::Late))),
        };
        self.feed(Event::Errand(device.id, result));
    }

    pub fn eject(&mut self, device: &machine::DeviceId) {
        if let Some(id) = self.bus.eject(device) {
            self.emit(QemuEvent::DeviceDeleted(id));
        }
    }

    pub fn see_files(&mut self) {
        if self.storage_hangs {
            return;
        }
        for _ in 0..std::mem::take(&mut self.unseen_files) {
            self.feed(Event::File(match self.data_is_gone {
                true => Sighting::Gone,
                false => Sighting::There(1, 1),
            }));
        }
    }

    pub fn ailments(&self) -> Vec<AilmentKind> {
        self.status().ailments.iter().map(|it| it.kind).collect()
    }

    pub fn ask(&mut self, change: Change) {
        self.feed(Event::Change(change));
    }

    fn next_tick(&self) -> Time {
        self.lifecycle.next_tick().unwrap_or(Time::MAX)
    }

    pub fn running(vm: &str) -> Self {
        let mut world = Self::launch(manifest(vm, "").unwrap(), Accelerator::Kvm, false);
        world.pass(0);
        world
    }

    pub fn feed(&mut self, event: Event) {
        if self.outcome.is_some() {
            return;
        }
        for action in self.lifecycle.step(event, self.now) {
            match &action {
                Action::Call(call) => self.calls.push_back(call.clone()),
                Action::Terminate(Child::Qemu) if !self.hangs => {
                    self.shut_down(false, "host-signal")
                }
                Action::Kill(Child::Qemu) => self.exit(ChildEnd::Signal("SIGKILL")),
                Action::Begin(Work::Leave) => {}
                Action::Begin(work) => self.work.push_back(work.clone()),
                Action::Errand(it) => self.bus.begin(it.0.clone(), it.1.clone()),
                Action::LetGo(id) => self.bus.let_go(id),
                Action::Reread => self.events.push_back(Event::Reread),
                Action::LookAtFiles(paths) => self.unseen_files += paths.len(),
                Action::Finish(outcome) => self.outcome = Some(outcome.clone()),
                _ => {}
            }
            self.history.push((self.now, action));
        }
        let next = self.next_tick();
        assert!(
            self.outcome.is_some() || next > self.now,
            "the runner would spin at {next:?}"
        );
    }

    pub fn edit(&mut self, vm: &str) {
        self.feed(Event::Spec(Box::new(manifest(vm, ""))));
    }

    pub fn emit(&mut self, event: QemuEvent) {
        if !self.exited {
            self.events.push_back(Event::Qemu(event));
        }
    }

    pub fn shut_down(&mut self, by_guest: bool, reason: &str) {
        self.emit(QemuEvent::ShuttingDown {
            by_guest,
            reason: reason.into(),
        });
        self.exit(ChildEnd::Code(0));
    }

    pub fn exit(&mut self, end: ChildEnd) {
        if !self.exited {
            self.emit(QemuEvent::Closed);
            self.exited = true;
            self.events.extend(vec![Event::Drained; 3]);
            // The exits overtake QEMU's last events, as they can on a real host.
            self.events
                .push_front(Event::Child(Child::Qemu, ChildEvent::Ended(end)));
            self.events.push_front(Event::Child(
                Child::Swtpm,
                ChildEvent::Ended(ChildEnd::Code(0)),
            ));
        }
    }

    pub fn set_run_state(&mut self, state: &'static str) {
        self.run_state = state;
        self.emit(match state {
            "running" => QemuEvent::Resumed,
            _ => QemuEvent::Stopped,
        });
    }

    pub fn guest_acts(&mut self) {
        if !self.cooperates || self.run_state != "running" {
            return;
        }
        if let Some(index) = self.asked_to_release.take() {
            self.cpus[index] = false;
            self.emit(QemuEvent::CpusChanged);
        }
        for device in std::mem::take(&mut self.bus.asked_to_leave) {
            self.eject(&device);
        }
        if std::mem::replace(&mut self.plugged_ram, self.requested_ram) != self.plugged_ram {
            self.emit(QemuEvent::PluggedRamChanged);
        }
        if std::mem::replace(&mut self.ram, self.balloon_target) != self.ram {
            self.reported_ram = self.ram;
            for size in [Bytes(self.ram.0 - MIB), self.ram] {
                self.emit(QemuEvent::BalloonChanged(size));
            }
        }
    }

    pub fn answer(&mut self, fate: Fate) {
        let Some(call) = self.calls.pop_front() else {
            return;
        };
        let result = match fate {
            _ if self.exited => Err(CallError::Closed),
            _ if self.hangs => Err(CallError::Timeout),
            Fate::Served => self.serve(&call),
            Fate::Refused => Err(CallError::Refused("no".into())),
            Fate::Late => self.serve(&call).and(Err(CallError::Timeout)),
            Fate::Lost => Err(CallError::Timeout),
        };
        self.feed(Event::Reply(call, result));
    }

    fn serve(&mut self, call: &Call) -> Result<Answer, CallError> {
        match call {
            Call::QueryMachineType => return Ok(Answer::MachineType("pc-q35-7.2".into())),
            Call::Ping | Call::QueryRunState => return Ok(Answer::RunState(self.run_state.into())),
            Call::QueryRam { can_plug } => {
                let (boot, plugged) = (self.reported_ram, can_plug.then_some(self.plugged_ram));
                return Ok(Answer::Ram(Shares { boot, plugged }));
            }
            Call::QueryCpus => {
                let slot = |(index, present): (usize, &bool)| CpuSlot {
                    driver: "cpu".into(),
                    props: [("core-id".to_owned(), index.into())].into_iter().collect(),
                    path: present.then(|| index.to_string()),
                };
                return Ok(Answer::Cpus(
                    self.cpus.iter().enumerate().rev().map(slot).collect(),
                ));
            }
            Call::QueryDiscs => {
                let disc = self.medium.iter().map(|image| Disc {
                    drive: machine::cdrom::id(0),
                    file: image.to_string(),
                });
                return Ok(Answer::Discs(disc.collect()));
            }
            Call::QueryDiskQueues(disks) => {
                let busy = self.disk_hangs.then(|| BusyQueue {
                    node: disks[0].node.clone(),
                    index: 0,
                    completed: self.completed,
                });
                return Ok(Answer::BusyQueues(busy.into_iter().collect()));
            }
            Call::AgentOsInfo | Call::AgentSetTime if self.has_agent => {}
            Call::AgentOsInfo | Call::AgentSetTime | Call::AgentShutdown => {
                return Err(CallError::Timeout);
            }
            Call::AgentFreeze | Call::AgentThaw
                if !self.has_agent || self.run_state != "running" =>
            {
                return Err(CallError::Timeout);
            }
            Call::AgentFreeze | Call::AgentThaw => self.is_frozen = *call == Call::AgentFreeze,
            Call::Continue => self.set_run_state("running"),
            Call::Pause if self.run_state == "running" => self.set_run_state("paused"),
            Call::Reset => {
                self.asked_to_release = None;
                self.is_frozen = false;
                self.ram = self.boot_ram;
                if self.run_state != "running" {
                    self.run_state = "prelaunch";
                }
                self.emit(QemuEvent::Reset { by_guest: false });
            }
            Call::PowerButton if self.hears_button && self.run_state == "running" => {
                self.shut_down(true, "guest-shutdown")
            }
            Call::Pause | Call::PowerButton | Call::Announce | Call::Replug(_) => {}
            Call::AddCpu {
                waits_for_os: true, ..
            } if self.in_firmware => return Ok(Answer::NotYet),
            Call::AddCpu { slot, .. } => {
                let index = usize::try_from(slot.props["core-id"].as_u64().unwrap()).unwrap();
                if std::mem::replace(&mut self.cpus[index], true) {
                    return Err(CallError::Refused("the slot is in use".into()));
                }
            }
            Call::RemoveCpu { path } => {
                assert_ne!(path, "0", "the boot CPU cannot go");
                self.asked_to_release = path.parse().ok();
            }
            Call::SetRam(target) => {
                self.balloon_target = target.boot;
                self.requested_ram = target.plugged.unwrap_or(Bytes(0));
            }
            Call::SetPassword(password) => self.password = Some(password.secret.expose().clone()),
            Call::ChangeMedium { .. } if self.tray_locked => {
                return Err(CallError::Refused("Device 'cd0' is locked".into()));
            }
            Call::ChangeMedium { image, .. } => self.medium = image.clone(),
        }
        Ok(Answer::Done)
    }

    /// Moves the clock, and gives the ticks on the way.
    pub fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.outcome.is_none() && self.next_tick() <= end {
            self.now = self.now.max(self.next_tick());
            self.feed(Event::Tick);
        }
        self.now = end;
    }

    /// Lets time pass with every event delivered and every call served at once.
    pub fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        for _ in 0..100_000 {
            self.guest_acts();
            if self.outcome.is_some() {
                return;
            } else if let Some(event) = self.events.pop_front() {
                self.feed(event);
            } else if !self.work.is_empty() && !self.storage_hangs {
                self.do_work();
            } else if self.unseen_files > 0 && !self.storage_hangs {
                self.see_files();
            } else if !self.bus.errands.is_empty() {
                self.run_errand(Fate::Served);
            } else if !self.calls.is_empty() {
                self.answer(Fate::Served);
            } else if self.now < end {
                self.wait(self.next_tick().min(end) - self.now);
            } else {
                return;
            }
        }
        panic!("the runner never comes to rest");
    }

    /// The seconds at which such an action was taken.
    pub fn times(&self, matches: impl Fn(&Action) -> bool) -> Vec<u64> {
        self.history
            .iter()
            .filter(|(_, action)| matches(action))
            .map(|(at, _)| at.as_secs())
            .collect()
    }

    pub fn times_of(&self, action: Action) -> Vec<u64> {
        self.times(|other| *other == action)
    }

    pub fn status(&self) -> Status {
        self.lifecycle.status()
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.iter().filter(|present| **present).count()
    }

    pub fn exit_code(&self) -> u8 {
        self.outcome
            .as_ref()
            .expect("the run has not ended")
            .result
            .as_ref()
            .map_or_else(|f| f.exit as u8, |_| 0)
    }

    pub fn failure(&self) -> String {
        self.outcome.clone().unwrap().result.unwrap_err().message
    }
}
