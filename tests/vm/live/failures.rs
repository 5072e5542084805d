//! A change that fails is undone, is reported, and holds up no other.

use super::{device, disk, edit};
use crate::support::*;

fn start_paused<'a>(host: &'a Host, options: &[&str]) -> Runner<'a> {
    host.write_spec(&manifest(json!({"disks": []})));
    let mut vm = host.start(host.run_command().arg("--paused").args(options));
    vm.wait_status("/state", "paused");
    vm
}

fn open_files(vm: &Runner) -> usize {
    let qemu = &vm.status()["pids"]["qemu"];
    std::fs::read_dir(format!("/proc/{qemu}/fd"))
        .unwrap()
        .count()
}

#[test]
#[ignore = "needs QEMU and root"]
fn what_fails_leaves_nothing_behind_and_works_once_it_is_mended() {
    let host = need!(Host::new());
    host.network.add_bridge("br0", 1500);
    let mut vm = start_paused(&host, &[]);
    let spec = |card: &str| {
        let late = json!({"name": "late", "file": "late.raw"});
        let nics = json!([
            {"name": "odd", "tap": {"device": card}},
            {"name": "far", "tap": {"bridge": "br1"}},
        ]);
        json!({"disks": [late, disk("fine")], "networks": nics})
    };
    // Only QEMU refuses this card, when its tap has been made and handed over.
    let causes = [
        "late.raw",
        "does not exist",
        "bridge `br1`",
        "network odd",
        "warp",
    ];
    edit(&host, &spec("virtio-net,warp=9")).assert_failure(1, &causes);
    assert_eq!(device(&vm, "fine")["state"], "attached");
    assert!(mentions(&vm.status()["warnings"], "warp"));
    wait_until("the tap to go", || host.network.taps().is_empty());
    let before = open_files(&vm);
    for _ in 0..3 {
        vm.client(&["wait", "applied"]).assert_failure(1, &causes);
    }
    wait_until("QEMU's files to be as before", || open_files(&vm) <= before);

    host.write("late.raw", [0; 4096]);
    host.network.add_bridge("br1", 1500);
    for name in ["late", "far"] {
        wait_until(name, || device(&vm, name)["state"] == "attached");
    }
    edit(&host, &spec("virtio-net,mq=off")).success();
    assert_eq!(
        (host.network.taps().len(), &vm.status()["warnings"]),
        (2, &json!([]))
    );

    // What has come is looked after like the rest.
    std::fs::remove_file(host.path("late.raw")).unwrap();
    vm.expect_log("disk late was deleted");
    run(&["ip", "link", "delete", "br1"]);
    vm.expect_log("network far is cut off");
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_disk_that_comes_to_an_ephemeral_run_is_never_written() {
    let host = need!(Host::new());
    host.write("data.raw", [7; 4096]);
    let mut vm = start_paused(
        &host,
        &["--ephemeral", "--run-as", "nobody", "--accel", "tcg"],
    );
    let sized =
        |size| json!({"disks": [{"name": "data", "file": "data.raw", "size": size}, disk("new")]});
    edit(&host, &sized("1Mi")).success();
    edit(&host, &sized("2Mi")).success();
    assert_eq!(device(&vm, "data")["size"], 2 * MIB);
    let write =
        json!({"command-line": r#"qemu-io -d vmr-disk0/virtio-backend "write -P 1 0 4096""#});
    assert_eq!(
        vm.client(&["qmp", "human-monitor-command", &write.to_string()])
            .json(),
        ""
    );
    vm.expect_log("wrote 4096/4096");
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
    assert!(host.read("data.raw") == [7; 4096] && !host.exists("new.raw"));
}
