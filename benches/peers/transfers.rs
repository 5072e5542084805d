//! `cp` beside the same calls of the guest agent by hand, and the runner's memory during `exec`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::by_hand::Plan;
use crate::devices::ask;
use crate::figures::{Samples, Table, capped, interleaved};
use crate::machine::{self, Vm};
use crate::moves::timed;
use crate::snapshots::finish;
use crate::support::{BOOT_DISK, Host, MIB, RUNTIME_DIR, SPEC, Value, json};
use crate::usage;

/// As `cp` has it.
const PORTION: usize = 512 << 10;
const IN_GUEST: &str = "/tmp/payload";

fn start(host: &Host, folder: &str) -> Vm {
    let vm = json!({"firmware": "bios", "display": null, "maximumRam": "1Gi"});
    host.write(&format!("{folder}/{SPEC}"), machine::spec(vm).to_string());
    host.bootable_disk(&format!("{folder}/{BOOT_DISK}"), "");
    let vm = Vm::start(host, folder, &[]);
    let pid = vm.pid().to_string();
    ask(host, folder, &["wait", "booted", "--pid", &pid]).success();
    vm
}

fn stop(host: &Host, folder: &str, vm: Vm) {
    ask(host, folder, &["stop"]).success();
    vm.exited();
}

/// On QEMU's own socket, with no runner between.
struct Agent<'a>(BufReader<&'a UnixStream>);

impl Agent<'_> {
    fn tell(&mut self, name: &str, arguments: Value) {
        let line = format!("{}\n", json!({"execute": name, "arguments": arguments}));
        self.0.get_mut().write_all(line.as_bytes()).unwrap();
    }

    fn ask(&mut self, name: &str, arguments: Value) -> Value {
        self.tell(name, arguments);
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        let mut reply: Value = serde_json::from_str(&line).unwrap();
        assert!(reply["error"].is_null(), "{reply}");
        reply["return"].take()
    }

    fn put(&mut self, from: &str) {
        let handle = self.ask("guest-file-open", json!({"path": IN_GUEST, "mode": "wb"}));
        for portion in fs::read(from).unwrap().chunks(PORTION) {
            let text = BASE64_STANDARD.encode(portion);
            self.ask(
                "guest-file-write",
                json!({"handle": handle, "buf-b64": text}),
            );
        }
        self.ask("guest-file-close", json!({"handle": handle}));
    }

    fn get(&mut self, to: &str) {
        let handle = self.ask("guest-file-open", json!({"path": IN_GUEST, "mode": "rb"}));
        let mut file = File::create(to).unwrap();
        loop {
            let read = self.ask(
                "guest-file-read",
                json!({"handle": handle, "count": PORTION}),
            );
            let bytes = BASE64_STANDARD.decode(read["buf-b64"].as_str().unwrap());
            file.write_all(&bytes.unwrap()).unwrap();
            if read["eof"] == true {
                break;
            }
        }
        self.ask("guest-file-close", json!({"handle": handle}));
    }
}

pub fn copies(host: &Host, table: &mut Table) {
    let size = capped("VMRUNNER_BENCH_MIB", 100);
    let [original, copy] = ["original", "copy"].map(|name| host.path(name));
    let mut noise = File::open("/dev/urandom").unwrap().take(size * MIB);
    io::copy(&mut noise, &mut File::create(&original).unwrap()).unwrap();

    stop(host, "hand", start(host, "hand"));
    let by_hand = Plan::of(host, "hand").start();
    let mut agent = Agent(BufReader::with_capacity(
        1 << 16,
        by_hand.socket("guest-agent"),
    ));
    agent.ask("guest-ping", json!({}));
    let ours = start(host, "ours");

    let in_guest = format!(":{IN_GUEST}");
    let cp = |from: &str, to: &str| finish(&mut client(host, "cp", &[from, to]));
    let [mut to_guest, mut from_guest] = <[[Samples; 2]; 2]>::default();
    for turn in interleaved(2, 3) {
        timed(&mut to_guest[turn], || match turn {
            0 => cp(&original, &in_guest),
            _ => agent.put(&original),
        });
        timed(&mut from_guest[turn], || match turn {
            0 => cp(&in_guest, &copy),
            _ => agent.get(&copy),
        });
        assert!(host.read("copy") == host.read("original"));
        fs::remove_file(&copy).unwrap();
    }
    for (way, [cp, hand]) in [("to", to_guest), ("from", from_guest)] {
        table.row(&format!("{size} MiB {way} the guest: cp"), &cp, "ms");
        table.row(&format!("{size} MiB {way} the guest: by hand"), &hand, "ms");
        table.at_most("times by hand", cp.median() / hand.median(), 1.25);
    }
    agent.tell("guest-shutdown", json!({}));
    by_hand.exited();
    stop(host, "ours", ours);
}

pub fn exec_memory(host: &Host, table: &mut Table) {
    let vm = start(host, "ours");
    table.single(
        "resident: the runner's peak before",
        usage::peak(vm.pid()),
        "MiB",
    );
    let (size, mut time) = (capped("VMRUNNER_BENCH_MIB", 1024), Samples::default());
    let count = format!("count={size}");
    timed(&mut time, || {
        let mut exec = client(host, "exec", &["--", "dd", "if=/dev/zero", "bs=1M", &count]);
        let mut exec = exec
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let passed = io::copy(&mut exec.stdout.take().unwrap(), &mut io::sink());
        assert_eq!(passed.unwrap(), size * MIB);
        assert!(exec.wait().unwrap().success());
    });
    table.row(&format!("exec passes {size} MiB"), &time, "ms");
    table.at_most("the runner's peak, in MiB", usage::peak(vm.pid()), 16.0);
    stop(host, "ours", vm);
}

fn client(host: &Host, verb: &str, words: &[&str]) -> Command {
    let mut command = host.vmrunner();
    let directory = host.path(&format!("ours/{RUNTIME_DIR}"));
    command
        .args([verb, "--runtime-dir", &directory])
        .args(words);
    command
}
