//! Saving, resuming and moving a guest. Each contender keeps its own saved between its turns.

use std::fs;
use std::thread::{scope, sleep};
use std::time::Duration;

use crate::by_hand::Plan;
use crate::by_qmp::Driven;
use crate::devices::ask;
use crate::figures::{Samples, Table, interleaved};
use crate::libvirt::{DOMAIN, Libvirt};
use crate::machine::{self, Vm};
use crate::probe::{Probe, now, settle};
use crate::support::{BOOT_DISK, Host, RUNTIME_DIR, SPEC, fixtures, json, wait_until};

const ROUNDS: usize = 7;
const IDLE: &str = "mark-disk SET";
/// 700 MiB in use, of which 16 are written again and again.
const BUSY: &str = "mount -t tmpfs -o size=800m tmpfs /mnt; head -c 1048576 /dev/urandom >/mnt/seed
    fill() { for i in $(seq $1); do echo /mnt/seed; done | xargs cat | dd of=$2 bs=1M conv=notrunc; }
    fill 684 /mnt/rest; while :; do fill 16 /mnt/hot 2>/dev/null; done & mark-disk SET";

/// Save, resume and pause.
type Times = [Samples; 3];

pub fn boot_arguments(probe: &Probe) -> Vec<String> {
    let file = |name| fixtures::fixture(name, "scripts/build-guest").unwrap();
    let options = fixtures::kernel_options().to_owned();
    let kernel = [
        ("-kernel", file("guest/vmlinuz")),
        ("-initrd", file("guest/initrd")),
        ("-append", options),
    ];
    let kernel = kernel
        .into_iter()
        .flat_map(|(name, value)| [name.to_owned(), value]);
    kernel.chain(probe.arguments.iter().cloned()).collect()
}

/// Without SPICE, whose port the two runners on this host would both need.
fn prepare(host: &Host, folder: &str, ram: &str, rc: &str, arguments: &[String]) {
    let vm =
        json!({"firmware": "bios", "display": null, "maximumRam": ram, "extraArgs": arguments});
    host.write(&format!("{folder}/{SPEC}"), machine::spec(vm).to_string());
    host.bootable_disk(&format!("{folder}/{BOOT_DISK}"), rc);
}

fn await_guest(host: &Host, disk: &str) {
    wait_until("the guest", || host.disk_mark(disk) == "SET");
    sleep(Duration::from_secs(3));
}

fn pause(probe: &mut Probe) -> f64 {
    let stopped = probe.next(|line| line.trim_end().ends_with("(finish-migrate)"));
    probe.running() - stopped
}

fn hand_over(host: &Host, folder: &str, holder: Vm) -> Vm {
    let standby = Vm::start(host, folder, &["--take-over"]);
    ask(host, folder, &["handover"]).success();
    holder.exited();
    standby
}

fn save(host: &Host, folder: &str, vm: Vm) {
    let mut save = host.vmrunner();
    let directory = host.path(&format!("{folder}/{RUNTIME_DIR}"));
    // The tests' helpers wait in steps.
    assert!(
        save.args(["save", "--runtime-dir", &directory])
            .status()
            .unwrap()
            .success()
    );
    vm.exited();
}

pub fn timed(times: &mut Samples, work: impl FnOnce()) {
    settle();
    let began = now();
    work();
    times.add(now() - began);
}

fn compare(host: &Host, table: &mut Table, load: &str, rc: &str) {
    let names = ["ours", "hand", "libvirt"].map(|name| format!("{load}-{name}"));
    let mut probes = names
        .each_ref()
        .map(|it| Probe::new(host, it, &["runstate_set"]));
    let [ours, hand, peer] = &names;
    for (folder, probe) in [(ours, &probes[0]), (hand, &probes[1])] {
        prepare(host, folder, "1Gi", rc, &boot_arguments(probe));
    }
    let vm = Vm::start(host, ours, &[]);
    await_guest(host, &format!("{ours}/{BOOT_DISK}"));
    save(host, ours, vm);

    Vm::paused(host, hand).0.stop();
    let (plan, state) = (Plan::of(host, hand), host.path(&format!("{hand}/state")));
    let folders = ["a", "b"].map(|name| {
        host.write(
            &format!("{hand}/{name}/keys.psk"),
            format!("qemu:{:064}\n", 1),
        );
        host.path(&format!("{hand}/{name}"))
    });
    let vm = Driven::start(&plan);
    await_guest(host, &format!("{hand}/{BOOT_DISK}"));
    vm.save(&state);

    let mut daemons = Libvirt::pair(host, peer, rc, &boot_arguments(&probes[2]));
    daemons[0].virsh(&["start", DOMAIN]);
    await_guest(host, &format!("{peer}-0/disk.raw"));
    daemons[0].virsh(&["managedsave", DOMAIN]);

    let mut times = <[Times; 3]>::default();
    for turn in interleaved(3, ROUNDS) {
        let (probe, [saves, resumes, pauses]) = (&mut probes[turn], &mut times[turn]);
        settle();
        probe.skip_all();
        if turn == 0 {
            let vm = Vm::start(host, ours, &[]);
            resumes.add(probe.running() - vm.started);
            ask(host, ours, &["wait", "running"]).success();
            let vm = hand_over(host, ours, vm);
            pauses.add(pause(probe));
            timed(saves, || save(host, ours, vm));
        } else if turn == 1 {
            let vm = Driven::resume(&plan, &folders[0], &state);
            resumes.add(probe.running() - vm.started());
            fs::remove_file(&state).unwrap();
            let vm = vm.move_on(&plan, &folders[1]);
            pauses.add(pause(probe));
            timed(saves, || vm.save(&state));
        } else {
            let began = now();
            daemons[0].virsh(&["start", DOMAIN]);
            resumes.add(probe.running() - began);
            daemons[0].migrate_to(&daemons[1]);
            daemons.reverse();
            pauses.add(pause(probe));
            timed(saves, || daemons[0].save());
        }
    }

    for (index, measure) in ["save", "resume", "pause in a move"]
        .into_iter()
        .enumerate()
    {
        for (contender, times) in ["vmrunner", "by hand", "libvirt"].into_iter().zip(&times) {
            table.row(
                &format!("{load}: {measure}: {contender}"),
                &times[index],
                "ms",
            );
        }
        let [ours, hand, peer] = times.each_ref().map(|it| it[index].median());
        table.at_most("times by hand", ours / hand, 1.25);
        if index < 2 {
            table.at_most("times libvirt", ours / peer, 1.0);
        }
    }
}

/// The highest that is seen until the runner ends, in MiB.
fn watch_peak(pid: u32) -> f64 {
    let read = || {
        sleep(Duration::from_millis(2));
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let (_, rest) = status.split_once("VmHWM:")?;
        rest.split_whitespace().next()?.parse::<f64>().ok()
    };
    std::iter::from_fn(read).fold(0.0, f64::max) / 1024.0
}

/// Of three runners: one saves, one resumes and hands over, and one takes over and saves.
fn memory(host: &Host, table: &mut Table, ram: &str) {
    let probe = Probe::new(host, ram, &[]);
    prepare(host, ram, ram, BUSY, &boot_arguments(&probe));
    let peak = scope(|scope| {
        let watch = |pid| scope.spawn(move || watch_peak(pid));
        let vm = Vm::start(host, ram, &[]);
        await_guest(host, &format!("{ram}/{BOOT_DISK}"));
        let first = watch(vm.pid());
        save(host, ram, vm);
        let vm = Vm::start(host, ram, &[]);
        let second = watch(vm.pid());
        ask(host, ram, &["wait", "running"]).success();
        let vm = hand_over(host, ram, vm);
        let third = watch(vm.pid());
        save(host, ram, vm);
        let peaks = [first, second, third].map(|it| it.join().unwrap());
        peaks.into_iter().fold(0.0, f64::max)
    });
    table.at_most(
        &format!("the runner's peak MiB, with {ram} of RAM"),
        peak,
        16.0,
    );
}

pub fn saves_and_moves(host: &Host, table: &mut Table) {
    compare(host, table, "idle", IDLE);
    compare(host, table, "busy", BUSY);
    memory(host, table, "1Gi");
    memory(host, table, "10Gi");
}
