//! Saves and hand-overs between two hosts, with a blow at a random moment of most of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::common::*;
use crate::ledger::Ledger;
use crate::support::network::Neighbour;
use crate::support::*;
use crate::{Dice, setting};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Blow {
    None,
    /// With the name of the child, or of none for the runner itself.
    Holder(Option<&'static str>),
    Standby(Option<&'static str>),
    CutLink,
    FillVolume,
}

const BLOWS: [Blow; 14] = [
    Blow::None,
    Blow::None,
    Blow::Holder(None),
    Blow::Holder(Some(QEMU)),
    Blow::Holder(Some(SWTPM)),
    Blow::Standby(None),
    Blow::Standby(None),
    Blow::Standby(Some(QEMU)),
    Blow::Standby(Some(QEMU)),
    Blow::Standby(Some(SWTPM)),
    Blow::CutLink,
    Blow::CutLink,
    Blow::FillVolume,
    Blow::FillVolume,
];
const FILLER: &str = "data/filler";

struct Site<'a> {
    host: &'a Host,
    neighbour: Neighbour,
    /// Each with whether it is on the second host. The holder is the first.
    runners: Vec<(Runner<'a>, bool)>,
    /// Of the runners that have ended.
    console: String,
    dead_holder: String,
}

impl<'a> Site<'a> {
    fn start(&mut self, is_there: bool) {
        let (host, name) = (self.host, if is_there { "there" } else { "here" });
        let options = [
            "--take-over",
            "--node-name",
            name,
            "--holder-is-dead",
            &self.dead_holder,
        ];
        let start = || host.start(host.run_command().args(options));
        let runner = if is_there {
            self.neighbour.enter(start)
        } else {
            start()
        };
        self.runners.push((runner, is_there));
    }

    /// Returns the victim, if there was one.
    fn strike(&mut self, blow: Blow) -> Option<Pid> {
        let (index, child) = match blow {
            Blow::Holder(child) => (0, child),
            Blow::Standby(child) => (1, child),
            Blow::None => return None,
            Blow::CutLink => return (self.neighbour.link("down"), None).1,
            Blow::FillVolume => {
                try_run(&[
                    "dd",
                    "if=/dev/zero",
                    "bs=1M",
                    &format!("of={}", self.host.path(FILLER)),
                ]);
                return None;
            }
        };
        // It is not reaped yet, so the id is still its own.
        let runner = self.runners[index].0.pid();
        let is_it = |pid: &Pid| {
            let about = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            let parent = about.rsplit(')').next().unwrap().split_whitespace().nth(1);
            about.contains(&format!("({})", child.unwrap())) && parent == Some(&runner.to_string())
        };
        let victim = child.map_or(Some(runner), |_| self.processes().into_iter().find(is_it))?;
        kill(victim, Signal::SIGKILL).ok().map(|()| victim)
    }

    fn processes(&self) -> Vec<Pid> {
        [self.host.network.processes(), self.neighbour.processes()].concat()
    }

    fn bury(&mut self, mut runner: Runner) -> i32 {
        let (code, log) = (runner.wait_exit(), runner.log());
        self.console += &(runner.output() + "\n");
        if let Some((_, rest)) = log.split_once("--holder-is-dead ") {
            self.dead_holder = rest.split('`').next().unwrap().to_owned();
        }
        // Nothing that was saved here may ever be refused, but for lack of room.
        let is_explained = ["--holder-is-dead", "No space left", "SIGKILL"]
            .iter()
            .any(|it| log.contains(it));
        assert!(code != 3 || is_explained, "{log}");
        assert!([0, 1, 3, 137].contains(&code), "exit {code}: {log}");
        code
    }

    /// Waits until one runner has the guest, and ends the other. Returns its status.
    fn settle(&mut self, victim: Option<Pid>, dice: &mut Dice) -> Value {
        let status = wait_for("one runner to have the guest", || {
            for (runner, _) in Vec::from_iter(self.runners.extract_if(.., |it| !it.0.is_alive())) {
                self.bury(runner);
            }
            if self.runners.is_empty() {
                // That is what an operator must be sure of, to declare a holder dead.
                wait_until("all copies to end", || self.processes().is_empty());
                self.start(dice.one_in(2));
            }
            let reply = Finished::of(&mut self.host.client(&["status", "--json"]));
            let status: Value = serde_json::from_str(&reply.stdout).map_err(|_| reply.stderr)?;
            let mut pids = status["pids"].as_object().unwrap().values();
            let is_hit = victim.is_some_and(|victim| pids.any(|pid| *pid == victim.as_raw()));
            let is_calm = status["state"] == "running" && status["job"].is_null() && !is_hit;
            is_calm.then_some(status).ok_or(reply.stdout)
        });
        let is_other = |it: &mut (Runner, bool)| status["pids"]["runner"] != it.0.pid().as_raw();
        for (other, _) in Vec::from_iter(self.runners.extract_if(.., is_other)) {
            kill(other.pid(), Signal::SIGTERM).unwrap();
            self.bury(other);
        }
        status
    }

    fn holder(&mut self) -> &mut Runner<'a> {
        &mut self.runners[0].0
    }

    /// A second copy, or a stale one, would write and acknowledge a block again.
    fn last_acknowledged(&self) -> usize {
        let running = self.runners.iter().map(|it| it.0.output());
        let console = running.fold(self.console.clone(), |all, one| all + "\n" + &one);
        let numbers = console.split("ACK<").skip(1);
        let numbers = numbers.filter_map(|rest| rest.split_once('>')?.0.parse().ok());
        let mut seen = BTreeSet::new();
        for number in numbers {
            assert!(seen.insert(number), "block {number} was written twice");
        }
        seen.last().copied().unwrap_or_default()
    }
}

/// Half of the blows come in the few milliseconds around the decision.
fn await_moment(host: &Host, way: &str, request: &mut Process, dice: &mut Dice) {
    if dice.one_in(2) {
        let longest = if way == "save" { 800 } else { 1600 };
        return thread::sleep(Duration::from_millis(dice.roll(0..=longest)));
    }
    let has = |file: &str, text: &str| {
        fs::read_to_string(host.path(file)).is_ok_and(|it| it.contains(text))
    };
    while request.is_alive() && !has("data/answer.json", "loaded") && !has(RECORD, "\"saved\"") {
        thread::sleep(Duration::from_micros(200));
    }
    let limit = 1000 << dice.roll(0..=6);
    thread::sleep(Duration::from_micros(dice.roll(0..=limit)));
}

fn soak(host: &Host) {
    let (mut dice, began) = (Dice::seeded(), Instant::now());
    host.write("data/empty", "");
    run(&[
        "mount",
        "-t",
        "tmpfs",
        "-o",
        "size=320m,mode=700",
        "tmpfs",
        &host.path(DATA_DIR),
    ]);
    host.write_spec(&guest_vm(
        json!({"useTpm": true, "disks": [Ledger::disk()]}),
    ));
    let mut site = Site {
        host,
        neighbour: Neighbour::of(&host.network),
        runners: Vec::new(),
        console: String::new(),
        dead_holder: "none".into(),
    };
    let (mut ledger, mut tally) = (Ledger::default(), BTreeMap::<_, u32>::new());
    site.start(false);
    site.holder().wait_ready();
    site.holder().sh("tpm-nv write 0");
    ledger.start_writing(site.holder());

    let moves = setting("SOAK_MOVES", 200);
    for round in 1..=moves {
        let (way, blow) = (dice.pick(&["save", "handover"]), dice.pick(&BLOWS));
        let before = site.holder().pid();
        let is_there = site.runners[0].1 == dice.one_in(4);
        site.start(is_there);
        site.runners[1].0.expect_log("standing by");
        let mut request = Process::spawn(&mut host.client(&[way]));
        await_moment(host, way, &mut request, &mut dice);
        let victim = site.strike(blow);
        request.wait_exit();
        site.neighbour.link("up");
        let _ = fs::remove_file(host.path(FILLER));

        let status = site.settle(victim, &mut dice);
        let stayed = site.holder().pid() == before;
        let result = if stayed {
            "stayed"
        } else {
            status["started"].as_str().unwrap()
        };
        println!("round {round}: {way} with {blow:?}: {result}");
        assert!(blow != Blow::None || !stayed, "{}", request.log());
        if result == "cold" {
            assert!(
                victim.is_some(),
                "the guest was lost, though nothing was killed"
            );
            site.holder().wait_ready();
            ledger.acknowledged = site.last_acknowledged() + 1;
            ledger.start_writing(site.holder());
        }
        // The line that it was in the middle of may be cut.
        site.holder().send_line("");
        let keys = site
            .holder()
            .sh(&format!("tpm-nv read && tpm-nv write {round}"));
        assert_eq!(keys, (round - 1).to_string());
        let last = site.last_acknowledged();
        wait_until("the guest to write on", || site.last_acknowledged() > last);
        *tally.entry((way, result.to_owned())).or_default() += 1;
    }

    let (mut last, _) = site.runners.remove(0);
    last.shut_down();
    // A guest that is shut down for its TPM fails its last write.
    let console = (site.console + &last.output()).replace("WRITE-FAILED", "");
    ledger.verify(host, &console);
    for ((way, result), count) in tally {
        println!("{count:4} {way}: {result}");
    }
    let (time, writes) = (began.elapsed(), ledger.acknowledged);
    println!("{moves} rounds in {time:.0?}: {writes} acknowledged writes, none lost or repeated");
}

#[test]
#[ignore = "takes minutes; run scripts/soak"]
fn no_blow_during_a_save_or_a_move_makes_two_copies_or_loses_a_write() {
    let host = need!(crate::host());
    mounts::with_private_mounts(|| soak(&host));
}
