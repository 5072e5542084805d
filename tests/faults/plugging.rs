//! The runner is killed in the middle of a live change.

use std::collections::BTreeMap;
use std::fs;

use crate::common::*;
use crate::support::*;
use crate::wrapped;

fn spec(names: &[&str]) -> Value {
    let disk = |name: &&str| json!({"name": name, "file": format!("{name}.raw"), "size": "1Mi"});
    let nic = |name: &&str| json!({"name": name, "user": {}});
    let (disks, nics) = (names.iter().map(disk), names.iter().map(nic));
    empty_vm(json!({"disks": Value::from_iter(disks), "networks": Value::from_iter(nics)}))
}

/// The port of each disk and NIC, by its serial or its MAC, from QEMU's own words for them.
fn places<'a>(devices: impl Iterator<Item = &'a str>) -> BTreeMap<String, String> {
    let place = |device: &str| {
        let value = |key: &str| Some(device.split_once(key)?.1.split(',').next()?.to_owned());
        Some((value(",serial=").or(value(",mac="))?, value(",bus=")?))
    };
    devices.filter_map(place).collect()
}

/// Returns what QEMU was told to add, and whether the runner was killed before the end.
fn change_until(host: &Host, call: &str, count: u32) -> (BTreeMap<String, String>, bool) {
    host.write_spec(&spec(&["old"]));
    let mut vm = start_paused(host, &[]);
    let (log, runner) = (host.path("strace.log"), vm.pid().to_string());
    let kill = format!("--inject={call}:signal=KILL:when={count}");
    let mut strace = Process::spawn(&mut wrapped(
        &["strace", "--follow-forks", "-s4096", "-o", &log, &kill],
        std::process::Command::new("-p").arg(runner),
    ));
    strace.expect_log("attached");
    host.write_spec(&spec(&["b", "old", "c"]));
    let was_killed =
        Finished::of(&mut host.client(&["wait", "applied", "--pid", &vm.pid().to_string()])).code
            != 0;
    if !was_killed {
        vm.signal(Signal::SIGKILL);
    }
    vm.wait_exit();
    strace.wait_exit();
    wait_nothing_left(host);
    let log = fs::read_to_string(log).unwrap();
    let sent = log.lines().filter(|line| line.contains("device_add"));
    (places(sent), was_killed)
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_kill_at_any_step_of_a_change_moves_nothing_that_the_guest_has_seen() {
    let host = need!(host());
    need!(skip::program("strace"));
    let mut seen_counts = Vec::new();
    for call in ["fsync", "rename", "sendmsg"] {
        for count in 1.. {
            let (seen, was_killed) = change_until(&host, call, count);
            // In another order, and with a rival for the ports, so that only the record can tell.
            host.write_spec(&spec(&["a", "c", "b", "old"]));
            let vm = start_paused(&host, &[]);
            let qemu = process_named(&host, QEMU);
            let arguments = fs::read_to_string(format!("/proc/{qemu}/cmdline")).unwrap();
            let next = places(arguments.split('\0'));
            assert_eq!(next.len(), 8);
            for (device, port) in &seen {
                assert_eq!(next.get(device), Some(port), "{device}, at {call} {count}");
            }
            end(vm);
            seen_counts.push(seen.len());
            fs::remove_dir_all(host.path(DATA_DIR)).unwrap();
            for disk in ["b.raw", "c.raw"] {
                assert_eq!(host.read(disk).len() as u64, MIB);
                fs::remove_file(host.path(disk)).unwrap();
            }
            if !was_killed {
                assert_eq!(seen.len(), 4);
                break;
            }
        }
    }
    let is_partial = |count: &usize| (1..4).contains(count);
    assert!(seen_counts.contains(&0) && seen_counts.iter().any(is_partial));
}
