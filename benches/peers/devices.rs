//! Devices that come and go, and what the ports for them cost a boot.

use std::fs::File;

use crate::edits::swap_spec;
use crate::figures::{Samples, Table, interleaved};
use crate::libvirt::{DOMAIN, Libvirt};
use crate::machine::{self, Vm};
use crate::probe::{Probe, now, settle};
use crate::support::{BOOT_DISK, Finished, Host, RUNTIME_DIR, SPEC, Value, json, manifest, run};
use crate::usage;

const SPARE_PORTS: usize = 8;

pub fn ask(host: &Host, folder: &str, words: &[&str]) -> Finished {
    let directory = host.path(&format!("{folder}/{RUNTIME_DIR}"));
    Finished::of(
        host.vmrunner()
            .args(words)
            .args(["--runtime-dir", &directory]),
    )
}

fn empty_disk(host: &Host, name: &str) -> String {
    let path = host.path(name);
    File::create(&path).unwrap().set_len(1 << 30).unwrap();
    run(&["chmod", "666", &path]);
    path
}

pub fn new_disk(host: &Host, table: &mut Table) {
    let mut probes = ["ours", "libvirt"].map(|name| Probe::new(host, name, &[]));
    let libvirt = Libvirt::start(host, &probes[1].arguments);
    host.bootable_disk(BOOT_DISK, "");
    let mut times = <[Samples; 2]>::default();
    for _ in 0..3 {
        let mut disks = [(); 2].map(|()| vec![json!({"file": BOOT_DISK})]);
        swap_spec(host, &probes[0], json!({}));
        let (vm, _) = Vm::paused(host, ".");
        libvirt.create(&["--paused"]);
        probes.iter().for_each(Probe::follow_commands);
        for turn in interleaved(2, SPARE_PORTS) {
            let (probe, disks) = (&mut probes[turn], &mut disks[turn]);
            let target = format!("vd{}", &"abcdefghi"[disks.len()..][..1]);
            let file = empty_disk(host, &format!("{target}-{turn}.raw"));
            disks.push(json!({"file": file}));
            settle();
            probe.skip_all();
            let mut asked = now();
            if turn == 0 {
                asked = swap_spec(host, probe, json!({"disks": disks}));
            } else {
                let options = ["--live", "--subdriver=raw", "--cache=none", "--io=native"];
                libvirt.virsh(&[&["attach-disk", DOMAIN, &file, &target], &options[..]].concat());
            }
            times[turn].add(probe.device_added() - asked);
        }
        ask(host, ".", &["wait", "applied"]).success();
        vm.stop();
        libvirt.virsh(&["destroy", DOMAIN]);
    }

    let [ours, virsh] = times;
    table.row("new disk: spec swap", &ours, "ms");
    table.row("new disk: virsh attach-disk --live", &virsh, "ms");
    table.at_most("times virsh", ours.median() / virsh.median(), 0.5);
}

pub fn boot(host: &Host, table: &mut Table) {
    // Revision 2 has 4M firmware by default, and revision 1 has 2M.
    let cases = [
        ("uefi", 1),
        ("uefi-4m", 1),
        ("uefi", 2),
        ("bios", 1),
        ("bios", 2),
    ];
    let folders = cases.map(|(firmware, revision)| {
        let folder = format!("{firmware}-{revision}");
        let nic = json!({"user": {"restrict": true}});
        let vm = json!({"firmware": firmware, "hardwareRevision": revision, "networks": [nic]});
        host.write(&format!("{folder}/{SPEC}"), machine::spec(vm).to_string());
        host.bootable_disk(&format!("{folder}/{BOOT_DISK}"), "");
        folder
    });
    let seconds_of = |folder: &String| {
        let vm = Vm::start(host, folder, &[]);
        ask(host, folder, &["wait", "booted"]).success();
        let time = now() - vm.started;
        ask(host, folder, &["stop"]).success();
        vm.exited();
        time / 1e3
    };
    // The firmware's first run sets up its variables.
    for folder in &folders[..3] {
        seconds_of(folder);
    }
    let mut times = <[Samples; 5]>::default();
    for turn in interleaved(folders.len(), 7) {
        times[turn].add(seconds_of(&folders[turn]));
    }
    for (name, times) in folders.iter().zip(&times) {
        table.row(&format!("boot: {name}"), times, "s");
    }
    for (old, new) in [(0, 2), (1, 2), (3, 4)] {
        let ratio = times[new].median() / times[old].median();
        table.at_most(
            &format!("{} times {}", folders[new], folders[old]),
            ratio,
            1.05,
        );
    }
}

pub fn cycles(host: &Host, table: &mut Table) {
    host.network.add_bridge("br0", 1500);
    host.guest_disk(BOOT_DISK, "");
    let boot = json!({"file": BOOT_DISK});
    let more = json!({
        "disks": [boot, {"file": empty_disk(host, "data.raw")}],
        "networks": [{"tap": {}}, {"user": {"forwards": [{"hostPort": 2222, "guestPort": 22}]}}],
    });
    host.write_spec(&manifest(json!({})));
    let mut vm = host.boot();
    let qemu: u32 = serde_json::from_value(vm.status()["pids"]["qemu"].take()).unwrap();
    let processes = [
        ("runner", vm.pid().as_raw().cast_unsigned()),
        ("QEMU", qemu),
    ];
    let count = "ls /sys/block /sys/class/net | grep -c '^vd\\|^eth'";
    let mut change_to = |devices: &Value, seen: &str| {
        vm.apply(&manifest(devices.clone()));
        vm.wait_sh(count, seen);
        vm.client(&["wait", "applied"]).success();
    };

    let mut readings = Vec::new();
    for cycle in 1..=200 {
        change_to(&more, "4");
        change_to(&json!({}), "1");
        if [20, 200].contains(&cycle) {
            // QEMU frees a device a moment after it has gone.
            (0..10).for_each(|_| settle());
            readings.push(processes.map(|(name, pid)| {
                let (memory, open) = (usage::private(pid), usage::descriptors(pid));
                table.single(&format!("{cycle} cycles: {name}, private"), memory, "MiB");
                table.single(&format!("{cycle} cycles: {name}, descriptors"), open, "");
                (memory, open)
            }));
        }
    }
    vm.shut_down();
    for (index, (name, _)) in processes.iter().enumerate() {
        let (early, late) = (readings[0][index], readings[1][index]);
        let growth = late.0 / early.0;
        table.at_most(&format!("{name}: memory, times that after 20"), growth, 1.1);
        table.at_most(&format!("{name}: descriptors more"), late.1 - early.1, 0.0);
    }
}
