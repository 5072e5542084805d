//! Hosts and containers with a quirk.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::SystemTime;

use nix::sys::signal::kill;

use crate::common::*;
use crate::support::mounts::with_private_mounts;
use crate::support::*;
use crate::{mount, wrapped};

#[test]
#[ignore = "needs QEMU and root"]
fn a_memory_limit_below_the_maximum_ram_gets_a_warning() {
    let host = need!(host());
    host.write_spec(&empty_vm(
        json!({"maximumRam": "1Gi", "currentRam": "256Mi"}),
    ));
    with_private_mounts(|| {
        // The limit's files in both versions of cgroups, as a container sees them.
        run(&["mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup"]);
        fs::create_dir("/sys/fs/cgroup/memory").unwrap();
        for (limit, warns) in [(1024 * MIB, true), (4096 * MIB, false)] {
            for file in ["memory.max", "memory/memory.limit_in_bytes"] {
                fs::write(format!("/sys/fs/cgroup/{file}"), format!("{limit}\n")).unwrap();
            }
            let vm = start_paused(&host, &[]);
            assert_eq!(
                mentions(&vm.status()["warnings"], "memory limit is 1Gi"),
                warns
            );
            vm.expect_log("started");
            assert_eq!(vm.log().contains("OOM killer"), warns);
            end(vm);
        }

        // RAM that is not plugged takes nothing.
        let spec = |ram| json!({"minimumRam": "256Mi", "maximumRam": "8Gi", "currentRam": ram});
        host.write_spec(&empty_vm(spec("1Gi")));
        let mut vm = start_paused(&host, &[]);
        let warns = |status: Value| mentions(&status["warnings"], "memory limit was 4Gi");
        assert!(!warns(vm.status()));
        assert!(warns(vm.apply(&empty_vm(spec("4Gi")))));
        assert!(!warns(vm.apply(&empty_vm(spec("2Gi")))));
        end(vm);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_core_dump_of_qemu_leaves_out_the_guests_ram() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"maximumRam": "333Mi"})));
    let vm = start_paused(&host, &[]);
    let maps = fs::read_to_string(format!("/proc/{}/smaps", vm.status()["pids"]["qemu"])).unwrap();
    let (_, ram) = maps.split_once(&format!(" {} kB", 333 * 1024)).unwrap();
    let flags = ram.lines().find(|line| line.starts_with("VmFlags:"));
    assert_contains(flags.unwrap(), " dd");
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn only_the_disk_that_cannot_have_o_direct_is_cached() {
    let host = need!(host());
    host.write("backing", vec![0; 1 << 20]);
    let device = need!(mounts::LoopDevice::on(&host.path("backing")));
    let disks = json!([{"file": "ram/disk.raw", "size": "1Mi"}, {"hostDevice": device.path}]);
    host.write_spec(&empty_vm(json!({"disks": disks})));
    with_private_mounts(|| {
        mount(&host, "ram", "ramfs", "rw");
        let vm = start_paused(&host, &[]);
        assert!(mentions(
            &vm.status()["warnings"],
            "ram/disk.raw refuses O_DIRECT"
        ));
        let nodes = vm.client(&["qmp", "query-named-block-nodes"]).json();
        let is_direct = |driver: &str| {
            let mut nodes = nodes.as_array().unwrap().iter();
            nodes.find(|node| node["drv"] == driver).unwrap()["cache"]["direct"] == true
        };
        assert!(!is_direct("file") && is_direct("host_device"));
        end(vm);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn raw_files_of_odd_sizes_work_and_keep_them() {
    let host = need!(host());
    let sizes = [1000, 512 * 1001, 4096 * 100];
    let names = || {
        ["", "ram/"]
            .into_iter()
            .flat_map(|folder| sizes.map(|size| (format!("{folder}{size}"), size)))
    };
    let disks: Vec<_> = names().map(|(name, _)| json!({"file": name})).collect();
    host.write_spec(&empty_vm(json!({"disks": disks})));
    with_private_mounts(|| {
        // Where tmpfs allows O_DIRECT, QEMU takes it to need whole pages.
        mount(&host, "ram", "tmpfs", "rw");
        names().for_each(|(name, size)| fs::write(host.path(&name), vec![1; size]).unwrap());
        let vm = start_paused(&host, &[]);
        assert!(mentions(&vm.status()["warnings"], "ram/1000 "));
        end(vm);
        names().for_each(|(name, size)| assert_eq!(host.read(&name).len(), size));
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn as_pid_1_it_reaps_orphans_and_hears_sigterm() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    let unshare = ["unshare", "--pid", "--fork", "--mount-proc"];
    let mut vm = host.start(wrapped(&unshare, &host.run_command()).arg("--paused"));
    assert_eq!(vm.wait_status("/state", "paused")["pids"]["runner"], 1);
    let runner = process_named(&host, "vmrunner");

    let script = "for n in $(seq 20); do sleep 1000 >/dev/null 2>&1 & done";
    run(&[
        "nsenter",
        "--pid",
        "--target",
        &runner.to_string(),
        "sh",
        "-c",
        script,
    ]);
    wait_until("the orphans", || {
        processes_named(&host, "sleep").len() == 20
    });
    let orphans = processes_named(&host, "sleep");
    for orphan in &orphans {
        assert_eq!(process_status(*orphan, "PPid"), runner.to_string());
        kill(*orphan, Signal::SIGKILL).unwrap();
    }
    let is_reaped = |pid| !Path::new(&format!("/proc/{pid}")).exists();
    wait_until("no zombie to be left", || orphans.iter().all(is_reaped));
    assert_eq!(vm.status()["state"], "paused");

    kill(runner, Signal::SIGTERM).unwrap();
    assert_eq!(vm.wait_exit(), 0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn signals_that_the_parent_blocked_or_ignored_are_heard() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    let parent = ["env", "--block-signal", "--ignore-signal"];
    let mut vm = host.start(wrapped(&parent, &host.run_command()).arg("--paused"));
    vm.wait_status("/state", "paused");
    end(vm);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn config_map_swaps_count_by_content_not_by_time() {
    let host = need!(host());
    let swap = |generation: &str, cpus: u64, password: &str| {
        let vm = json!({"currentCpus": cpus, "drives": [], "display": {"spice": {}}});
        for (name, content) in [
            (SPEC, &*runner_config(vm).to_string()),
            ("display-password", password),
        ] {
            let name = format!("{generation}/{name}");
            host.write(&name, content);
            let file = File::open(host.path(&name)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        symlink(generation, host.path("..data_tmp")).unwrap();
        fs::rename(host.path("..data_tmp"), host.path("..data")).unwrap();
    };
    swap("..1", 1, "one");
    for name in [SPEC, "display-password"] {
        symlink(format!("..data/{name}"), host.path(name)).unwrap();
    }
    let mut vm = start_paused(&host, &[]);

    swap("..2", 2, "one");
    assert_eq!(
        vm.wait_status("/cpus/desired", 2)["spice"]["passwordsSet"],
        1
    );
    swap("..3", 2, "two");
    vm.wait_status("/spice/passwordsSet", 2);
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_change_that_raises_no_event_is_found_all_the_same() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({})));
    host.write("other", empty_vm(json!({"currentCpus": 2})).to_string());
    with_private_mounts(|| {
        let mut vm = start_paused(&host, &[]);
        // inotify does not report a mount.
        run(&["mount", "--bind", &host.path("other"), &host.path(SPEC)]);
        vm.wait_status("/cpus/desired", 2);
        end(vm);
    });
}
