use std::collections::VecDeque;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::world::{Fate, World};
use crate::api::Change;
use crate::api::snapshot::{Order, Task};
use crate::lifecycle::*;
use crate::machine::disk::WRITE_PATIENCE_SECONDS;
use crate::machine::ports;

/// The world, with QEMU's part in a snapshot.
struct Studio {
    world: World,
    /// How much of the world's history has been acted on.
    seen: usize,
    /// Those for QEMU, and those for the host.
    lanes: [VecDeque<Chore>; 2],
    has_nodes: bool,
    is_cut: bool,
    target_hangs: bool,
    was_frozen_when_fixed: bool,
}

impl Studio {
    fn new() -> Self {
        let mut world = World::running("disks: [{file: a.raw}, {cdrom: {image: /a.iso}}]");
        (world.has_agent, world.hears_button) = (true, false);
        world.emit(QemuEvent::Port {
            id: ports::GUEST_AGENT.into(),
            open: true,
        });
        world.pass(1);
        Self {
            seen: 0,
            world,
            lanes: Default::default(),
            has_nodes: false,
            is_cut: false,
            target_hangs: false,
            was_frozen_when_fixed: false,
        }
    }

    fn order(&mut self, with_memory: bool) {
        let tasks = vec![Task {
            node: "disk0".into(),
            ..Task::default()
        }];
        self.world.feed(Event::Snapshot(Order {
            id: 1,
            with_memory,
            tasks,
        }));
    }

    fn catch_up(&mut self) {
        for (_, action) in &self.world.history[self.seen..] {
            match action {
                Action::Chore(chore) => {
                    self.lanes[usize::from(!chore.is_for_qemu())].push_back(chore.clone())
                }
                Action::CutStream => self.is_cut = true,
                Action::AcceptSnapshot => self.is_cut = false,
                Action::DeliverSnapshot(Ok(taken)) => {
                    assert!(self.was_frozen_when_fixed || !taken.is_frozen)
                }
                _ => {}
            }
        }
        self.seen = self.world.history.len();
    }

    /// Returns whether there was one. QEMU has worked through all earlier commands by then.
    fn do_chore(&mut self, lane: usize, fate: Fate) -> bool {
        self.catch_up();
        while lane == 0 && self.world.calls.iter().any(|it| !it.is_for_agent()) {
            self.world.answer(Fate::Served);
        }
        let Some(chore) = self.lanes[lane].pop_front() else {
            return false;
        };
        let reply = matches!(fate, Fate::Served | Fate::Late).then(|| self.serve(&chore));
        while let Some(event) = self.world.events.pop_front() {
            self.world.feed(event);
        }
        let reply = reply.filter(|_| matches!(fate, Fate::Served));
        self.world
            .feed(Event::Chore(chore, reply.ok_or("no".into())));
        true
    }

    fn serve(&mut self, chore: &Chore) -> Reply {
        let world = &mut self.world;
        match chore {
            Chore::Prepare(_) => self.has_nodes = true,
            Chore::Inspect => return Reply::Particulars(Default::default()),
            Chore::Stop if world.run_state == "running" => {
                self.was_frozen_when_fixed = world.is_frozen;
                world.set_run_state("paused");
            }
            Chore::QueryStream if self.target_hangs => {
                return Reply::Stream(Stream::Flowing { done: 1, total: 2 });
            }
            Chore::QueryStream => return Reply::Stream(Stream::Whole),
            Chore::ReadIdentity => return Reply::Taken(Box::default()),
            Chore::Release | Chore::TakeBack { is_paused: false }
                if world.run_state == "paused" =>
            {
                world.set_run_state("running");
            }
            Chore::QueryCopies { watched, .. } => {
                let stuck = BusyQueue {
                    node: "disk0".into(),
                    index: 0,
                    completed: 0,
                };
                let busy =
                    Vec::from_iter((world.disk_hangs && !watched.is_empty()).then_some(stuck));
                return Reply::Copies(Copies {
                    are_whole: !self.target_hangs,
                    busy,
                    ..Copies::default()
                });
            }
            Chore::Clear { .. } => {
                assert!(self.is_cut, "QEMU would wait for a target that hangs");
                self.has_nodes = false;
            }
            _ => {}
        }
        Reply::Done
    }

    fn pass(&mut self, seconds: u32) {
        for _ in 0..seconds * 10 {
            self.world.pass(0);
            while self.do_chore(0, Fate::Served) || self.do_chore(1, Fate::Served) {
                self.world.pass(0);
            }
            self.world.wait(Duration::from_millis(100));
        }
    }

    fn deliveries(&self) -> Vec<u64> {
        self.world
            .times(|it| matches!(it, Action::DeliverSnapshot(_)))
    }
}

#[test]
fn the_guest_is_frozen_at_the_instant_and_its_clock_is_left_alone() {
    let mut studio = Studio::new();
    studio.order(false);
    studio.pass(2);
    let is_frozen =
        |it: &Action| matches!(it, Action::DeliverSnapshot(Ok(taken)) if taken.is_frozen);
    assert_eq!(studio.world.times(is_frozen).len(), 1);
    assert_eq!(
        studio.world.times_of(Action::Call(Call::AgentSetTime)),
        [0; 0]
    );
}

#[test]
fn a_target_that_hangs_is_cut_off_soon_only_if_the_guest_waits_for_it() {
    for (with_memory, guest_waits, seconds) in [
        (false, true, 5..=7),
        (false, false, 64..=67),
        (true, false, 8..=10),
    ] {
        let mut studio = Studio::new();
        (studio.target_hangs, studio.world.disk_hangs) = (true, guest_waits);
        studio.order(with_memory);
        studio.pass(70);
        let cuts = studio.world.times_of(Action::CutStream);
        assert!(seconds.contains(&cuts[0]), "{cuts:?}");
        assert_eq!(
            (studio.world.run_state, studio.has_nodes),
            ("running", false)
        );
    }
}

#[test]
fn a_target_that_holds_up_qemu_is_cut_off_before_a_write_gives_up_on_it() {
    let is_release: fn(&Chore) -> bool = |it| matches!(it, Chore::Release);
    for is_stuck in [is_release, |it| matches!(it, Chore::BeginCopies(_))] {
        let mut studio = Studio::new();
        studio.order(false);
        while !studio.lanes[0].front().is_some_and(is_stuck) {
            studio.world.pass(0);
            assert!(studio.do_chore(1, Fate::Served) || studio.do_chore(0, Fate::Served));
            studio.world.pass(0);
            studio.catch_up();
        }
        studio
            .world
            .wait(Duration::from_secs(WRITE_PATIENCE_SECONDS) * 9 / 10);
        studio.catch_up();
        assert!(studio.is_cut);
        studio.pass(2);
        assert_eq!(
            (studio.world.run_state, studio.has_nodes),
            ("running", false)
        );
    }
}

#[test]
fn a_disc_is_changed_only_after_the_copies() {
    let mut studio = Studio::new();
    studio.target_hangs = true;
    studio.order(false);
    studio.pass(2);
    studio
        .world
        .edit("disks: [{file: a.raw}, {cdrom: {image: ''}}]");
    studio.pass(10);
    assert!(studio.world.medium.is_some());
    studio.target_hangs = false;
    studio.pass(2);
    assert_eq!(studio.world.medium, None);
}

#[test]
fn a_stop_thaws_before_it_asks_the_agent() {
    let mut studio = Studio::new();
    studio.order(false);
    studio.do_chore(1, Fate::Served);
    studio.do_chore(0, Fate::Served);
    studio.world.feed(Event::Terminate);
    let calls = Vec::from_iter(
        studio
            .world
            .calls
            .iter()
            .filter(|it| it.is_for_agent())
            .cloned(),
    );
    assert_eq!(
        calls,
        [Call::AgentFreeze, Call::AgentThaw, Call::AgentShutdown]
    );
}

#[derive(Clone, Debug)]
enum Happening {
    Order(bool),
    Chore(usize, Fate),
    Answer(Fate),
    Ask(Change),
    TargetHangs(bool),
    Wait(u64),
}

fn happening() -> impl Strategy<Value = Happening> {
    let fate =
        |bad: Vec<Fate>| prop_oneof![6 => Just(Fate::Served), 1 => prop::sample::select(bad)];
    let changes = vec![
        Change::DropSnapshot(1),
        Change::Pause,
        Change::Resume,
        Change::Resume,
        Change::Reset,
    ];
    prop_oneof![
        3 => any::<bool>().prop_map(Happening::Order),
        12 => (0..2usize, fate(vec![Fate::Refused, Fate::Late])).prop_map(|(lane, fate)| Happening::Chore(lane, fate)),
        5 => fate(vec![Fate::Late, Fate::Lost]).prop_map(Happening::Answer),
        1 => prop::sample::select(changes).prop_map(Happening::Ask),
        1 => any::<bool>().prop_map(Happening::TargetHangs),
        3 => prop_oneof![5 => 0..300u64, 1 => 0..9000u64].prop_map(Happening::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_happens_the_guest_ends_up_running_and_thawed(happenings in prop::collection::vec(happening(), 0..150)) {
        let mut studio = Studio::new();
        for happening in happenings {
            match happening {
                Happening::Order(with_memory) => studio.order(with_memory),
                Happening::Chore(lane, fate) => _ = studio.do_chore(lane, fate),
                Happening::Answer(fate) => studio.world.answer(fate),
                Happening::Ask(change) => studio.world.ask(change),
                Happening::TargetHangs(hangs) => studio.target_hangs = hangs,
                Happening::Wait(millis) => studio.world.wait(Duration::from_millis(millis)),
            }
        }
        studio.target_hangs = false;
        let is_held = studio.world.history.iter().any(|(_, it)| *it == Action::Call(Call::Pause));
        studio.pass(15);
        if is_held || studio.world.status().state_reason.is_some_and(|it| it.contains("on request")) {
            studio.world.ask(Change::Resume);
        }
        studio.pass(15);
        let world = &studio.world;
        prop_assert_eq!((world.run_state, world.is_frozen, studio.has_nodes), ("running", false, false));
        prop_assert_eq!(studio.deliveries().len(), world.times_of(Action::AcceptSnapshot).len());
        prop_assert_eq!(world.status().job, None);
    }
}
