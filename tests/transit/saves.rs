//! The guest goes on where it was.

use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::common::*;
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;
use crate::{BOOT_ID, names, resume, save};

const MACHINE: &str = "show pci; show disks; show nics; show cpus; show ram; show uuid";

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_is_resumed_once_with_all_that_it_got_live_and_then_takes_later_edits() {
    let host = need!(host());
    host.network.add_bridge("br0", 9000);
    host.cd_image("one.iso", "one");
    host.write("password", "secret");
    let disk = |name: &str, size: &str| json!({"name": name, "file": format!("{name}.qcow2"), "size": size});
    let cd = json!({"cdrom": {"image": "one.iso"}});
    let user = json!({"name": "u", "user": {"forwards": [{"hostPort": 7022, "guestPort": 7000}]}});
    let first = guest_vm(json!({
        "firmware": "uefi", "useTpm": true,
        "minimumRam": "256Mi", "currentRam": "256Mi", "maximumRam": "1Gi",
        "networks": [user], "disks": [disk("a", "4Mi"), disk("gone", "4Mi"), cd],
        "display": {"spice": {"passwordFile": "password"}, "loggedInUser": "kim"},
    }));
    let first = merged(
        first,
        json!({"spec": {"cloudInit": {"userData": "#cloud-config\n"}}}),
    );
    let edited = |vm: Value| merged(first.clone(), json!({"spec": {"vm": vm}}));
    host.write_spec(&first);
    let mut vm = host.boot();
    vm.sh("modprobe virtio_mem && tpm-nv write before && efi-variable write before");
    let second = json!({
        "currentRam": "512Mi", "networks": [user, {"name": "t", "tap": {}}],
        "disks": [disk("a", "4Mi"), disk("late", "4Mi"), cd],
    });
    host.write_spec(&edited(second.clone()));
    vm.client(&["wait", "applied"]).success();
    vm.client(&["resize", "--cpus", "2", "--wait"]).success();
    vm.wait_sh(
        "show cpus; ls /sys/block | grep -c vd; ls /sys/class/net | xargs",
        "2\n3\neth0 eth1 lo",
    );
    vm.wait_status("/guest/loggedInUser", "kim");
    let (boot, machine) = (vm.sh(BOOT_ID), vm.sh(MACHINE));
    let generation = vm.client(&["qmp", "query-vm-generation-id"]).json();
    vm.sh("date -s '2020-01-01 00:00'");
    save(vm);
    host.assert_nothing_left();
    for name in names(&host, "data/saved") {
        let about = std::fs::metadata(host.path(&format!("data/saved/{name}")));
        assert_eq!(about.unwrap().mode() & 0o777, 0o600);
    }
    // It makes a release without saved states refuse.
    assert_contains(
        &String::from_utf8(host.read(RECORD)).unwrap(),
        "\"format\": 2",
    );

    let later = json!({"maximumCpus": 8, "useTpm": false, "disks": [disk("a", "8Mi"), disk("late", "4Mi"), cd]});
    host.write_spec(&edited(merged(second, later)));
    let mut vm = resume(&host, &[]);
    assert_eq!(vm.sh(BOOT_ID), boot);
    vm.wait_sh(
        MACHINE,
        &machine.replacen("bytes=4194304", "bytes=8388608", 1),
    );
    let status = vm.wait_status("/guest/booted", true);
    assert_eq!(
        status["restartRequired"],
        json!(["spec.vm.maximumCpus", "spec.vm.useTpm"])
    );
    assert_eq!(
        (&status["cpus"]["desired"], &status["ram"]["current"]),
        (&json!(2), &json!(512 * MIB))
    );
    assert_eq!(status["guest"]["loggedInUser"], "kim");
    assert_eq!(vm.sh("grep -c login /run/vmop.log"), "1");
    assert_eq!(
        vm.client(&["qmp", "query-vm-generation-id"]).json(),
        generation
    );
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    vm.wait_sh(
        &format!("test $(date +%s) -ge {} && echo set", now.as_secs() - 60),
        "set",
    );
    assert_eq!(
        vm.client(&["exec", "--", "tpm-nv", "read"]).success(),
        "before"
    );
    assert_contains(&ask_guest("127.0.0.1:7022"), "cpus=2");
    assert!(spice::gets_in(&host, "127.0.0.1", 5900, Some("secret")));
    assert_contains(&vm.sh("show seed user-data"), "#cloud-config");
    assert_eq!(vm.sh("efi-variable read"), "before");
    vm.sh("tpm-nv write after && efi-variable write after");
    wait_until("the state to go", || names(&host, "data/saved").is_empty());

    // No crash brings the state back, and what the resumed guest has written lasts.
    vm.signal(Signal::SIGKILL);
    wait_nothing_left(&host);
    host.write_spec(&first);
    let mut vm = host.boot();
    assert_eq!(vm.status()["started"], "cold");
    assert_eq!(
        vm.sh("tpm-nv read; efi-variable read").replace('\n', ""),
        "afterafter"
    );
    vm.shut_down();
    let files = [
        ".lock",
        "disks.json",
        "fw-vars.fd",
        "machine.json",
        "runner.lock",
        "saved",
        "tpm2-00.permall",
        "uuid.txt",
    ];
    assert_eq!(names(&host, DATA_DIR), files);
}

fn is_saved_by_sigterm_and_stays_paused(revision: u32) {
    let host = need!(host());
    host.network.add_bridge("br0", 1500);
    let mac = "52:54:00:00:00:07";
    host.write_spec(&guest_vm(json!({
        "hardwareRevision": revision, "useTpm": true, "onTermination": "save",
        "networks": [{"tap": {"mac": mac}}], "disks": [{"file": "a.raw", "size": "1Mi"}],
    })));
    let options = ["--save-dir", &host.path("elsewhere"), "--run-as", "nobody"];
    mounts::with_private_mounts(|| {
        mounts::open_kvm_to_all();
        host.write("a.raw", [0; 4096]);
        run(&["chmod", "666", &host.path("a.raw")]);
        let mut vm = host.boot_with(&options);
        vm.sh("tpm-nv write sealed");
        let (boot, machine) = (vm.sh(BOOT_ID), vm.sh(MACHINE));
        vm.client(&["pause"]).success();
        vm.signal(Signal::SIGTERM);
        assert_eq!(vm.wait_exit(), 0);
        assert_eq!(names(&host, "elsewhere").len(), 2);

        // Without --save-dir, and saved again before it has run.
        save(resume(&host, &options[2..]));
        let mut vm = resume(&host, &options[2..]);
        assert_eq!(vm.status()["state"], "paused");
        vm.client(&["resume"]).success();
        wait_until("the bridge to learn the MAC", || {
            run(&["bridge", "fdb"]).contains(mac)
        });
        assert_eq!((vm.sh(BOOT_ID), vm.sh(MACHINE)), (boot, machine));
        assert_eq!(vm.sh("tpm-nv read && tpm-nv write again"), "sealed");
        ask_guest(GUEST_ON_BRIDGE);
        assert_eq!(vm.status()["warnings"], json!([]));
        // Only SIGTERM saves.
        vm.client(&["stop"]).success();
        assert_eq!(vm.wait_exit(), 0);
        assert_contains(&vm.output(), "GUEST-SHUTDOWN");
    });
    assert_eq!(names(&host, "elsewhere"), [""; 0]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn revision_0_is_saved_by_sigterm_and_stays_paused() {
    is_saved_by_sigterm_and_stays_paused(0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn revision_1_is_saved_by_sigterm_and_stays_paused() {
    is_saved_by_sigterm_and_stays_paused(1);
}
