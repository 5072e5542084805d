use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::world::{Fate, MIB, World, manifest};
use crate::api::status::State;
use crate::api::{AilmentKind, Change};
use crate::lifecycle::*;
use crate::machine::facts::Accelerator;
use crate::spec::{Bytes, Loaded, SpecErrors};

#[derive(Clone, Copy, Debug, PartialEq)]
struct Target {
    cpus: u32,
    ram_mib: u64,
    /// Names both the CD image and the password.
    label: u8,
    timeout: u64,
}

const FIRST: Target = Target {
    cpus: 2,
    ram_mib: 1024,
    label: 0,
    timeout: 20,
};

impl Target {
    fn spec(self) -> Result<Loaded, SpecErrors> {
        manifest(&self.vm(), "resetCounter: 7")
    }

    fn running(self) -> World {
        let mut world = World::launch(self.spec().unwrap(), Accelerator::Kvm, false);
        world.pass(0);
        world
    }

    fn vm(self) -> String {
        let Self {
            cpus,
            ram_mib,
            label,
            timeout,
        } = self;
        format!(
            "currentCpus: {cpus}, currentRam: {ram_mib}Mi, powerdownTimeout: {timeout}, useTpm: true,
             disks: [{{file: a.raw}}, {{cdrom: {{image: /{label}}}}}], displays: [{{spice: {{ticket: t{label}}}}}]"
        )
    }
}

#[derive(Clone, Debug)]
enum Happening {
    Edit(Target),
    BadEdit,
    /// A writer pauses for so long that the first part, without `resetCounter`, is taken.
    HalfWritten(Target),
    StorageHangs(bool),
    DataVanishes(bool),
    SeeFiles,
    /// The runner was suspended, so no tick came in time.
    ClockLeaps(u64),
    Answer(Fate),
    DeliverEvent,
    LoseEvent,
    GuestActs,
    Wait(u64),
    Request(Change),
    Signal(Event),
    DiskFull,
    QemuHangs,
}

fn ordinary() -> impl Strategy<Value = Happening> {
    let target =
        (1..=4u32, 1..=4u64, 0..3u8, 0..40u64).prop_map(|(cpus, quarters, label, timeout)| {
            Target {
                cpus,
                ram_mib: quarters * 256,
                label,
                timeout,
            }
        });
    let requests = [
        Change::Reset,
        Change::Pause,
        Change::Resume,
        Change::Examine,
    ];
    prop_oneof![
        3 => target.clone().prop_map(Happening::Edit),
        1 => target.prop_map(Happening::HalfWritten),
        1 => any::<bool>().prop_map(Happening::StorageHangs),
        1 => any::<bool>().prop_map(Happening::DataVanishes),
        2 => Just(Happening::SeeFiles),
        1 => (0..400u64).prop_map(Happening::ClockLeaps),
        1 => Just(Happening::BadEdit),
        8 => Just(Happening::Answer(Fate::Served)),
        3 => prop::sample::select(vec![Fate::Refused, Fate::Late, Fate::Lost]).prop_map(Happening::Answer),
        3 => Just(Happening::DeliverEvent),
        2 => Just(Happening::LoseEvent),
        2 => Just(Happening::GuestActs),
        3 => (0..8000u64).prop_map(Happening::Wait),
        1 => prop::sample::select(requests.to_vec()).prop_map(Happening::Request),
        1 => Just(Happening::DiskFull),
    ]
}

fn stopping() -> impl Strategy<Value = Happening> {
    prop_oneof![
        60 => ordinary(),
        2 => Just(Happening::Signal(Event::Terminate)),
        1 => Just(Happening::Signal(Event::Interrupt)),
        1 => prop::bool::weighted(0.2).prop_map(|force| Happening::Request(Change::Stop { force })),
        1 => Just(Happening::QemuHangs),
    ]
}

fn happen(world: &mut World, happening: &Happening) {
    match happening.clone() {
        Happening::Edit(target) => world.feed(Event::Spec(Box::new(target.spec()))),
        Happening::HalfWritten(target) => world.edit(&target.vm()),
        Happening::StorageHangs(hangs) => (world.storage_hangs, world.disk_hangs) = (hangs, hangs),
        Happening::DataVanishes(is_gone) => {
            world.data_is_gone = is_gone;
            world.feed(Event::FilesTouched);
        }
        Happening::SeeFiles => world.see_files(),
        Happening::ClockLeaps(seconds) => {
            world.now += Duration::from_secs(seconds);
            world.feed(Event::Tick);
        }
        Happening::BadEdit => world.edit("currentCpus: 3, currentRam: nonsense"),
        Happening::Answer(fate) => world.answer(fate),
        Happening::DeliverEvent => {
            if let Some(event) = world.events.pop_front() {
                world.feed(event);
            }
        }
        Happening::LoseEvent => {
            // Exits come from the kernel, and a start without a greeting fails. No query can make up
            // for a reset, after which QEMU gives the balloon's old size.
            world.events.pop_front_if(|event| {
                !matches!(
                    event,
                    Event::Child(..)
                        | Event::Qemu(QemuEvent::Greeted { .. } | QemuEvent::Reset { .. })
                )
            });
        }
        Happening::GuestActs => world.guest_acts(),
        Happening::Wait(millis) => world.wait(Duration::from_millis(millis)),
        Happening::Request(request) => world.feed(Event::Change(request)),
        Happening::Signal(signal) => world.feed(signal),
        Happening::DiskFull if world.run_state == "running" => world.set_run_state("io-error"),
        Happening::DiskFull => {}
        Happening::QemuHangs => world.hangs = true,
    }
}

fn happenings(each: impl Strategy<Value = Happening>) -> impl Strategy<Value = Vec<Happening>> {
    prop::collection::vec(each, 0..120)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_last_valid_target_is_reached(happenings in happenings(ordinary())) {
        let mut world = FIRST.running();
        let (mut last, mut paused) = (FIRST, false);
        for happening in &happenings {
            happen(&mut world, happening);
            match happening {
                Happening::Edit(target) | Happening::HalfWritten(target) => last = *target,
                Happening::Request(Change::Pause) => paused = true,
                Happening::Request(Change::Resume) => paused = false,
                _ => {}
            }
        }
        world.pass(700);
        prop_assert_eq!(world.status().state, if paused { State::Paused } else { State::Running });
        world.ask(Change::Resume);
        world.pass(700);

        let ram = Bytes(last.ram_mib * MIB);
        prop_assert_eq!((world.cpu_count(), world.ram), (last.cpus as usize, ram));
        prop_assert_eq!(world.medium.as_ref().unwrap().to_string(), format!("/{}", last.label));
        prop_assert_eq!(world.password.clone(), Some(format!("t{}", last.label)));
        let status = world.status();
        prop_assert_eq!((status.cpus.current, status.ram.current), (last.cpus.into(), ram.0));
        prop_assert_eq!((status.cpus.reason, status.ram.reason, status.responsive), (None, None, true));
    }

    #[test]
    fn no_edit_resets_the_guest_while_its_counter_stays(happenings in happenings(ordinary())) {
        let mut world = FIRST.running();
        let unasked = happenings.iter().filter(|it| !matches!(it, Happening::Request(Change::Reset)));
        unasked.for_each(|happening| happen(&mut world, happening));
        world.pass(10);
        prop_assert!(world.times_of(Action::Call(Call::Reset)).is_empty());
    }

    #[test]
    fn the_status_ends_up_with_what_is_wrong_and_nothing_else(happenings in happenings(ordinary())) {
        let mut world = FIRST.running();
        happenings.iter().for_each(|happening| happen(&mut world, happening));
        world.ask(Change::Resume);
        world.pass(700);
        world.ask(Change::Examine);
        world.pass(3);
        let stalls = [AilmentKind::DirectoryStalled, AilmentKind::DiskStalled];
        prop_assert_eq!(stalls.map(|it| world.ailments().contains(&it)), [world.storage_hangs; 2]);

        happen(&mut world, &Happening::StorageHangs(false));
        world.pass(6);
        let lost = [AilmentKind::DataDirectoryLost, AilmentKind::DiskLost];
        prop_assert_eq!(world.ailments(), if world.data_is_gone { &lost[..] } else { &[] });
    }

    #[test]
    fn sigterm_comes_no_sooner_than_the_deadline_unless_forced(happenings in happenings(stopping())) {
        let mut world = FIRST.running();
        world.hears_button = false;
        let (mut began, mut timeout, mut interrupts, mut forced) = (None, FIRST.timeout, 0, false);
        for happening in happenings.iter().chain([&Happening::Signal(Event::Terminate), &Happening::Wait(50_000)]) {
            match happening {
                Happening::Edit(target) | Happening::HalfWritten(target) => timeout = target.timeout,
                Happening::Signal(signal) => interrupts += u32::from(matches!(signal, Event::Interrupt)),
                Happening::Request(Change::Stop { force }) => forced |= force,
                _ => {}
            }
            if matches!(happening, Happening::Signal(_) | Happening::Request(Change::Stop { .. })) {
                began.get_or_insert(world.now);
            }
            happen(&mut world, happening);
            if let Some((at, _)) = world.history.iter().find(|(_, action)| *action == Action::Terminate(Child::Qemu)) {
                prop_assert!(forced || interrupts > 1 || *at >= began.unwrap() + Duration::from_secs(timeout));
                return Ok(());
            }
        }
        prop_assert!(false, "QEMU was never ended");
    }

    #[test]
    fn a_stop_always_ends(happenings in happenings(stopping()), paused: bool, hears_button: bool) {
        let mut world = World::launch(FIRST.spec().unwrap(), Accelerator::Kvm, paused);
        world.hears_button = hears_button;
        happenings.iter().for_each(|happening| happen(&mut world, happening));
        world.feed(Event::Terminate);
        // The longest timeout, and the grace for QEMU to flush.
        world.pass(40 + 10 + 2);
        prop_assert!(world.outcome.is_some());
    }
}
