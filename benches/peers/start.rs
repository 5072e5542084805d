//! From exec until the guest's CPUs run, and from its power-off until all has exited.

use std::fs;

use crate::by_hand::Plan;
use crate::figures::{Samples, Table, interleaved};
use crate::libvirt::Libvirt;
use crate::machine::{self, Vm};
use crate::probe::{Probe, now, settle};
use crate::support::{BOOT_DISK, DATA_DIR, Host, json};

const ROUNDS: usize = 25;

#[derive(Default)]
pub struct Runs {
    pub start: Samples,
    pub exit: Samples,
}

impl Runs {
    pub fn of_runner(&mut self, host: &Host, folder: &str, probe: &mut Probe) {
        let vm = Vm::start(host, folder, &[]);
        self.follow(probe, vm.started, || vm.exited());
    }

    pub fn by_hand(&mut self, plan: &Plan, probe: &mut Probe) {
        let vm = plan.start();
        self.follow(probe, vm.started, || vm.exited());
    }

    fn follow(&mut self, probe: &mut Probe, started: f64, exited: impl FnOnce() -> f64) {
        self.start.add(probe.running() - started);
        let off = probe.power_off();
        self.exit.add(exited() - off);
        settle();
    }
}

pub fn start_and_exit(host: &Host, table: &mut Table) {
    let mut probe = Probe::of_runs(host, "ours");
    let mut its_probe = Probe::of_runs(host, "libvirt");
    let libvirt = Libvirt::start(host, &its_probe.arguments);
    host.bootable_disk(BOOT_DISK, "");
    let disks = json!([{"file": host.path(BOOT_DISK)}]);
    let spec = machine::spec(json!({"extraArgs": probe.arguments, "disks": disks}));
    host.write_spec(&spec);
    host.write("new/config.yaml", spec.to_string());
    Runs::default().of_runner(host, ".", &mut probe);
    let plan = Plan::of(host, ".");
    let never_held = plan.clone().never_held();

    let [mut ours, mut floor, mut unheld, mut first] = <[Runs; 4]>::default();
    let mut virsh = Samples::default();
    for turn in interleaved(5, ROUNDS) {
        match turn {
            0 => ours.of_runner(host, ".", &mut probe),
            1 => floor.by_hand(&plan, &mut probe),
            2 => unheld.by_hand(&never_held, &mut probe),
            3 => {
                first.of_runner(host, "new", &mut probe);
                fs::remove_dir_all(host.path(&format!("new/{DATA_DIR}"))).unwrap();
            }
            _ => {
                let started = now();
                libvirt.create(&[]);
                virsh.add(its_probe.running() - started);
                its_probe.power_off();
                libvirt.wait_until_gone();
                settle();
            }
        }
    }

    table.row("start: vmrunner", &ours.start, "ms");
    table.row("start: vmrunner, a VM's first", &first.start, "ms");
    table.row("start: by hand", &floor.start, "ms");
    table.row("start: by hand, without -S and cont", &unheld.start, "ms");
    table.row("start: virsh create", &virsh, "ms");
    let start = ours.start.median();
    table.at_most("times by hand", start / floor.start.median(), 1.10);
    table.at_most("times virsh create", start / virsh.median(), 1.0);
    table.row("exit: vmrunner", &ours.exit, "ms");
    table.row("exit: by hand", &floor.exit, "ms");
    let more = ours.exit.median() - floor.exit.median();
    table.at_most("ms more than by hand", more, 10.0);
}
