//! NICs, disks and plugged RAM that come and go.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::world::{Fate, MIB, World, manifest};
use crate::api::{Change, DeviceState};
use crate::lifecycle::{Action, Errand, Event, QemuEvent};
use crate::machine::facts::Accelerator;
use crate::machine::tests::plugging::{Lists, lists, seen_by_guest};
use crate::machine::{Machine, tests::host};
use crate::spec::Bytes;

const BOOT: &str = "{name: boot, file: boot}";
const DATA: &str = "{name: data, file: data}";

fn disks(list: &[&str]) -> String {
    format!("disks: [{}]", list.join(", "))
}

fn state_of(world: &World, name: &str) -> DeviceState {
    let mut devices = world.status().devices.into_iter();
    devices.find(|it| it.name == name).unwrap().state
}

fn times_of(world: &World, errand: &Errand) -> Vec<u64> {
    world.times(|it| matches!(it, Action::Errand(assignment) if assignment.1 == *errand))
}

fn set_agent(world: &mut World, open: bool) {
    world.has_agent = open;
    let id = "guest-agent".into();
    world.emit(QemuEvent::Port { id, open });
    world.pass(0);
}

#[test]
fn a_guest_that_keeps_a_disk_is_asked_again_and_holds_up_nothing() {
    let mut world = World::running(&disks(&[BOOT, DATA]));
    world.cooperates = false;
    world.edit(&disks(&[BOOT, "{name: new, file: new}"]));
    world.pass(130);
    assert_eq!(
        times_of(&world, &Errand::AskToLeave),
        [0, 1, 3, 7, 15, 31, 63, 123]
    );
    assert_eq!(state_of(&world, "data"), DeviceState::Removing);
    assert_eq!(world.bus.titles(), ["disk boot", "disk data", "disk new"]);
    assert!(world.bus.held.contains("disk name data"));

    world.cooperates = true;
    world.pass(0);
    assert_eq!(world.bus.titles(), ["disk boot", "disk new"]);
    assert!(!world.bus.held.contains("disk name data"));
    assert_eq!(world.status().pending, [""; 0]);
}

#[test]
fn a_mounted_disk_stays_through_a_reboot_until_the_agent_says_otherwise() {
    let mut world = World::running(&disks(&[BOOT, DATA]));
    world.bus.mounted.insert("data".into());
    set_agent(&mut world, true);
    world.edit(&disks(&[BOOT, "{name: renamed, file: data}"]));
    world.pass(100);
    set_agent(&mut world, false);
    world.pass(100);
    assert!(times_of(&world, &Errand::AskToLeave).is_empty());
    assert_eq!(world.status().restart_required, ["spec.vm.disks"]);
    assert_eq!(state_of(&world, "renamed"), DeviceState::NeedsRestart);

    world.bus.mounted.clear();
    set_agent(&mut world, true);
    assert_eq!(world.bus.titles(), ["disk boot", "disk renamed"]);
    assert_eq!(world.status().restart_required, [""; 0]);
}

#[test]
fn an_agent_that_does_not_answer_has_not_let_the_disk_go() {
    let mut world = World::running(&disks(&[BOOT, DATA]));
    set_agent(&mut world, true);
    world.edit(&disks(&[BOOT]));
    for _ in 0..5 {
        world.run_errand(Fate::Lost);
        world.wait(Duration::from_secs(60));
    }
    assert_eq!(times_of(&world, &Errand::FindMount).len(), 6);
    assert!(times_of(&world, &Errand::AskToLeave).is_empty());
}

#[test]
fn no_device_is_plugged_before_its_address_is_stored() {
    let mut world = World::running(&disks(&[BOOT]));
    world.storage_is_full = true;
    world.edit(&disks(&[BOOT, DATA]));
    world.pass(20);
    assert_eq!(state_of(&world, "data"), DeviceState::Failed);
    assert_eq!(world.bus.held.len(), 1);
    assert!(times_of(&world, &Errand::Plug).is_empty());
    world.storage_is_full = false;
    world.pass(60);
    assert_eq!(state_of(&world, "data"), DeviceState::Attached);
}

#[test]
fn a_job_is_called_off_by_an_edit_of_its_disk_and_by_a_stop_but_by_no_other_edit() {
    let mut world = World::running(&disks(&[BOOT]));
    let call_offs = |world: &World| world.times(|it| matches!(it, Action::CallOff(_))).len();
    world.edit(&disks(&[BOOT, DATA]));
    world.edit(&disks(&["{name: data, file: data, size: 1Gi}", BOOT]));
    assert_eq!(call_offs(&world), 0);
    world.edit(&disks(&[BOOT, "{name: data, file: other}"]));
    assert_eq!(call_offs(&world), 1);
    world.run_errand(Fate::Served);
    world.feed(Event::Terminate);
    assert_eq!(call_offs(&world), 2);
}

#[test]
fn ram_is_plugged_above_the_minimum_and_ballooned_below_it() {
    let mut world = World::running("minimumRam: 512Mi, currentRam: 769Mi");
    let shares = |world: &World| (world.ram.0 / MIB, world.plugged_ram.0 / MIB);
    assert_eq!(shares(&world), (512, 258));
    assert_eq!(world.status().ram.reason, None);
    world.cooperates = false;
    world.edit("minimumRam: 512Mi, currentRam: 256Mi");
    world.pass(5);
    assert_eq!(world.status().ram.current, 770 * MIB);
    assert!(world.status().ram.reason.unwrap().contains("not given up"));
    world.cooperates = true;
    world.pass(1);
    assert_eq!(shares(&world), (256, 0));
    // A new minimum is for the next start.
    world.edit("minimumRam: 128Mi, currentRam: 1Gi");
    world.pass(1);
    assert_eq!(
        (world.ram, world.status().ram.current),
        (Bytes(512 * MIB), 1024 * MIB)
    );
    assert_eq!(world.status().restart_required, ["spec.vm.minimumRam"]);
}

#[derive(Clone, Debug)]
enum Happening {
    Edit(Lists),
    Errand(Fate),
    Store { fails: bool },
    GuestActs,
    GuestEjects(prop::sample::Index),
    DeliverEvent,
    Request(Change),
    Wait(u64),
}

fn happening() -> impl Strategy<Value = Happening> {
    let fates = prop::sample::select(vec![Fate::Refused, Fate::Late, Fate::Lost]);
    prop_oneof![
        2 => lists().prop_map(Happening::Edit),
        12 => Just(Happening::Errand(Fate::Served)),
        3 => fates.prop_map(Happening::Errand),
        4 => prop::bool::weighted(0.2).prop_map(|fails| Happening::Store { fails }),
        2 => Just(Happening::GuestActs),
        1 => any::<prop::sample::Index>().prop_map(Happening::GuestEjects),
        3 => Just(Happening::DeliverEvent),
        1 => Just(Happening::Request(Change::Reread)),
        2 => (0..5000u64).prop_map(Happening::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_fails_on_the_way_qemu_ends_up_with_the_devices_of_a_cold_start(
        first in lists(),
        happenings in prop::collection::vec(happening(), 0..80),
    ) {
        let (mut world, mut last) = (World::running(&first.text()), first);
        for happening in happenings {
            match happening {
                Happening::Edit(lists) => {
                    world.edit(&lists.text());
                    last = lists;
                }
                Happening::Errand(fate) => world.run_errand(fate),
                Happening::Store { fails } if !world.work.is_empty() => {
                    world.storage_is_full = fails;
                    world.do_work();
                    world.storage_is_full = false;
                }
                Happening::GuestEjects(which) if !world.bus.plugged.is_empty() => {
                    world.eject(&which.get(&world.bus.plugged).id.clone());
                }
                Happening::GuestActs => world.guest_acts(),
                Happening::DeliverEvent => world.events.pop_front().into_iter().for_each(|it| world.feed(it)),
                Happening::Request(change) => world.ask(change),
                Happening::Wait(millis) => world.wait(Duration::from_millis(millis)),
                Happening::Store { .. } | Happening::GuestEjects(_) => {}
            }
        }
        world.pass(200);

        let (status, bus) = (world.status(), &world.bus);
        prop_assert_eq!(&status.pending, &[""; 0]);
        prop_assert_eq!((bus.backends.len(), bus.held.len()), (bus.plugged.len(), bus.plugged.len()));
        prop_assert_eq!(status.devices.iter().filter(|it| it.present).count(), bus.plugged.len());
        if status.restart_required.is_empty() {
            prop_assert!(status.devices.iter().all(|it| it.state == DeviceState::Attached));
            let spec = manifest(&last.text(), "").unwrap().spec;
            let cold = Machine::new(&spec, &host(&spec, Accelerator::Kvm), &mut bus.record.clone()).unwrap();
            let listed = || cold.devices.iter().filter(|it| it.entry.is_some());
            prop_assert_eq!(seen_by_guest(bus.plugged.iter()), seen_by_guest(listed()));
            prop_assert_eq!(bus.forwards.len(), listed().flat_map(|it| it.forwards()).count());
            prop_assert!(status.devices.iter().all(|it| it.size >= it.desired_size));
        }
    }
}
