//! Resident memory and wake-ups, with a guest that has booted and says nothing.

use std::thread::sleep;
use std::time::Duration;

use crate::figures::{Samples, Table, capped};
use crate::libvirt::{DOMAIN, Libvirt};
use crate::machine;
use crate::support::{BOOT_DISK, Host, Runner, json};
use crate::usage;

const ROUNDS: usize = 3;
/// Several of the runner's heartbeats.
const WATCH_SECONDS: u64 = 240;

pub fn alone(host: &Host, table: &mut Table) {
    host.write_spec(&machine::spec(json!({})));
    measure(host, table, 1.0 / 8.0, Duration::ZERO, || host.boot());
}

/// `share` is the most of libvirt's memory that the runner may take. Wake-ups are counted from
/// `calm` after the boot.
pub fn measure<'host>(
    host: &'host Host,
    table: &mut Table,
    share: f64,
    calm: Duration,
    boot: impl Fn() -> Runner<'host>,
) {
    host.guest_disk(BOOT_DISK, "");
    let [mut peak, mut booted, mut private, mut theirs] = <[Samples; 4]>::default();
    let (mut wake_ups, mut idle, mut backstop) = (0.0, 0.0, 0.0);
    let rounds = capped("VMRUNNER_BENCH_ROUNDS", ROUNDS);
    let watch = Duration::from_secs(capped("VMRUNNER_BENCH_WATCH", WATCH_SECONDS));
    for round in 1..=rounds {
        let libvirt = Libvirt::start(host, &[]);
        libvirt.create(&["--paused"]);
        let mut runner = boot();
        runner.wait_status("/guest/booted", true);
        let pid = runner.pid().as_raw().cast_unsigned();
        let total = |measure| usage::of_runner(pid, measure);
        sleep(Duration::from_secs(1));
        booted.add(total(usage::resident));
        if round == rounds {
            sleep(calm.min(watch));
            let before = total(usage::sleeps);
            // Periodic work maps code again, so the highest reading counts.
            for _ in 0..watch.as_secs() {
                sleep(Duration::from_secs(1));
                idle = total(usage::resident).max(idle);
            }
            wake_ups = (total(usage::sleeps) - before) / watch.as_secs_f64();
            backstop = total(usage::resident) - usage::resident(pid);
        }
        peak.add(usage::peak(pid));
        private.add(total(usage::private));
        theirs.add(libvirt.resident());
        runner.shut_down();
        libvirt.virsh(&["destroy", DOMAIN]);
    }

    table.row("resident: the runner's peak, at its start", &peak, "MiB");
    table.row("resident: vmrunner, 1 s after the boot", &booted, "MiB");
    table.single("resident: vmrunner, the most while idle", idle, "MiB");
    table.single("resident: of that, the backstop", backstop, "MiB");
    table.row("resident: vmrunner, the private part", &private, "MiB");
    table.row("resident: libvirtd and virtlogd", &theirs, "MiB");
    table.at_most(
        "share of libvirt's",
        idle.max(booted.median()) / theirs.median(),
        share,
    );
    table.at_most("idle wake-ups a second", wake_ups, 0.1);
}
