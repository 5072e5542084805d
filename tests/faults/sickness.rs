//! A VM that goes on running while something is wrong: the status, the log and the metrics say so,
//! and stop saying so once it is mended.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::common::*;
use crate::support::mounts::with_private_mounts;
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;
use crate::{LISTEN, http_get};

fn metric(kind: &str, count: usize) -> String {
    format!("vmrunner_ailments{{kind=\"{kind}\"}} {count}\n")
}

#[track_caller]
fn await_ailment(vm: &mut Runner, kind: &str, words: &str) {
    let has_it = |status: &Value| {
        let mut all = status["ailments"].as_array().unwrap().iter();
        all.any(|it| it["kind"] == kind && it["message"].as_str().unwrap().contains(words))
    };
    let status = vm.wait_status_that(words, has_it);
    assert!(mentions(&status["warnings"], words));
    assert_contains(&http_get("/metrics"), &metric(kind, 1));
}

#[track_caller]
fn await_health(vm: &mut Runner, kind: &str) {
    vm.wait_status("/ailments", json!([]));
    assert_contains(&http_get("/metrics"), &metric(kind, 0));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_tap_goes_back_on_a_bridge_that_is_made_again() {
    let host = need!(host());
    host.network.add_bridge("br0", 1450);
    let nic = json!({"name": "lan", "tap": {"bridge": "br0"}});
    host.write_spec(&guest_vm(json!({"networks": [nic]})));
    let mut vm = host.boot_with(&["--listen", LISTEN]);
    vm.sh("ip address replace 192.168.76.2/24 dev eth0 && ip link set eth0 up");
    let answer = ask_guest(GUEST_ON_BRIDGE);
    let tap = host.network.taps()[0]["ifname"]
        .as_str()
        .unwrap()
        .to_owned();

    run(&["ip", "link", "delete", "br0"]);
    vm.expect_log("network lan is cut off: bridge br0 is gone");
    await_ailment(&mut vm, "networkDown", "bridge br0 is gone");
    host.network.add_bridge("br0", 1450);
    await_health(&mut vm, "networkDown");
    vm.sh("ip neigh flush dev eth0");
    assert_eq!(ask_guest(GUEST_ON_BRIDGE), answer);

    run(&["ip", "link", "set", &tap, "nomaster"]);
    wait_until("the tap to be back", || {
        host.network.taps()[0]["master"] == "br0"
    });
    for name in ["br0", &tap] {
        run(&["ip", "link", "set", name, "down"]);
        await_ailment(&mut vm, "networkDown", &format!("{name} is down"));
        run(&["ip", "link", "set", name, "up"]);
        await_health(&mut vm, "networkDown");
    }
    run(&["ip", "link", "add", "other", "up", "type", "bridge"]);
    run(&["ip", "link", "set", &tap, "master", "other"]);
    await_ailment(&mut vm, "networkDown", "moved to another bridge");
    run(&["ip", "link", "delete", &tap]);
    await_ailment(&mut vm, "networkDown", "was deleted");
    vm.shut_down();
}

/// Serves `name` over FUSE. While the process is stopped, the storage hangs.
fn stoppable_disk(host: &Host, name: &str) -> Process {
    host.write(name, "");
    host.write("behind.raw", vec![0; 4 << 20]);
    let (behind, front) = (host.path("behind.raw"), host.path(name));
    let daemon = Process::spawn(Command::new("qemu-storage-daemon").args([
        "--blockdev",
        &format!("driver=file,node-name=file,filename={behind}"),
        "--export",
        &format!("type=fuse,id=out,node-name=file,writable=on,mountpoint={front}"),
    ]));
    wait_until("the export", || fs::metadata(&front).unwrap().len() > 0);
    daemon
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_disk_whose_storage_hangs_is_named() {
    let host = need!(host());
    need!(skip::program("qemu-storage-daemon"));
    need!(fs::metadata("/dev/fuse").map_err(|_| "needs /dev/fuse"));
    let disks = json!([{"file": "fine.raw", "size": "1Mi"}, {"name": "slow", "file": "slow.raw"}]);
    let spec = json!({"disks": disks, "maximumCpus": 2, "powerdownTimeout": 4});
    host.write_spec(&guest_vm(spec));
    with_private_mounts(|| {
        let mut storage = stoppable_disk(&host, "slow.raw");
        let mut vm = host.boot_with(&["--listen", LISTEN]);
        let mut hang = |vm: &mut Runner, signal| {
            storage.signal(signal);
            if signal == Signal::SIGSTOP {
                vm.sh("(dd if=/dev/zero of=/dev/vdb bs=4k count=1 conv=fsync &>/dev/null &)");
                vm.wait_sh("awk '{print $2}' /sys/block/vdb/inflight", "1");
            }
        };
        hang(&mut vm, Signal::SIGSTOP);
        await_ailment(&mut vm, "diskStalled", "disk slow does not answer");
        assert_eq!(vm.status()["ailments"].as_array().unwrap().len(), 1);
        assert_eq!(vm.sh("echo alive"), "alive");
        hang(&mut vm, Signal::SIGCONT);
        await_health(&mut vm, "diskStalled");

        // Nobody asks for the status this time.
        hang(&mut vm, Signal::SIGSTOP);
        vm.signal(Signal::SIGTERM);
        wait_until("the second report", || {
            vm.log().matches("ERROR the storage of disk slow").count() == 2
        });
        vm.expect_log("QEMU did not end on SIGTERM");
        // A process cannot close a file on FUSE without an answer.
        hang(&mut vm, Signal::SIGCONT);
        assert_eq!(vm.wait_exit(), 4);
        let log = vm.log();
        let (_, last_words) = log.split_once("stopped by force").unwrap();
        assert_contains(last_words, "disk slow does not answer");
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_corrupt_image_is_named_with_its_remedy() {
    let host = need!(host());
    let image = host.path("data.qcow2");
    run(&["qemu-img", "create", "-f", "qcow2", &image, "1G"]);
    // The second entry of the L1 table leads to the middle of a cluster.
    let file = File::options().read(true).write(true).open(&image).unwrap();
    let mut table = [0; 8];
    file.read_exact_at(&mut table, 40).unwrap();
    (file.write_all_at(&0x1_0200_u64.to_be_bytes(), u64::from_be_bytes(table) + 8)).unwrap();
    let disk = json!({"name": "data", "file": image});
    host.write_spec(&guest_vm(json!({"disks": [disk]})));
    let mut vm = host.boot_with(&["--listen", LISTEN]);
    vm.try_sh("dd if=/dev/vda of=/dev/null bs=1M skip=600 count=1")
        .unwrap_err();
    await_ailment(&mut vm, "diskCorrupt", &format!("check -r all {image}"));
    vm.try_sh("dd if=/dev/zero of=/dev/vda count=1 oflag=direct")
        .unwrap_err();
    assert_eq!(vm.status()["ailments"].as_array().unwrap().len(), 1);
    vm.shut_down();
    assert!(!vm.log().contains("quota"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn resets_are_counted_and_a_loop_is_a_warning_until_it_ends() {
    let host = need!(Host::for_waiting());
    // A boot sector that resets the machine: mov al, 6; mov dx, 0xcf9; out dx, al
    let mut sector = vec![0xb0, 0x06, 0xba, 0xf9, 0x0c, 0xee];
    sector.resize(510, 0);
    sector.extend([0x55, 0xaa]);
    sector.resize(1 << 20, 0);
    host.write(BOOT_DISK, sector);
    host.write_spec(&manifest(json!({"maximumRam": "64Mi"})));
    let mut vm = start_paused(&host, &["--listen", LISTEN]);
    vm.client(&["resume"]).success();
    await_ailment(&mut vm, "resetLoop", "resets again and again");
    vm.expect_log("the guest has reset itself (reset 1 of this run)");
    vm.client(&["pause"]).success();
    await_health(&mut vm, "resetLoop");
    let resets = vm.status()["guest"]["resets"].as_u64().unwrap();
    assert!(resets >= 8);
    let line = format!("vmrunner_guest_resets_total {resets}\n");
    assert_contains(&http_get("/metrics"), &line);
    vm.client(&["stop", "--force"]).success();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_file_or_directory_that_goes_is_an_error_at_once() {
    let host = need!(host());
    let disk = json!({"name": "root", "file": "disks/root.raw"});
    host.write("disks/root.raw", [0; 4096]);
    host.write_spec(&empty_vm(
        json!({"useTpm": true, "firmware": "uefi", "disks": [disk]}),
    ));
    let mut vm = start_paused(&host, &["--listen", LISTEN]);
    await_health(&mut vm, "dataDirectoryLost");
    let rename = |from, to| fs::rename(host.path(from), host.path(to)).unwrap();
    for (name, kind, words) in [
        ("disks/root.raw", "diskLost", "disk root was deleted"),
        ("disks", "diskLost", "disk root was deleted"),
        (TPM_STATE, "dataDirectoryLost", "tpm2-00.permall is gone"),
        (VARIABLES, "dataDirectoryLost", "fw-vars.fd is gone"),
        (DATA_DIR, "dataDirectoryLost", "save its recovery keys"),
    ] {
        let known = vm.log().len();
        rename(name, "elsewhere");
        // Before any client asks.
        wait_until(words, || vm.log()[known..].contains(words));
        await_ailment(&mut vm, kind, words);
        rename("elsewhere", name);
        await_health(&mut vm, kind);
    }
    host.write("disks/root.raw", [0; 4096]);
    await_ailment(&mut vm, "diskLost", "replaced");
    fs::remove_dir_all(host.path(DATA_DIR)).unwrap();
    await_ailment(&mut vm, "dataDirectoryLost", "was deleted");
    fs::remove_dir_all(host.path(RUNTIME_DIR)).unwrap();
    vm.expect_log("no command reaches this VM");
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_suspended_swtpm_is_a_warning() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    let mut vm = start_paused(&host, &["--listen", LISTEN]);
    signal_named(&host, SWTPM, Signal::SIGSTOP);
    await_ailment(&mut vm, "tpmFailing", "SIGCONT");
    signal_named(&host, SWTPM, Signal::SIGCONT);
    await_health(&mut vm, "tpmFailing");
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn stop_says_so_if_qemu_or_the_runner_is_killed_meanwhile() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({})));
    for (victim, words) in [
        (QEMU, "QEMU was killed by SIGKILL"),
        ("runner", "the runner was killed"),
    ] {
        let mut vm = host.start(&mut host.run_command());
        vm.wait_status("/state", "running");
        let mut stop = Process::spawn(&mut host.client(&["stop"]));
        vm.wait_status("/state", "stopping");
        match victim {
            QEMU => signal_named(&host, QEMU, Signal::SIGKILL),
            _ => vm.signal(Signal::SIGKILL),
        }
        assert_eq!(stop.wait_exit(), 1);
        assert_contains(&stop.log(), words);
        vm.wait_exit();
        wait_nothing_left(&host);
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_status_shows_what_is_in_a_cd_drive() {
    let host = need!(host());
    for name in ["one.iso", "two.iso"] {
        host.write(name, [0; 64 << 10]);
    }
    let (one, two) = (host.path("one.iso"), host.path("two.iso"));
    host.write_spec(&empty_vm(json!({"disks": [{"cdrom": {"image": one}}]})));
    let mut vm = start_paused(&host, &[]);
    vm.client(&["qmp", "eject", r#"{"id": "cd0"}"#]).success();
    let status = vm.wait_status("/cdroms/0/image", Value::Null);
    assert_eq!(status["cdroms"][0]["desired"], one);
    let change = json!({"id": "cd0", "filename": two, "format": "raw"}).to_string();
    vm.client(&["qmp", "blockdev-change-medium", &change])
        .success();
    vm.wait_status("/cdroms/0/image", two);
    end(vm);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_qemu_that_hangs_in_its_exit_after_the_power_off_is_killed() {
    let host = need!(host());
    need!(skip::program("qemu-storage-daemon"));
    need!(fs::metadata("/dev/fuse").map_err(|_| "needs /dev/fuse"));
    host.write_spec(&guest_vm(json!({"disks": [{"file": "slow.raw"}]})));
    with_private_mounts(|| {
        let mut storage = stoppable_disk(&host, "slow.raw");
        let mut vm = host.boot();
        // QEMU has this to flush when it exits.
        vm.sh("dd if=/dev/zero of=/dev/vda bs=4k count=1 oflag=direct");
        storage.signal(Signal::SIGSTOP);
        vm.send_line("poweroff -nf");
        vm.expect_log("QEMU did not end on SIGTERM");
        // A process cannot close a file on FUSE without an answer.
        storage.signal(Signal::SIGCONT);
        assert_eq!(vm.wait_exit(), 1);
        assert_contains(&vm.log(), "powered off, but QEMU hung in its exit");
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guests_clock_is_set_after_any_pause() {
    let host = need!(host());
    host.write_spec(&guest_vm(json!({})));
    let mut vm = host.boot();
    vm.client(&["wait", "booted"]).success();
    let year = run(&["date", "-u", "+%Y"]);
    let ways: [[&[&str]; 2]; 2] = [
        [&["pause"], &["resume"]],
        [&["qmp", "stop"], &["qmp", "cont"]],
    ];
    for [pause, resume] in ways {
        // As if the pause had taken years.
        vm.sh("date -s 2001-01-01");
        vm.client(pause).success();
        vm.wait_status("/state", "paused");
        vm.client(resume).success();
        vm.wait_sh("date -u +%Y", &year);
        // Without it, as in the first round, this agent refuses to set the time.
        vm.sh("ln -sf /bin/busybox /sbin/hwclock");
    }
    vm.shut_down();
    assert!(!vm.log().contains("clock may be behind"));
}
