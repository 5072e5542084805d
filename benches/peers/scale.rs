//! The cost of a VM among many, and of a disk among many.

use std::fs::File;

use crate::by_hand::Plan;
use crate::figures::{Samples, Table, interleaved};
use crate::machine::{self, Vm};
use crate::probe::{Probe, settle};
use crate::start::Runs;
use crate::support::{Host, SPEC, Value, json, merged};
use crate::usage;

const ROUNDS: usize = 15;

#[derive(Default)]
struct Cost {
    memory: Samples,
    descriptors: Samples,
}

impl Cost {
    fn add(&mut self, vm: &Vm) {
        // Until it has closed the socket on which it said that it is ready.
        settle();
        self.memory.add(usage::peak(vm.pid()));
        self.descriptors.add(usage::descriptors(vm.pid()));
    }

    fn show(&self, table: &Table, case: &str) {
        table.row(
            &format!("{case}: runner's peak resident"),
            &self.memory,
            "MiB",
        );
        table.row(&format!("{case}: descriptors"), &self.descriptors, "");
    }

    fn compare(&self, table: &mut Table, few: &Self) {
        let growth = self.memory.median() / few.memory.median();
        table.at_most("memory, times that with the fewest", growth, 1.10);
        let more = self.descriptors.median() - few.descriptors.median();
        table.at_most("descriptors more", more, 0.0);
    }
}

/// A VM with empty disks in a folder of its own, started once.
fn make_vm(host: &Host, name: &str, disks: usize, vm: Value) {
    let files: Vec<_> = (0..disks).map(|disk| format!("{disk}.raw")).collect();
    let list: Vec<_> = files.iter().map(|file| json!({"file": file})).collect();
    let spec = machine::spec(merged(json!({"disks": list}), vm));
    let spec = merged(spec, json!({"metadata": {"name": name}}));
    host.write(&format!("{name}/{SPEC}"), spec.to_string());
    for file in files {
        let disk = File::create(host.path(&format!("{name}/{file}"))).unwrap();
        disk.set_len(1 << 30).unwrap();
    }
    Vm::paused(host, name).0.stop();
}

pub fn vms(host: &Host, table: &mut Table) {
    const COUNTS: [usize; 3] = [1, 4, 16];
    let name = |index: usize| format!("vm{index}");
    for index in 0..16 {
        let display = json!({"display": {"spice": {"port": 5900 + index}}});
        make_vm(host, &name(index), 1, display);
    }

    let mut results = <[(Samples, Cost); 3]>::default();
    let mut others: Vec<Vm> = Vec::new();
    for turn in interleaved(COUNTS.len(), ROUNDS / 3) {
        while others.len() >= COUNTS[turn] {
            others.pop().unwrap().stop();
        }
        while others.len() + 1 < COUNTS[turn] {
            others.push(Vm::paused(host, &name(others.len() + 1)).0);
        }
        for _ in 0..3 {
            settle();
            let (vm, time) = Vm::paused(host, &name(0));
            results[turn].0.add(time);
            results[turn].1.add(&vm);
            vm.stop();
        }
    }
    others.into_iter().for_each(Vm::stop);

    for (count, (start, cost)) in COUNTS.iter().zip(&results) {
        table.row(&format!("{count} VMs: start of the last"), start, "ms");
        cost.show(table, &format!("{count} VMs"));
    }
    let [(alone, few), _, (among_many, many)] = &results;
    let growth = among_many.median() / alone.median();
    table.at_most("start, times that of the only VM", growth, 1.10);
    many.compare(table, few);
}

pub fn disks(host: &Host, table: &mut Table) {
    let mut probe = Probe::of_runs(host, "ours");
    let mut cases = [2, 20].map(|count| {
        let name = format!("{count}-disks");
        make_vm(host, &name, count, json!({"extraArgs": probe.arguments}));
        let plan = Plan::of(host, &name);
        (name, plan, <(Runs, Runs, Cost)>::default())
    });
    for turn in interleaved(4, ROUNDS) {
        let (name, plan, (ours, floor, cost)) = &mut cases[turn / 2];
        if turn % 2 == 0 {
            ours.of_runner(host, name, &mut probe);
            let (vm, _) = Vm::paused(host, name);
            cost.add(&vm);
            vm.stop();
            settle();
        } else {
            floor.by_hand(plan, &mut probe);
        }
    }

    for (name, _, (ours, floor, cost)) in &cases {
        table.row(&format!("{name}: start, vmrunner"), &ours.start, "ms");
        table.row(&format!("{name}: start, by hand"), &floor.start, "ms");
        cost.show(table, name);
    }
    let [(.., (_, _, few)), (.., (ours, floor, many))] = &cases;
    let ratio = ours.start.median() / floor.start.median();
    table.at_most("start with 20, times by hand", ratio, 1.10);
    many.compare(table, few);
}
