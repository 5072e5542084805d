use super::world::{Fate, MIB, World, manifest};
use crate::api::Change;
use crate::api::status::{Login, State};
use crate::lifecycle::*;
use crate::machine::facts::Accelerator;
use crate::machine::{cdrom, ports};
use crate::spec::Bytes;

const PRESS: Action = Action::Call(Call::PowerButton);
const TERMINATE: Action = Action::Terminate(Child::Qemu);

fn deaf(vm: &str) -> World {
    let mut world = World::running(vm);
    world.hears_button = false;
    world
}

fn open_agent_port(world: &mut World) {
    world.feed(Event::Qemu(QemuEvent::Port {
        id: ports::GUEST_AGENT.into(),
        open: true,
    }));
}

#[test]
fn the_guest_runs_only_after_record_balloon_and_password() {
    let world = World::running("currentRam: 512Mi, displays: [{spice: {ticket: x}}]");
    let position = |matches: fn(&Call) -> bool| {
        world
            .history
            .iter()
            .position(|(_, action)| matches!(action, Action::Call(call) if matches(call)))
            .unwrap()
    };
    let first_instruction = position(|call| *call == Call::Continue);
    assert!(position(|call| *call == Call::QueryMachineType) < first_instruction);
    assert!(position(|call| matches!(call, Call::SetRam(_))) < first_instruction);
    assert!(position(|call| matches!(call, Call::SetPassword(_))) < first_instruction);
    assert_eq!(
        (world.status().state, world.status().ram.current),
        (State::Running, 512 * MIB)
    );
}

#[test]
fn a_machine_that_cannot_be_recorded_never_runs() {
    let mut world = World::launch(manifest("", "").unwrap(), Accelerator::Kvm, false);
    world.storage_is_full = true;
    world.pass(60);
    assert_eq!((world.exit_code(), world.run_state), (3, "prelaunch"));
}

#[test]
fn a_qemu_that_never_greets_is_ended() {
    let mut world = World::launch(
        manifest("useTpm: true", "").unwrap(),
        Accelerator::Kvm,
        false,
    );
    world.events.clear();
    world.hangs = true;
    world.pass(60);
    assert_eq!(world.exit_code(), 1);
    assert!(world.failure().contains("swtpm did not answer"));
}

#[test]
fn a_stop_before_the_first_instruction_ends_at_once() {
    let mut world = World::launch(manifest("", "").unwrap(), Accelerator::Kvm, true);
    world.pass(5);
    assert_eq!(world.status().state, State::Paused);
    world.feed(Event::Terminate);
    world.pass(0);
    assert_eq!((world.exit_code(), world.run_state), (0, "prelaunch"));
}

#[test]
fn a_deaf_guest_is_asked_until_the_deadline_and_a_hung_qemu_is_killed() {
    let mut world = deaf("powerdownTimeout: 17");
    world.feed(Event::Terminate);
    world.pass(8);
    world.feed(Event::Terminate);
    world.hangs = true;
    world.pass(60);
    assert_eq!(world.times_of(PRESS), [0, 5, 10, 15]);
    assert_eq!(world.times_of(TERMINATE), [17]);
    assert_eq!(world.times_of(Action::Kill(Child::Qemu)), [27]);
    assert_eq!(world.exit_code(), 4);
}

#[test]
fn a_mute_agent_gets_a_few_seconds_under_the_same_deadline() {
    let mut world = deaf("powerdownTimeout: 10");
    open_agent_port(&mut world);
    world.feed(Event::Terminate);
    world.pass(60);
    assert_eq!(world.times_of(Action::Call(Call::AgentShutdown)), [0]);
    assert_eq!(
        (world.times_of(PRESS), world.times_of(TERMINATE)),
        (vec![3, 8], vec![10])
    );
}

#[test]
fn only_a_second_sigint_skips_to_the_deadline() {
    let mut world = deaf("");
    world.feed(Event::Terminate);
    world.feed(Event::Interrupt);
    world.pass(7);
    world.feed(Event::Interrupt);
    world.pass(0);
    assert_eq!((world.times_of(TERMINATE), world.exit_code()), (vec![7], 4));
}

#[test]
fn an_edit_during_a_stop_moves_the_deadline_but_not_the_balloon() {
    let mut world = deaf("powerdownTimeout: 10");
    world.feed(Event::Terminate);
    world.pass(4);
    world.edit("powerdownTimeout: 40, currentRam: 256Mi, currentCpus: 3");
    world.pass(60);
    assert_eq!(world.times_of(TERMINATE), [40]);
    assert_eq!(
        (world.balloon_target, world.cpu_count()),
        (Bytes(1024 * MIB), 2)
    );
}

#[test]
fn a_paused_guest_is_resumed_for_its_stop() {
    let mut world = World::running("");
    world.ask(Change::Pause);
    world.pass(1);
    assert_eq!(world.status().state, State::Paused);
    world.feed(Event::Terminate);
    world.pass(0);
    assert_eq!(world.exit_code(), 0);
}

#[test]
fn a_run_state_that_is_not_known_is_never_resumed() {
    for (state, forced_at) in [("postmigrate", 1), ("from-the-future", 11)] {
        let mut world = World::running("powerdownTimeout: 10");
        world.ask(Change::Pause);
        world.pass(1);
        // From one paused state to another, QEMU sends no event.
        world.run_state = state;
        world.ask(Change::Resume);
        world.pass(0);
        world.ask(Change::Resume);
        assert_eq!(
            world.times(|action| matches!(action, Action::Respond(Err(_)))),
            [1]
        );
        world.feed(Event::Terminate);
        world.pass(60);
        assert_eq!(world.times_of(Action::Call(Call::Continue)), [0]);
        assert_eq!(
            (world.times_of(TERMINATE), world.exit_code()),
            (vec![forced_at], 4)
        );
    }
}

#[test]
fn neither_a_retry_nor_a_reset_resumes_a_guest_that_has_been_migrated_meanwhile() {
    let mut world = World::running("");
    world.set_run_state("io-error");
    world.pass(0);
    world.run_state = "postmigrate";
    world.ask(Change::Reset);
    world.pass(60);
    assert_eq!(world.run_state, "postmigrate");

    let mut world = World::running("");
    world.set_run_state("io-error");
    world.pass(0);
    world.run_state = "postmigrate";
    world.pass(60);
    assert_eq!(world.run_state, "postmigrate");
}

#[test]
fn only_an_unasked_power_off_stops_the_vm_in_the_cluster() {
    for asked in [false, true] {
        let mut world = World::launch(
            manifest("", "guestShutdownStops: true").unwrap(),
            Accelerator::Kvm,
            false,
        );
        world.pass(1);
        if asked {
            world.feed(Event::Terminate)
        } else {
            world.shut_down(true, "guest-shutdown")
        }
        world.pass(1);
        assert_eq!(
            (world.exit_code(), world.outcome.unwrap().stops_vm),
            (0, !asked)
        );
    }
}

#[test]
fn no_other_end_of_qemu_is_a_success() {
    type End = fn(&mut World);
    let ends: [(End, &str); 4] = [
        (
            |world| world.shut_down(false, "host-signal"),
            "someone else",
        ),
        (
            |world| world.exit(ChildEnd::Signal("SIGKILL")),
            "OOM killer",
        ),
        (|world| world.exit(ChildEnd::Code(0)), "exited with code 0"),
        (
            |world| world.set_run_state("internal-error"),
            "KVM reported an internal error",
        ),
    ];
    for (end, cause) in ends {
        let mut world = World::running("");
        end(&mut world);
        world.pass(1);
        assert_eq!(world.exit_code(), 1);
        assert!(world.failure().contains(cause), "{}", world.failure());
    }
}

#[test]
fn swtpm_may_end_with_qemu_but_not_before() {
    let mut world = World::running("useTpm: true");
    world.shut_down(true, "guest-shutdown");
    world.pass(1);
    assert_eq!(world.exit_code(), 0);

    for end in [ChildEnd::Code(0), ChildEnd::Signal("SIGSEGV")] {
        let mut world = World::running("useTpm: true");
        world.feed(Event::Child(Child::Swtpm, ChildEvent::Ended(end)));
        world.pass(1);
        assert_eq!(
            (
                world.times_of(PRESS),
                world.times_of(TERMINATE),
                world.exit_code()
            ),
            (vec![0], vec![], 1)
        );
        assert!(world.failure().contains("swtpm"));
    }
}

#[test]
fn a_guest_that_keeps_its_cpu_and_ram_is_asked_less_and_less_often() {
    let mut world = World::running("disks: [{cdrom: {image: ''}}]");
    world.cooperates = false;
    world.edit("currentCpus: 1, currentRam: 512Mi, disks: [{cdrom: {image: /b.iso}}]");
    world.pass(200);
    let removals = world.times(|action| matches!(action, Action::Call(Call::RemoveCpu { .. })));
    assert_eq!(removals, [0, 1, 3, 7, 15, 31, 63, 123, 183]);
    assert!(world.medium.is_some(), "other changes go on");
    let status = world.status();
    assert_eq!((status.cpus.current, status.cpus.desired), (2, 1));
    assert_eq!(
        (status.ram.current, status.ram.desired),
        (1024 * MIB, 512 * MIB)
    );
    assert!(status.cpus.reason.unwrap().contains("give up a CPU"));
    assert!(status.ram.reason.unwrap().contains("balloon driver"));
}

#[test]
fn what_kills_qemu_under_tcg_is_reported_and_not_done() {
    // QEMU's version, the spec, the targets in turn, and the count that results.
    let cases: [(u32, &str, &[u32], usize); 4] = [
        (7, "", &[1], 2),
        (10, "firmware: secure,", &[3], 2),
        (10, "", &[4, 2, 3], 2),
        (10, "", &[3, 1, 4], 2),
    ];
    for (major, vm, targets, count) in cases {
        let mut world = World::launch(manifest(vm, "").unwrap(), Accelerator::Tcg, false);
        world.events = [Event::Qemu(QemuEvent::Greeted {
            version: (major, 0, 0),
        })]
        .into();
        for target in targets {
            world.edit(&format!("{vm} currentCpus: {target}"));
            world.pass(100);
        }
        assert_eq!(world.cpu_count(), count, "{targets:?}");
        assert!(world.status().cpus.needs_restart);
    }
}

#[test]
fn only_secure_firmware_holds_an_added_cpu_back() {
    for (firmware, count) in [("uefi", 3), ("secure", 2)] {
        let mut world = World::running(&format!("firmware: {firmware}"));
        world.in_firmware = true;
        world.edit(&format!("firmware: {firmware}, currentCpus: 3"));
        world.pass(600);
        assert_eq!(world.cpu_count(), count);
        world.in_firmware = false;
        world.pass(2);
        assert_eq!((world.cpu_count(), world.status().cpus.reason), (3, None));
    }
}

#[test]
fn a_resize_lasts_until_the_specs_own_value_changes() {
    let mut world = World::running("");
    world.feed(Event::Change(Change::Resize {
        cpus: Some(4),
        ram: Some(300 * MIB),
    }));
    world.edit("currentCpus: 3");
    world.pass(1);
    assert_eq!((world.cpu_count(), world.ram), (3, Bytes(300 * MIB)));

    world.feed(Event::Change(Change::Resize {
        cpus: Some(5),
        ram: Some(400 * MIB),
    }));
    world.pass(1);
    assert_eq!(
        world.times(|action| matches!(action, Action::Respond(Err(_)))),
        [1]
    );
    assert_eq!((world.cpu_count(), world.ram), (3, Bytes(300 * MIB)));
}

#[test]
fn a_target_above_the_running_maximum_goes_to_that_maximum() {
    let mut world = World::running("");
    world.edit("currentCpus: 9");
    world.pass(1);
    assert_eq!(world.cpu_count(), 4);
    assert_eq!(world.status().restart_required, ["spec.vm.maximumCpus"]);
}

#[test]
fn a_lower_maximum_alone_leaves_the_balloon_where_it_is() {
    let mut world = World::running("");
    let mut smaller = manifest("", "").unwrap();
    smaller.spec.ram.maximum = Bytes(256 * MIB);
    smaller.spec.ram.current = Some(Bytes(256 * MIB));
    world.feed(Event::Spec(Box::new(Ok(smaller))));
    world.pass(1);
    assert_eq!(world.ram, Bytes(1024 * MIB));
    assert_eq!(world.status().restart_required, ["spec.vm.maximumRam"]);

    for (vm, mib) in [("currentRam: 512Mi", 512), ("", 1024)] {
        world.edit(vm);
        world.pass(1);
        assert_eq!(world.ram, Bytes(mib * MIB));
    }
}

#[test]
fn a_full_disk_is_named_and_tried_again_with_back_off() {
    let mut world = World::running("disks: [{file: a.raw, name: system}]");
    for _ in 0..40 {
        if world.run_state == "running" {
            world.emit(QemuEvent::IoError {
                node: "disk0".into(),
                pauses: true,
                no_space: true,
                why: String::new(),
            });
            world.set_run_state("io-error");
        }
        world.pass(0);
        assert!(
            world
                .status()
                .state_reason
                .unwrap()
                .contains("no space left for disk system")
        );
        world.pass(1);
    }
    assert_eq!(
        world.times_of(Action::Call(Call::Continue)),
        [0, 1, 3, 7, 15, 25, 35]
    );
    world.pass(10);
    assert_eq!(world.status().state, State::Running);
}

#[test]
fn a_reset_does_not_strand_a_guest_that_waits_for_its_disk() {
    let mut world = World::running("");
    world.set_run_state("io-error");
    world.ask(Change::Reset);
    world.pass(10);
    assert_eq!(world.run_state, "running");
}

#[test]
fn a_stop_that_a_disk_holds_up_names_it() {
    let mut world = deaf("powerdownTimeout: 5, disks: [{file: a.raw, name: system}]");
    world.feed(Event::Terminate);
    world.emit(QemuEvent::IoError {
        node: "disk0".into(),
        pauses: true,
        no_space: true,
        why: String::new(),
    });
    world.set_run_state("io-error");
    world.pass(0);
    assert!(world.status().state_reason.unwrap().contains("disk system"));
    world.pass(10);
    assert!(world.failure().contains("no space left for disk system"));
}

#[test]
fn a_late_event_does_not_fill_a_balloon_that_a_reset_has_emptied() {
    let mut world = World::running("currentRam: 512Mi");
    world.cooperates = false;
    world.ask(Change::Reset);
    world.pass(0);
    world.emit(QemuEvent::BalloonChanged(Bytes(512 * MIB)));
    world.pass(1);
    assert_eq!(world.status().ram.current, 1024 * MIB);
    world.cooperates = true;
    world.pass(1);
    assert_eq!(world.status().ram.current, 512 * MIB);
}

#[test]
fn a_backstop_is_only_for_an_old_qemu_with_a_disk() {
    let disk = "disks: [{file: a.raw}]";
    for (version, vm, count) in [
        ((8, 0, 3), disk, 1),
        ((8, 0, 4), disk, 0),
        ((7, 2, 0), "", 0),
    ] {
        let mut world = World::launch(manifest(vm, "").unwrap(), Accelerator::Kvm, false);
        world.events = [Event::Qemu(QemuEvent::Greeted { version })].into();
        world.pass(100);
        assert_eq!(
            world.times_of(Action::Begin(Work::StartBackstop)).len(),
            count
        );
    }
}

#[test]
fn a_qemu_that_hangs_on_the_signal_of_another_is_killed() {
    let mut world = World::running("");
    world.hangs = true;
    world.emit(QemuEvent::ShuttingDown {
        by_guest: false,
        reason: "host-signal".into(),
    });
    world.pass(100);
    assert_eq!(world.times_of(Action::Kill(Child::Qemu)), [20]);
    assert!(world.failure().contains("someone else (host-signal)"));
}

#[test]
fn a_locked_tray_keeps_the_change_pending_until_it_opens() {
    let mut world = World::running("disks: [{cdrom: {image: /a.iso}}]");
    world.tray_locked = true;
    world.edit("disks: [{cdrom: {image: ''}}]");
    world.pass(100);
    assert!(
        world.status().cdroms[0]
            .pending
            .as_ref()
            .unwrap()
            .contains("locked the tray")
    );
    world.tray_locked = false;
    world.emit(QemuEvent::TrayMoved {
        id: cdrom::id(0),
        open: true,
    });
    world.pass(0);
    assert_eq!(
        (&world.medium, &world.status().cdroms[0].pending),
        (&None, &None)
    );
}

#[test]
fn only_a_password_that_qemu_took_is_counted() {
    let mut world = World::running("displays: [{spice: {ticket: a}}]");
    let count = |world: &World| world.status().spice.unwrap().passwords_set;
    world.edit("displays: [{spice: {ticket: b}}]");
    world.answer(Fate::Refused);
    assert_eq!(count(&world), Some(1));
    world.pass(100);
    assert_eq!(
        (count(&world), world.password.as_deref()),
        (Some(2), Some("b"))
    );
}

#[test]
fn the_reset_counter_resets_when_it_goes_up() {
    let mut world = World::running("");
    for counter in [1, 1, 0, 1] {
        world.feed(Event::Spec(Box::new(manifest(
            "",
            &format!("resetCounter: {counter}"),
        ))));
        world.pass(1);
    }
    assert_eq!(world.times_of(Action::Call(Call::Reset)), [0, 3]);
}

#[test]
fn the_vmop_agent_is_told_only_of_changes() {
    let user = "display: {loggedInUser: kim}";
    let mut world = World::running(user);
    let hear = |world: &mut World, code| {
        world.feed(Event::VmopAgent(code, String::new()));
        (
            world.status().guest.login,
            world.status().guest.logged_in_user,
        )
    };
    assert_eq!(world.status().guest.login, Login::VmopAgentDisconnected);
    assert_eq!(hear(&mut world, 220), (Login::Processing, None));
    assert_eq!(hear(&mut world, 102), (Login::Processing, None));
    assert_eq!(hear(&mut world, 201), (Login::LoggedIn, Some("kim".into())));
    world.edit(&format!("currentCpus: 3, {user}"));
    world.edit("display: {}");
    assert_eq!(world.status().guest.login, Login::Processing);
    assert_eq!(hear(&mut world, 202), (Login::NotRequested, None));
    let told = world.history.iter().filter_map(|(_, action)| match action {
        Action::TellVmopAgent(line) => Some(line.as_str()),
        _ => None,
    });
    assert_eq!(told.collect::<Vec<_>>(), ["login kim", "logout"]);
}

#[test]
fn an_idle_vm_gets_one_query_for_each_heartbeat() {
    let mut world = World::running("currentRam: 512Mi");
    world.pass(179);
    world.history.clear();
    world.pass(360);
    assert_eq!(
        world.times(|action| matches!(action, Action::Call(_))),
        [180, 360]
    );
}
