//! CD drives.

use crate::format::{Format, in_both_formats};
use crate::support::*;

const READ: &str = "cdrom read label";

fn the_guest_sees_each_change_of_disc(format: Format) {
    let host = need!(Host::new());
    need!(skip::program("genisoimage"));
    let with_disc = |image: &str| match format {
        Format::Manifest => {
            manifest(json!({"disks": [{"file": BOOT_DISK}, {"cdrom": {"image": image}}]}))
        }
        Format::RunnerConfig => runner_config(json!({"drives": [
            {"type": "raw", "resource": BOOT_DISK},
            {"type": "ide-cd", "file": image},
        ]})),
    };
    let is_empty = |vm: &mut Runner| {
        vm.try_sh(READ)
            .is_err_and(|error| error.contains("No medium"))
    };
    host.guest_disk(BOOT_DISK, "");
    host.cd_image("one.iso", "one");
    host.cd_image("two.iso", "two");
    host.write_spec(&with_disc("one.iso"));
    let mut vm = host.boot();
    assert_eq!(vm.sh(READ), "one");

    let status = vm.apply(&with_disc("two.iso"));
    assert_eq!(status["restartRequired"], json!([]));
    vm.wait_sh(READ, "two");

    vm.apply(&with_disc(""));
    wait_until("an empty drive", || is_empty(&mut vm));
    vm.apply(&with_disc("one.iso"));
    vm.wait_sh(READ, "one");

    // A locked tray holds the change back until the guest opens it.
    vm.sh("cdrom lock");
    vm.apply(&with_disc("two.iso"));
    vm.wait_status_that("the lock to be reported", |status| {
        status["cdroms"][0]["pending"].to_string().contains("lock")
    });
    assert_eq!(vm.sh(READ), "one");
    vm.sh("cdrom unlock && cdrom eject");
    vm.wait_status("/cdroms/0/pending", Value::Null);
    // A retry may have come between the two commands, and it is then the new disc that is out.
    vm.sh("eject --trayclose /dev/sr0");
    vm.wait_sh(READ, "two");

    // A disc that the guest ejects stays out, also when something else in the spec changes.
    vm.sh("cdrom eject");
    let more_cpus = format.spec(
        json!({"currentCpus": 2, "disks": null, "drives": null}),
        json!({}),
    );
    vm.apply(&merged(with_disc("two.iso"), more_cpus));
    vm.wait_sh("show cpus", "2");
    assert!(is_empty(&mut vm));
    vm.shut_down();
}
in_both_formats!(the_guest_sees_each_change_of_disc);
