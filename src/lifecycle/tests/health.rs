//! A sick VM, and a healthy one that is left in peace.

use std::time::Duration;

use super::world::World;
use crate::api::{AilmentKind, Change};
use crate::lifecycle::*;

const DISK: &str = "disks: [{file: a.raw, name: system}], powerdownTimeout: 20";

fn is_look(action: &Action) -> bool {
    matches!(
        action,
        Action::Call(Call::QueryDiskQueues(_)) | Action::LookAtFiles(_)
    )
}

#[test]
fn storage_is_looked_at_only_when_asked_or_while_it_hangs() {
    let mut world = World::running(DISK);
    world.history.clear();
    world.pass(3600);
    assert_eq!(world.times(is_look), [0; 0]);

    world.disk_hangs = true;
    world.ask(Change::Examine);
    world.pass(1);
    assert!(world.status().is_examining && world.ailments().is_empty());
    world.pass(1);
    assert!(!world.status().is_examining);
    assert_eq!(world.ailments(), [AilmentKind::DiskStalled]);

    world.disk_hangs = false;
    world.pass(5);
    assert_eq!(world.ailments(), []);
    world.history.clear();
    world.pass(3600);
    assert_eq!(world.times(is_look), [0; 0]);
}

#[test]
fn a_disk_that_is_only_busy_is_no_ailment() {
    let mut world = World::running(DISK);
    world.disk_hangs = true;
    world.ask(Change::Examine);
    world.pass(1);
    world.completed += 1;
    world.pass(60);
    assert_eq!(world.ailments(), []);
}

#[test]
fn a_disk_for_which_a_pause_waits_is_named() {
    let mut world = World::running(DISK);
    world.disk_hangs = true;
    world.ask(Change::Pause);
    world.answer(super::world::Fate::Served);
    world.hangs = true;
    world.feed(Event::Terminate);
    world.pass(60);
    assert!(world.failure().contains("disk system does not answer"));
}

#[test]
fn errors_that_reach_the_guest_are_an_ailment_until_they_stop() {
    let mut world = World::running(DISK);
    world.emit(QemuEvent::IoError {
        node: "disk0".into(),
        pauses: false,
        no_space: false,
        why: "Input/output error".into(),
    });
    world.pass(59);
    assert_eq!(world.ailments(), [AilmentKind::DiskFailing]);
    world.pass(1);
    assert_eq!(world.ailments(), []);
}

#[test]
fn a_slow_loop_of_resets_is_one_warning_and_a_few_reboots_are_none() {
    let mut world = World::running("");
    let mut reset = |count, pause| {
        for _ in 0..count {
            world.emit(QemuEvent::Reset { by_guest: true });
            world.pass(pause);
        }
        world.ailments()
    };
    assert_eq!(reset(20, 60), []);
    assert_eq!(reset(20, 20), [AilmentKind::ResetLoop]);
    assert_eq!(reset(1, 60), []);
    let is_error = |it: &Action| matches!(it, Action::Log(_, text) if text.contains("console"));
    assert_eq!(world.times(is_error).len(), 1);
    assert_eq!(world.status().guest.resets, 41);
}

#[test]
fn a_qemu_that_stays_after_the_power_off_is_killed() {
    let mut world = World::running("");
    world.hangs = true;
    world.emit(QemuEvent::ShuttingDown {
        by_guest: true,
        reason: "guest-shutdown".into(),
    });
    world.pass(60);
    assert_eq!(world.times_of(Action::Kill(Child::Qemu)), [20]);
    assert!(world.failure().contains("hung in its exit"));
}

#[test]
fn only_a_clock_that_follows_the_host_is_set() {
    for (vm, times) in [("", 1), ("rtcClock: vm", 0), ("rtcBase: 2030-01-31", 0)] {
        let mut world = World::running(vm);
        world.has_agent = true;
        world.ask(Change::Pause);
        world.pass(1);
        world.ask(Change::Resume);
        world.wait(Duration::from_secs(1));
        world.pass(1);
        // The pause was during the boot.
        world.emit(QemuEvent::Port {
            id: crate::machine::ports::GUEST_AGENT.into(),
            open: true,
        });
        world.pass(600);
        let set = world.times_of(Action::Call(Call::AgentSetTime));
        assert_eq!(set.len(), times, "{vm}");
    }
}
