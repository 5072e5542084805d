//! A disk has one writer, or any number of readers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::stat::{Mode, SFlag, mknod};

use crate::common::*;
use crate::support::mounts::{LoopDevice, with_private_mounts};
use crate::support::*;

/// A VM with directories of its own, and this one disk.
fn vm(host: &Host, name: &str, disk: Value) -> Command {
    let path = |file: &str| host.path(&format!("{name}-{file}"));
    host.write(
        &format!("{name}-spec"),
        empty_vm(json!({"disks": [disk]})).to_string(),
    );
    let mut command = host.vmrunner();
    command.args([
        "run",
        "--paused",
        "--accel",
        "tcg",
        "--config",
        &path("spec"),
    ]);
    command.args(["--data-dir", &path("data"), "--runtime-dir", &path("run")]);
    command
}

#[track_caller]
fn start<'a>(host: &'a Host, name: &str, disk: Value) -> Runner<'a> {
    let vm = host.start(&mut vm(host, name, disk));
    vm.expect_log("started test");
    vm
}

#[track_caller]
fn assert_refused(host: &Host, disk: Value) {
    let words = ["spec.vm.disks[0]", "in use by another VM"];
    Finished::of(&mut vm(host, "refused", disk)).assert_failure(3, &words);
    assert!(!host.exists("refused-data"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn an_image_has_one_writer_or_many_readers() {
    let host = need!(host());
    let writable = || json!({"file": "disk.raw", "size": "1Mi"});
    let read_only = || json!({"file": "disk.raw", "readOnly": true});

    let writer = start(&host, "writer", writable());
    fs::hard_link(host.path("disk.raw"), host.path("link.raw")).unwrap();
    assert_refused(&host, json!({"file": "link.raw", "size": "2Mi"}));
    assert_refused(&host, read_only());
    assert_eq!(host.read("disk.raw").len() as u64, MIB);
    end(writer);

    let readers = ["one", "two"].map(|name| start(&host, name, read_only()));
    assert_refused(&host, writable());
    readers.into_iter().for_each(end);
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_device_in_use_is_refused_through_another_node_too() {
    let host = need!(host());
    host.write("backing", vec![0; 1 << 20]);
    let device = need!(LoopDevice::on(&host.path("backing")));
    let node = host.path("dev/node");
    let disk = |path: &str, read_only: bool| json!({"hostDevice": path, "readOnly": read_only});

    with_private_mounts(|| {
        // As a container gets it.
        crate::mount(&host, "dev", "tmpfs", "dev");
        let number = fs::metadata(&device.path).unwrap().rdev();
        mknod(node.as_str(), SFlag::S_IFBLK, Mode::S_IRWXU, number).unwrap();

        let writer = start(&host, "writer", disk(&device.path, false));
        assert_refused(&host, disk(&device.path, false));
        assert_refused(&host, disk(&node, false));
        assert_refused(&host, disk(&node, true));
        end(writer);

        let one = start(&host, "one", disk(&device.path, true));
        end(start(&host, "two", disk(&node, true)));
        end(one);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_device_that_the_host_holds_is_not_blamed_on_a_vm() {
    let host = need!(host());
    host.write("backing", vec![0; 2 << 20]);
    let device = need!(LoopDevice::on(&host.path("backing")));
    let assert_held = |words: &[&str]| {
        let refused = Finished::of(&mut vm(&host, "held", json!({"hostDevice": device.path})));
        refused.assert_failure(3, words);
        assert!(!refused.stderr.contains("another VM"), "{refused:?}");
    };
    run(&["mkfs.ext4", "-q", &device.path]);
    let place = host.path("mounted");
    fs::create_dir(&place).unwrap();

    with_private_mounts(|| {
        run(&["mount", &device.path, &place]);
        assert_held(&[&format!("mounted on {place}; unmount")]);

        // Not every kernel has the device mapper, so the mount holds it, and sysfs is made up.
        host.write("holders/dm-0/dm/name", "guest--vg-root\n");
        host.write("holders/dm-0/dm/uuid", "LVM-1\n");
        let holders = device.path.replace("/dev/", "/sys/block/") + "/holders";
        run(&["mount", "--bind", &host.path("holders"), &holders]);
        assert_held(&["vgchange -an guest-vg", "global_filter"]);
        run(&["umount", &place]);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn either_directory_admits_one_runner() {
    let host = need!(host());
    host.write_spec(&empty_vm(json!({"useTpm": true})));
    let first = start_paused(&host, &[]);
    let before = first.status()["pids"].clone();

    let holder = first.pid().to_string();
    for (data, runtime, word) in [
        (DATA_DIR, "other-run", &*holder),
        ("other-data", RUNTIME_DIR, "runtime directory"),
    ] {
        let mut second = host.vmrunner();
        second.args(["run", "--config", &host.path(SPEC)]);
        second.args([
            "--data-dir",
            &host.path(data),
            "--runtime-dir",
            &host.path(runtime),
        ]);
        Finished::of(&mut second).assert_failure(3, &["another runner", word]);
    }
    assert_eq!(first.status()["pids"], before);
    end(first);
}
