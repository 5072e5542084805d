//! What comes before QEMU runs.

use super::world::{World, manifest};
use crate::api::status::Progress;
use crate::lifecycle::*;
use crate::machine::facts::Accelerator;

fn new(vm: &str) -> World {
    World::new(manifest(vm, "").unwrap(), Accelerator::Kvm, false)
}

fn launches(world: &World) -> usize {
    world
        .times(|action| matches!(action, Action::Begin(Work::Launch(_))))
        .len()
}

#[test]
fn a_runner_speaks_for_the_vm_once_the_last_one_has_left() {
    let mut world = new("");
    world.occupant = Some(Occupant::Runner("another".into()));
    world.do_work();
    assert_eq!(world.times_of(Action::SpeakForVm), [0; 0]);
    world.occupant = None;
    world.pass(1);
    assert_eq!(
        (world.times_of(Action::SpeakForVm), world.run_state),
        (vec![0], "running")
    );
}

#[test]
fn a_second_runner_never_speaks_for_the_vm() {
    let mut world = new("");
    world.occupant = Some(Occupant::Runner("another".into()));
    world.pass(1);
    assert_eq!(
        (world.exit_code(), world.times_of(Action::SpeakForVm)),
        (3, vec![])
    );
}

#[test]
fn a_leftover_is_waited_for_then_killed_then_given_up_on() {
    let mut world = new("");
    world.occupant = Some(Occupant::Leftover("stuck".into()));
    world.pass(60);
    assert_eq!(world.times_of(Action::Begin(Work::KillLeftovers)), [20]);
    assert_eq!(
        world.times(|action| matches!(action, Action::Finish(_))),
        [25]
    );
    assert_eq!(world.failure(), "stuck");
}

#[test]
fn storage_that_hangs_holds_up_neither_a_stop_nor_the_runner() {
    for (stop, code, second) in [(true, 0, 5), (false, 3, 120)] {
        let mut world = new("");
        world.storage_hangs = true;
        if stop {
            world.feed(Event::Terminate);
        }
        world.pass(600);
        assert_eq!(world.exit_code(), code);
        assert_eq!(
            world.times(|action| matches!(action, Action::Finish(_))),
            [second]
        );
    }
}

#[test]
fn a_job_shows_in_the_status_takes_as_long_as_it_needs_and_can_be_stopped() {
    let mut world = new("disks: [{file: a}, {file: b}]");
    world.do_work();
    world.do_work();
    world.storage_hangs = true;
    let progress = Progress {
        kind: "download".into(),
        done: 1,
        total: Some(2),
    };
    world.feed(Event::Progress(progress.clone(), "half".into()));
    world.pass(3600);
    let job = world.status().job.unwrap();
    assert_eq!((job.id, job.progress), (2, progress));

    world.feed(Event::Terminate);
    assert_eq!(world.times_of(Action::CancelJob), [3600]);
    world.do_work();
    assert_eq!((world.exit_code(), launches(&world)), (0, 0));
}

#[test]
fn a_stop_during_the_launch_ends_qemu_before_it_runs() {
    let mut world = new("");
    world.do_work();
    world.do_work();
    world.feed(Event::Terminate);
    world.pass(1);
    assert_eq!(
        (launches(&world), world.exit_code(), world.run_state),
        (1, 0, "prelaunch")
    );
}

#[test]
fn a_dropped_machine_type_gets_a_second_launch_unless_a_stop_has_come() {
    for stop in [false, true] {
        let mut world = World::launch(manifest("", "").unwrap(), Accelerator::Kvm, false);
        world.events = [Event::Output(
            Child::Qemu,
            "unsupported machine type".into(),
        )]
        .into();
        world.exit(ChildEnd::Code(1));
        if stop {
            world.events.insert(2, Event::Terminate);
        }
        world.pass(10);
        let second = Action::Begin(Work::Launch(Some("pc-q35-8.0".into())));
        assert_eq!(world.times_of(second).is_empty(), stop);
        assert_eq!(world.run_state == "running", !stop);
    }
}
