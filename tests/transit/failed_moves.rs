//! Until the record says otherwise, the guest goes on where it was.

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::common::*;
use crate::support::network::Neighbour;
use crate::support::*;
use crate::{BOOT_ID, arrived, standby};

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_stays_through_refusals_kills_and_a_cut_link_and_then_moves_to_another_host() {
    let host = need!(host());
    let neighbour = Neighbour::of(&host.network);
    host.network.add_bridge("br0", 1500);
    host.write_spec(&guest_vm(json!({
        "firmware": "uefi", "useTpm": true, "networks": [{"tap": {}}],
        "disks": [{"name": "a", "file": "a.qcow2", "size": "1Mi"}],
    })));
    let mut holder = host.boot_with(&["--node-name", "here"]);
    let boot = holder.sh(BOOT_ID);
    holder.sh("tpm-nv write sealed");
    let times = || {
        run(&[
            "stat",
            "-c",
            "%i %y",
            &host.path(TPM_STATE),
            &host.path(VARIABLES),
        ])
    };
    let untouched = times();
    let other = neighbour.enter(|| standby(&host, &["--node-name", "there"]));

    holder
        .client(&["handover"])
        .assert_failure(1, &["the standby cannot", "bridge `br0`"]);
    neighbour.enter(|| run(&["ip", "link", "add", "br0", "up", "type", "bridge"]));

    let interrupt = |upset: &dyn Fn(), words: &[&str]| {
        neighbour.throttle(true);
        let mut request = Process::spawn(&mut host.client(&["handover"]));
        wait_until("the stream to flow", || {
            let status = Finished::of(&mut host.client(&["status", "--json"])).json();
            status["job"]["total"].as_u64() > Some(0)
        });
        upset();
        assert_eq!(request.wait_exit(), 1);
        words
            .iter()
            .for_each(|word| assert_contains(&request.log(), word));
        neighbour.throttle(false);
        wait_until("the standby to drop its copy", || {
            neighbour.processes().len() == 1
        });
    };
    let child = |name: &str| -> Pid {
        let is_it = |pid: &Pid| process_status(*pid, "Name") == name;
        neighbour.processes().into_iter().find(is_it).unwrap()
    };
    interrupt(
        &|| kill(child(QEMU), Signal::SIGKILL).unwrap(),
        &["hand-over has failed"],
    );
    interrupt(
        &|| kill(child(SWTPM), Signal::SIGKILL).unwrap(),
        &["hand-over has failed"],
    );
    interrupt(&|| neighbour.link("down"), &["stream has broken"]);
    neighbour.link("up");

    // The whole guest arrives, and the holder cannot write its decision.
    let pid = holder.pid().to_string();
    let limit = |bytes: &str| {
        drop(run(&[
            "prlimit",
            "--pid",
            &pid,
            &format!("--fsize={bytes}:"),
        ]))
    };
    interrupt(
        &|| (limit("1"), neighbour.throttle(false)).1,
        &["holder.json", "too large"],
    );
    limit("unlimited");
    assert_eq!(
        times(),
        untouched,
        "a standby has written the VM's own files"
    );
    assert_eq!(
        holder.sh("echo x | dd of=/dev/vda conv=fsync 2>&-; tpm-nv read"),
        "sealed"
    );

    holder.client(&["handover"]).success();
    assert_eq!(holder.wait_exit(), 0);
    let mut vm = arrived(other, "takenOver");
    assert_eq!(
        vm.sh(&format!("{BOOT_ID}; tpm-nv read; head -n1 /dev/vda")),
        format!("{boot}\nsealedx")
    );
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_standby_declines_a_copy_of_the_disk() {
    let host = need!(Host::for_waiting());
    host.write("disks/a.raw", [1; 4096]);
    host.write("copies/a.raw", [1; 4096]);
    host.write_spec(&empty_vm(json!({"disks": [{"file": "disks/a.raw"}]})));
    let holder = start_paused(&host, &[]);
    mounts::with_private_mounts(|| {
        run(&["mount", "--bind", &host.path("copies"), &host.path("disks")]);
        let _standby = standby(&host, &[]);
        holder
            .client(&["handover"])
            .assert_failure(1, &["a.raw", "shared storage"]);
    });
    end(holder);
}
