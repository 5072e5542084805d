//! Edits of the spec: how soon one takes effect, and what many leave behind.

use std::fs;
use std::os::unix::fs::symlink;

use crate::figures::{Samples, Table, interleaved};
use crate::libvirt::{DOMAIN, Libvirt};
use crate::machine::{self, MOST_CPUS, Vm};
use crate::probe::{Probe, now, settle};
use crate::support::{BOOT_DISK, Finished, Host, SPEC, Value, json, merged, wait_until};
use crate::usage;

/// Writes the files as the kubelet writes a ConfigMap's. Returns the time just before the swap.
pub fn swap(host: &Host, files: &[(&str, &str)]) -> f64 {
    let (data, link) = (host.path("..data"), host.path("..data_tmp"));
    let old = fs::canonicalize(&data).ok();
    let new = format!("..{}", now());
    for (name, content) in files {
        host.write(&format!("{new}/{name}"), content);
    }
    symlink(new, &link).unwrap();
    let time = now();
    fs::rename(link, data).unwrap();
    match old {
        Some(old) => fs::remove_dir_all(old).unwrap(),
        None => {
            for (name, _) in files {
                symlink(format!("..data/{name}"), host.path(name)).unwrap();
            }
        }
    }
    time
}

pub fn swap_spec(host: &Host, probe: &Probe, vm: Value) -> f64 {
    let spec = machine::spec(merged(json!({"extraArgs": probe.arguments}), vm));
    swap(host, &[(SPEC, &spec.to_string())])
}

pub fn new_cpu(host: &Host, table: &mut Table) {
    let mut probes = ["ours", "libvirt"].map(|name| Probe::new(host, name, &[]));
    let libvirt = Libvirt::start(host, &probes[1].arguments);
    host.bootable_disk(BOOT_DISK, "");
    swap_spec(host, &probes[0], json!({}));
    let (vm, _) = Vm::paused(host, ".");
    libvirt.create(&["--paused"]);
    probes.iter().for_each(Probe::follow_commands);

    let mut times = <[Samples; 2]>::default();
    let mut counts = [1; 2];
    for turn in interleaved(2, MOST_CPUS as usize - 1) {
        settle();
        let probe = &mut probes[turn];
        probe.skip_all();
        counts[turn] += 1;
        let mut asked = now();
        if turn == 0 {
            asked = swap_spec(host, probe, json!({"currentCpus": counts[turn]}));
        } else {
            libvirt.virsh(&["setvcpus", DOMAIN, &counts[turn].to_string(), "--live"]);
        }
        times[turn].add(probe.device_added() - asked);
    }
    wait_until("all CPUs", || status(host)["cpus"]["current"] == counts[0]);
    vm.stop();

    let [ours, virsh] = times;
    table.row("new CPU: spec swap", &ours, "ms");
    table.row("new CPU: virsh setvcpus --live", &virsh, "ms");
    table.at_most("times virsh", ours.median() / virsh.median(), 0.5);
}

pub fn many_edits(host: &Host, table: &mut Table) {
    let mut probe = Probe::new(host, "ours", &["virtio_balloon_to_target"]);
    host.bootable_disk(BOOT_DISK, "");
    swap_spec(host, &probe, json!({}));
    let (vm, _) = Vm::paused(host, ".");

    let mut readings = Vec::new();
    for edit in 1..=10_000_u64 {
        // No two are alike, and each must reach QEMU.
        let ram = (256 << 20) + edit * 4096;
        swap_spec(host, &probe, json!({"currentRam": ram.to_string()}));
        probe.next(|line| line.contains(&format!("{ram:#x}")));
        if [1_000, 10_000].contains(&edit) {
            assert_eq!(status(host)["specsApplied"], edit + 1);
            settle();
            let (memory, open) = (usage::private(vm.pid()), usage::descriptors(vm.pid()));
            table.single(&format!("{edit} edits: private memory"), memory, "MiB");
            table.single(&format!("{edit} edits: descriptors"), open, "");
            readings.push((memory, open));
        }
    }
    vm.stop();
    let (early, late) = (readings[0], readings[1]);
    table.at_most("memory, times that after 1,000", late.0 / early.0, 1.05);
    table.at_most("descriptors more", late.1 - early.1, 0.0);
}

fn status(host: &Host) -> Value {
    Finished::of(&mut host.client(&["status", "--json"])).json()
}
