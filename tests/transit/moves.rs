//! The guest goes on under another runner.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::OpenOptionsExt;

use crate::common::*;
use crate::ledger::Ledger;
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;
use crate::{BOOT_ID, arrived, hand_over, names, resume, save, standby, switch_off};

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_that_writes_moves_on_request_and_on_sigterm_and_to_a_newer_qemu() {
    let host = need!(host());
    let qemu10 = need!(fixtures::qemu10());
    host.network.add_bridge("br0", 1500);
    host.write("device", vec![0; 1 << 20]);
    let device = need!(mounts::LoopDevice::on(&host.path("device")));
    let spec = |users: &[&str]| {
        let users = users.iter().map(|name| json!({"name": name, "user": {}}));
        let nics = Value::from_iter([json!({"tap": {}})].into_iter().chain(users));
        let disks = json!([Ledger::disk(), {"hostDevice": device.path}]);
        guest_vm(
            json!({"useTpm": true, "onTermination": "handover", "networks": nics, "disks": disks}),
        )
    };
    host.write_spec(&spec(&["a", "b"]));
    let listen = ["--listen", "127.0.0.1:9100"];
    let mut first = host.boot_with(&listen);
    let boot = first.sh(BOOT_ID);
    first.sh("tpm-nv write first");
    let mut ledger = Ledger::default();
    ledger.start_writing(&mut first);
    first
        .client(&["handover"])
        .assert_failure(1, &["a standby"]);

    let second = standby(&host, &listen);
    first.client(&["handover"]).success();
    assert_eq!(first.wait_exit(), 0);
    let mut second = arrived(second, "takenOver");
    second.expect("ACK<");
    assert_eq!(second.sh("tpm-nv read && tpm-nv write second"), "first");
    second.expect_log("serving /healthz");
    let mut exclusively = std::fs::File::options();
    exclusively.read(true).custom_flags(nix::libc::O_EXCL);
    assert!(exclusively.open(&device.path).is_err());
    assert_eq!(
        run(&["ss", "-Hltn"]).lines().count(),
        1,
        "only --listen is open"
    );

    // The standby may come after the signal.
    second.signal(Signal::SIGTERM);
    second.wait_status("/job/kind", "handover");
    second.client(&["probe", "ready"]).success();
    let mut scrape = TcpStream::connect(listen[1]).unwrap();
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let metrics = std::io::read_to_string(scrape).unwrap();
    assert_contains(&metrics, r#"vmrunner_job_done_bytes{kind="handover"} 0"#);
    second
        .client(&["qmp", "stop"])
        .assert_failure(1, &["handed over"]);
    let third = host.start(host.run_command().args(["--take-over", "--qemu", &qemu10]));
    assert_eq!(second.wait_exit(), 0);
    let third = arrived(third, "takenOver");
    assert_contains(&third.log(), "QEMU 10.");
    ask_guest(GUEST_ON_BRIDGE);

    // This leaves a gap in the numbers by which QEMU's stream knows the user networks.
    host.write_spec(&spec(&["b"]));
    third.client(&["wait", "applied"]).success();
    third.client(&["pause"]).success();
    let output = first.output() + &second.output() + &third.output();
    let mut last = hand_over(third, standby(&host, &["--qemu", &qemu10]));
    assert_eq!(last.status()["state"], "paused");
    last.client(&["resume"]).success();
    last.expect("ACK<");
    assert_eq!(
        last.sh(&format!("{BOOT_ID}; tpm-nv read")),
        format!("{boot}\nsecond")
    );
    last.sh("tpm-nv write last");
    assert_eq!(last.status()["warnings"], json!([]));
    last.client(&["stop"]).success();
    assert_eq!(last.wait_exit(), 0);
    ledger.verify(&host, &(output + &last.output()));
    host.assert_nothing_left();
    let files = [
        ".lock",
        "disks.json",
        "machine.json",
        "runner.lock",
        "tpm2-00.permall",
        "uuid.txt",
    ];
    assert_eq!(names(&host, DATA_DIR), files);
    assert_eq!(host.boot().sh("tpm-nv read"), "last");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_is_saved_and_moved() {
    let host = need!(Host::new());
    host.write_spec(&guest_vm(json!({"currentCpus": 2})));
    let mut vm = host.boot();
    let boot = vm.sh(BOOT_ID);
    save(vm);
    let mut vm = resume(&host, &[]);
    assert_eq!(vm.sh(BOOT_ID), boot);
    let mut vm = hand_over(vm, standby(&host, &[]));
    assert_eq!(
        vm.sh(&format!("{BOOT_ID}; show cpus")),
        format!("{boot}\n2")
    );
    assert_eq!(vm.status()["accelerator"], fixtures::accelerator());
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_goes_by_way_of_a_save_for_a_port_or_for_lack_of_a_standby() {
    let host = need!(Host::for_waiting());
    let spec = |way: &str, seconds: u32| {
        empty_vm(
            json!({"display": {"spice": {}}, "onTermination": way, "powerdownTimeout": seconds}),
        )
    };
    host.write_spec(&spec("powerdown", 900));
    let mut first = start_paused(&host, &[]);
    let second = standby(&host, &[]);
    first.client(&["handover"]).success();
    assert_eq!(first.wait_exit(), 0);
    assert_contains(&first.log(), "need the same port");
    let mut second = arrived(second, "resumed");

    assert_eq!(
        second.apply(&spec("handover", 900))["onTermination"],
        "handover"
    );
    second.signal(Signal::SIGTERM);
    second.wait_status("/job/kind", "handover");
    // The timeout is followed meanwhile.
    host.write_spec(&spec("handover", 16));
    assert_eq!(second.wait_exit(), 0);
    assert_contains(
        &second.log(),
        "half of powerdownTimeout; saving the guest instead",
    );
    assert!(!host.exists("data/holder.json"));
    switch_off(resume(&host, &["--take-over"]));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_standby_is_starting_and_exits_0_and_starts_cold_when_its_holder_ends() {
    let host = need!(Host::for_waiting());
    host.write_spec(&empty_vm(json!({})));
    let holder = start_paused(&host, &[]);
    let own = host.path("own");
    let places = [
        "-c",
        &host.path(SPEC),
        "--data-dir",
        &host.path(DATA_DIR),
        "--runtime-dir",
        &own,
    ];
    let mut waiting = host.start(host.vmrunner().args(["run", "--take-over"]).args(places));
    waiting.expect_log("standing by");
    let ask =
        |words: &[&str]| Finished::of(host.vmrunner().args(words).args(["--runtime-dir", &own]));
    assert_eq!(ask(&["status", "--json"]).json()["state"], "starting");
    ask(&["probe", "live"]).success();
    ask(&["probe", "ready"]).assert_failure(1, &["starting"]);
    waiting.signal(Signal::SIGTERM);
    assert_eq!(waiting.wait_exit(), 0);

    let heir = standby(&host, &[]);
    host.write_spec(&empty_vm(json!({"maximumCpus": 6})));
    end(holder);
    let heir = arrived(heir, "cold");
    assert_eq!(heir.status()["cpus"]["maximum"], 6);
    switch_off(heir);
}
