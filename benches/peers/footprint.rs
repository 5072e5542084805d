//! Memory and wake-ups, with a guest that has booted and says nothing.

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
    measure(host, table, 2.0, Duration::ZERO, || host.boot());
}

/// `most` is the private memory that the runner may take, in MiB. Wake-ups are counted from
/// `calm` after the boot.
pub fn measure<'host>(
    host: &'host Host,
    table: &mut Table,
    most: f64,
    calm: Duration,
    boot: impl Fn() -> Runner<'host>,
) {
    host.bootable_disk(BOOT_DISK, "");
    let [mut peak, mut private, mut backstop] = <[Samples; 3]>::default();
    let [mut their_resident, mut their_private] = <[Samples; 2]>::default();
    let mut wake_ups = 0.0;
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
        if round == rounds {
            sleep(calm.min(watch));
            let before = total(usage::sleeps);
            sleep(watch);
            wake_ups = (total(usage::sleeps) - before) / watch.as_secs_f64();
        }
        peak.add(usage::peak(pid));
        private.add(total(usage::private));
        backstop.add(total(usage::private) - usage::private(pid));
        their_resident.add(libvirt.total(usage::resident));
        their_private.add(libvirt.total(usage::private));
        runner.shut_down();
        libvirt.virsh(&["destroy", DOMAIN]);
    }

    table.row("private: vmrunner", &private, "MiB");
    table.row("private: of that, the backstop", &backstop, "MiB");
    table.row("private: libvirtd and virtlogd", &their_private, "MiB");
    table.row("resident: vmrunner, at its peak", &peak, "MiB");
    table.row("resident: libvirtd and virtlogd", &their_resident, "MiB");
    table.at_most("private MiB", private.median(), most);
    table.at_most("idle wake-ups a second", wake_ups, 0.1);
}
