//! CPUs and RAM of a running guest.

use crate::support::*;

fn set_cpus(vm: &mut Runner, count: u64) {
    vm.apply(&manifest(json!({"maximumCpus": 6, "currentCpus": count})));
}

fn wait_for_cpus(vm: &mut Runner, count: u64) {
    vm.wait_sh("show cpus", &count.to_string());
    vm.wait_status("/cpus/current", count);
}

fn boot<'a>(host: &'a Host, cpus: u64, options: &[&str]) -> Runner<'a> {
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"maximumCpus": 6, "currentCpus": cpus})));
    let mut vm = host.boot_with(options);
    assert_eq!(vm.sh("show cpus"), cpus.to_string());
    vm
}

#[test]
#[ignore = "needs QEMU and root"]
fn cpus_are_added_up_to_the_running_maximum() {
    let host = need!(Host::new());
    let mut vm = boot(&host, 2, &[]);

    set_cpus(&mut vm, 3);
    wait_for_cpus(&mut vm, 3);

    set_cpus(&mut vm, 8);
    wait_for_cpus(&mut vm, 6);
    let status = vm.status();
    assert_eq!(status["cpus"]["maximum"], 6);
    assert!(mentions(&status["restartRequired"], "Cpus"), "{status}");
    vm.shut_down();
}

/// Under TCG that takes QEMU 10.
fn qemu_that_removes_cpus() -> Result<String, skip::Lack> {
    if fixtures::under_kvm() {
        Ok("qemu-system-x86_64".into())
    } else {
        fixtures::qemu10()
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn cpus_go_from_one_to_four_and_back() {
    let host = need!(Host::new());
    let qemu = need!(qemu_that_removes_cpus());
    let mut vm = boot(&host, 1, &["--qemu", &qemu]);

    for count in [4, 1] {
        set_cpus(&mut vm, count);
        wait_for_cpus(&mut vm, count);
    }

    // Under TCG, QEMU survives only five additions to this machine, and three are used up.
    set_cpus(&mut vm, 4);
    if fixtures::under_kvm() {
        wait_for_cpus(&mut vm, 4);
        vm.wait_status("/cpus/reason", Value::Null);
    } else {
        wait_for_cpus(&mut vm, 3);
        vm.wait_status_that("a reason", |s| {
            s["cpus"]["reason"].to_string().contains("TCG")
        });
    }
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn cpus_are_removed_on_qemu_10() {
    let host = need!(Host::new());
    let qemu10 = need!(fixtures::qemu10());
    let mut vm = boot(&host, 2, &["--qemu", &qemu10]);

    // One that was added, then one that was there from the start, then back.
    for count in [3, 2, 1, 2] {
        set_cpus(&mut vm, count);
        wait_for_cpus(&mut vm, count);
    }
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_removal_that_would_crash_an_old_qemu_is_reported_as_unmet() {
    let host = need!(Host::new());
    let old = fixtures::system_qemu_major() < 10;
    need!(old.then_some(()).ok_or("needs a QEMU before 10"));
    need!((!fixtures::under_kvm()).then_some(()).ok_or("is about TCG"));
    let mut vm = boot(&host, 2, &[]);

    set_cpus(&mut vm, 1);
    let status = vm.wait_status_that("a reason", |s| s["cpus"]["reason"].is_string());
    assert_contains(&status["cpus"]["reason"].to_string(), "TCG");
    assert_eq!(status["cpus"]["current"], 2);
    assert_eq!(status["cpus"]["desired"], 1);
    assert_eq!(vm.sh("show cpus"), "2");

    // It holds up no later change.
    set_cpus(&mut vm, 3);
    wait_for_cpus(&mut vm, 3);
    vm.wait_status("/cpus/reason", Value::Null);
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn ram_follows_the_spec_while_the_guest_has_a_balloon_driver() {
    let with_ram =
        |mib: u64| manifest(json!({"maximumRam": "768Mi", "currentRam": format!("{mib}Mi")}));
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&with_ram(640));

    let mut vm = host.boot();
    vm.wait_status("/ram/current", 640 * MIB);
    let held_by_kernel = 640 - vm.sh("show ram").parse::<u64>().unwrap();
    assert!(held_by_kernel < 128, "{held_by_kernel}");

    for mib in [384, 768] {
        vm.apply(&with_ram(mib));
        vm.wait_status("/ram/current", mib * MIB);
        vm.wait_sh("show ram", &(mib - held_by_kernel).to_string());
    }

    vm.sh("rmmod virtio_balloon");
    vm.apply(&with_ram(512));
    let status = vm.wait_status_that("a reason", |s| s["ram"]["reason"].is_string());
    assert_eq!(status["ram"]["current"], 768 * MIB);
    assert_eq!(status["ram"]["desired"], 512 * MIB);

    vm.sh("modprobe virtio_balloon");
    vm.wait_sh("show ram", &(512 - held_by_kernel).to_string());
    vm.wait_status("/ram/reason", Value::Null);

    // A reset empties the balloon, though QEMU goes on giving the old size.
    for command in ["pause", "reset"] {
        vm.client(&[command]).success();
    }
    vm.wait_status("/ram/current", 768 * MIB);
    vm.client(&["resume"]).success();
    vm.wait_ready();
    vm.wait_status("/ram/current", 512 * MIB);
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn qemu_fills_the_open_level_of_a_topology() {
    let host = need!(Host::for_waiting());
    let qemu10 = need!(fixtures::qemu10());
    // Then the sockets, cores and threads that QEMU makes of it.
    let cases = [
        (json!({"sockets": 1}), json!({"currentCpus": 4}), [1, 4, 1]),
        (
            json!({"coresPerDie": 2}),
            json!({"maximumCpus": 6}),
            [3, 2, 1],
        ),
        (
            json!({"sockets": 2, "coresPerDie": 2}),
            json!({"maximumCpus": 8}),
            [2, 2, 2],
        ),
        (
            json!({"diesPerSocket": 2}),
            json!({"currentCpus": 6}),
            [1, 3, 1],
        ),
    ];
    for (topology, counts, levels) in cases {
        let nested = json!({"cpuTopology": topology, "disks": []});
        let flat = merged(topology, json!({"drives": []}));
        for (qemu, spec) in [
            (
                "qemu-system-x86_64",
                runner_config(merged(flat, counts.clone())),
            ),
            (&qemu10, manifest(merged(nested, counts))),
        ] {
            host.write_spec(&spec);
            let mut vm = host.start(host.run_command().args(["--paused", "--qemu", qemu]));
            let status = vm.wait_status("/state", "paused");
            let slots = vm.client(&["qmp", "query-hotpluggable-cpus"]).json();
            let slots = slots.as_array().unwrap();
            assert_eq!(status["cpus"]["maximum"], slots.len());
            let count = |id| {
                let ids = slots.iter().filter_map(|slot| slot["props"][id].as_u64());
                ids.max().unwrap() + 1
            };
            assert_eq!(
                ["socket-id", "core-id", "thread-id"].map(count),
                levels,
                "{spec}"
            );
            vm.signal(Signal::SIGTERM);
            assert_eq!(vm.wait_exit(), 0);
        }
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_gets_added_cpus_as_cores_of_its_one_socket() {
    let host = need!(Host::new());
    let with_cpus =
        |count| runner_config(json!({"sockets": 1, "maximumCpus": 3, "currentCpus": count}));
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&with_cpus(1));
    let mut vm = host.boot();
    assert_eq!(vm.apply(&with_cpus(3))["restartRequired"], json!([]));
    wait_for_cpus(&mut vm, 3);
    let ids = |name| format!("cat /sys/devices/system/cpu/cpu?/topology/{name} | sort | xargs");
    assert_eq!(vm.sh(&ids("physical_package_id")), "0 0 0");
    assert_eq!(vm.sh(&ids("core_id")), "0 1 2");
    vm.shut_down();
}
