//! Kills at random moments of a chain's snapshots. `scripts/soak` runs many more rounds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use nix::sys::signal::kill;

use crate::common::*;
use crate::records::{assert_of_one_instant, goes_on, start_writing};
use crate::support::*;
use crate::*;

const BLOWS: [&str; 8] = [
    "nothing", "command", DAEMON, "pause", "command", "pause", "runner", QEMU,
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn roll(round: u64, purpose: &str, sides: u32) -> u32 {
    let mut hasher = DefaultHasher::new();
    (setting("SOAK_SEED", 1), round, purpose).hash(&mut hasher);
    u32::try_from(hasher.finish() % u64::from(sides)).unwrap()
}

#[test]
#[ignore = "needs QEMU and root"]
fn no_kill_harms_the_disks_or_makes_a_wrong_snapshot() {
    let host = need!(host());
    let qemus = ["qemu-system-x86_64".to_owned(), need!(fixtures::qemu10())];
    let disks = ["a.qcow2", "b.qcow2"];
    // The older QEMU has to know the machine.
    let listed = disks.map(|it| json!({"file": it, "size": "16Mi"}));
    host.write_spec(&guest_vm(
        json!({"disks": listed, "machineType": "pc-q35-7.2"}),
    ));
    let mut vm = host.boot();
    start_writing(&mut vm, 0);
    let began = Instant::now();
    snapshot(&host, &["base"]).success();
    let (usual, mut base, mut whole) = (began.elapsed(), "base".to_owned(), 0);

    let rounds = setting("SOAK_SNAPSHOTS", 8);
    for (round, blow) in (0..rounds).zip(BLOWS.into_iter().cycle()) {
        let (folder, written) = (round.to_string(), goes_on(&mut vm));
        let mut command = snapshot_command(&host, &[&folder, "--base", &base]);
        let mut client =
            Process::spawn(command.args((roll(round, "memory", 4) == 0).then_some("--memory")));
        // This is the moment, and no wait for anything.
        std::thread::sleep(usual.min(Duration::from_secs(2)) * roll(round, "moment", 100) / 100);
        match blow {
            "command" => _ = kill(client.pid(), Signal::SIGKILL),
            "runner" => vm.signal(Signal::SIGKILL),
            "pause" => {
                while client.is_alive() {
                    ["pause", "resume"]
                        .iter()
                        .for_each(|it| _ = vm.client(&[it]).success());
                }
            }
            name => {
                (processes_named(&host, name).iter()).for_each(|it| _ = kill(*it, Signal::SIGKILL))
            }
        }
        let code = client.wait_exit();
        assert!(
            code == 0 || !["nothing", "pause"].contains(&blow),
            "round {round}"
        );
        if host.exists(&format!("{folder}/snapshot.json")) {
            let last =
                assert_of_one_instant(&content(&host, &folder, 0), &content(&host, &folder, 1));
            assert!(last >= written, "round {round}");
            (base, whole) = (folder, whole + 1);
        } else {
            assert_ne!(code, 0);
        }
        if ["runner", QEMU].contains(&blow) {
            vm.wait_exit();
            wait_nothing_left(&host);
            let [first, second] = disks.map(|it| qcow2_content(&host, it));
            let last = assert_of_one_instant(&first, &second);
            assert!(last >= written, "round {round}");
            vm = host.boot_with(&["--qemu", &qemus[roll(round, "qemu", 2) as usize]]);
            start_writing(&mut vm, last + 1);
        }
        assert_cleared(&mut vm);
    }
    println!("{whole} of {rounds} snapshots were whole");
    vm.shut_down();
}
