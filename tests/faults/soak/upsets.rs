//! Things go wrong on the host, at random, while one guest writes. The guest must notice nothing,
//! and the runner must go on answering and following its spec.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::common::*;
use crate::ledger::Ledger;
use crate::support::*;
use crate::{Dice, setting};

/// It changes the time of one process, and leaves the machine's clock alone.
const FAKETIME: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
const CLOCK: &str = "clock";
const FOLDER: &str = "specs";
/// `SPEC` is a link to it.
const FILE: &str = "specs/vm.yaml";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Upset {
    SpecInSteps,
    SpecHangs,
    DiskHangs,
    FolderVanishes,
    ClockJumps,
}

/// In YAML, of which many a first part is valid. All but the timeout stays the same.
fn spec(edit: u64) -> String {
    let vm = guest_vm(json!({
        "currentCpus": 3,
        "maximumRam": "384Mi",
        "currentRam": "320Mi",
        "powerdownTimeout": 900 + edit,
        "useTpm": true,
        "disks": [Ledger::disk(), {"cdrom": {"image": "one.iso"}}],
    }));
    let fields = vm["spec"]["vm"].as_object().unwrap().iter();
    let fields: String = fields
        .map(|(key, value)| format!("    {key}: {value}\n"))
        .collect();
    format!(
        "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\nmetadata: {{name: test}}\n\
         spec:\n  vm:\n{fields}  resetCounter: 12\n"
    )
}

fn write_in_steps(host: &Host, text: &str, dice: &mut Dice) {
    if dice.one_in(3) && host.exists(FILE) {
        fs::remove_file(host.path(FILE)).unwrap();
    }
    fs::write(host.path(FILE), "").unwrap();
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let mut length = usize::try_from(dice.roll(1..=120)).unwrap().min(rest.len());
        if dice.one_in(2) {
            length += rest[length - 1..]
                .iter()
                .position(|it| *it == b'\n')
                .unwrap();
        }
        thread::sleep(Duration::from_millis(dice.roll(0..=200)));
        let file = File::options().append(true).open(host.path(FILE));
        file.unwrap().write_all(&rest[..length]).unwrap();
        rest = &rest[length..];
    }
}

/// Holds each such call of a process on the file, from `provoke` until the end of `meanwhile`.
fn hang(
    (pid, call, file): (Pid, &str, &str),
    host: &Host,
    provoke: impl FnOnce(),
    meanwhile: impl FnOnce(),
) {
    let mut strace = Process::spawn(
        Command::new("strace")
            .args(["--follow-forks", "--attach", &pid.to_string()])
            .args(["--trace-path", &host.path(file), "--trace", call])
            .arg(format!("--inject={call}:delay_enter=1000s")),
    );
    strace.expect_log("attached");
    provoke();
    strace.expect_log(&format!("{call}("));
    meanwhile();
    strace.signal(Signal::SIGKILL);
    strace.wait_exit();
}

fn keeps_answering(vm: &Runner, dice: &mut Dice) {
    for _ in 0..dice.roll(1..=10) {
        assert_eq!(vm.status()["state"], "running");
        thread::sleep(Duration::from_millis(200));
    }
}

/// Returns the year that it is then.
fn jump(host: &Host, dice: &mut Dice) -> u64 {
    let year = dice.roll(1980..=2100);
    host.write(CLOCK, format!("@{year}-06-01 00:00:00\n"));
    year
}

/// Each way ends with the next spec in place.
fn upset(host: &Host, vm: &mut Runner, upset: Upset, edit: u64, dice: &mut Dice) {
    let replace = || host.write(FILE, spec(edit));
    match upset {
        Upset::SpecInSteps => write_in_steps(host, &spec(edit), dice),
        Upset::SpecHangs => hang((vm.pid(), "openat", SPEC), host, replace, || {
            nix::sys::signal::kill(vm.pid(), Signal::SIGHUP).unwrap();
            keeps_answering(vm, dice);
        }),
        Upset::DiskHangs => {
            let flush = (process_named(host, QEMU), "fdatasync", crate::ledger::FILE);
            hang(flush, host, replace, || keeps_answering(vm, dice));
        }
        Upset::FolderVanishes => {
            fs::remove_dir_all(host.path(FOLDER)).unwrap();
            if dice.one_in(2) {
                vm.wait_status_that("a refusal", |status| status["specError"].is_string());
            }
            fs::create_dir(host.path(FOLDER)).unwrap();
            write_in_steps(host, &spec(edit), dice);
        }
        Upset::ClockJumps => {
            let year = jump(host, dice).to_string();
            replace();
            let line = format!("powerdownTimeout: now {} s", 900 + edit);
            vm.expect_log(&line);
            let log = vm.log();
            assert_contains(
                log.lines().find(|it| it.contains(&line)).unwrap(),
                &format!("{year}-"),
            );
        }
    }
}

#[test]
#[ignore = "takes minutes; run scripts/soak"]
fn upsets_on_the_host_do_not_reach_the_guest() {
    use Upset::*;
    let host = need!(crate::host());
    need!(skip::program("strace"));
    need!(fs::metadata(FAKETIME).map_err(|_| "needs libfaketime"));
    let (mut dice, began) = (Dice::seeded(), Instant::now());
    host.write("one.iso", [0; 64 << 10]);
    host.write(FILE, spec(0));
    symlink(FILE, host.path(SPEC)).unwrap();
    jump(&host, &mut dice);
    let mut vm = host.start(host.run_command().envs([
        ("LD_PRELOAD", FAKETIME),
        ("FAKETIME_ONLY_CMDS", "vmrunner"),
        ("FAKETIME_TIMESTAMP_FILE", &host.path(CLOCK)),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("FAKETIME_DISABLE_SHM", "1"),
    ]));
    vm.wait_ready();
    vm.wait_status("/ram/current", 320 * MIB);
    let mut ledger = Ledger::default();
    ledger.start_writing(&mut vm);
    let (quiet_from, mut tally) = (vm.log().len(), BTreeMap::<_, u32>::new());

    let upsets = setting("SOAK_UPSETS", 200);
    for edit in 1..=upsets {
        let next = dice.pick(&[
            SpecInSteps,
            SpecHangs,
            DiskHangs,
            FolderVanishes,
            ClockJumps,
        ]);
        println!("upset {edit}: {next:?}");
        upset(&host, &mut vm, next, edit, &mut dice);
        // Sooner than the reread that needs no event.
        wait::wait_within(Duration::from_secs(30), "the edit", || {
            let line = format!("powerdownTimeout: now {} s", 900 + edit);
            vm.log()
                .contains(&line)
                .then_some(())
                .ok_or_else(String::new)
        });
        vm.wait_status("/specsApplied", edit + 1);
        let written = vm.output().matches("ACK<").count();
        vm.expect(&format!("ACK<{}>", written + 1));
        *tally.entry(next).or_default() += 1;
    }
    for change in [
        "resetting",
        "changing from",
        "CD drive",
        "wait for a restart",
    ] {
        assert!(!vm.log()[quiet_from..].contains(change), "{change}");
    }

    // The stop needs neither folder, and its deadline does not go by the wall clock.
    for folder in [FOLDER, RUNTIME_DIR] {
        fs::remove_dir_all(host.path(folder)).unwrap();
    }
    vm.signal(Signal::SIGTERM);
    vm.expect_log("SIGTERM");
    host.write(CLOCK, "@2200-01-01 00:00:00\n");
    assert_eq!(vm.wait_exit(), 0);
    assert_contains(&vm.output(), "GUEST-SHUTDOWN");
    host.assert_nothing_left();
    ledger.verify(&host, &vm.output());
    println!(
        "{upsets} upsets in {:.0?}: {tally:?}; {} acknowledged writes, none lost",
        began.elapsed(),
        ledger.acknowledged
    );
}
