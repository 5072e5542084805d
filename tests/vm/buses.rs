//! Disks on SCSI, SATA and NVMe, as the guest sees them.

use crate::support::*;

/// Without the names, which depend on which driver is first.
const DRIVES: &str = "show drives | cut -d' ' -f1-5";

fn spec(disks: &[&Value]) -> Value {
    let boot = json!({"file": BOOT_DISK});
    manifest(json!({"disks": ([&[&boot], disks].concat())}))
}

fn disk(name: &str, bus: &str, more: Value) -> Value {
    merged(
        json!({"name": name, "file": name, "size": "8Mi", "bus": bus}),
        more,
    )
}

/// Shell text for its device in the guest.
fn node(name: &str) -> String {
    format!("/dev/$(show drives | awk '/serial={name} / {{print $6}}')")
}

fn write(vm: &mut Runner, name: &str, text: &str) -> Result<String, String> {
    vm.try_sh(&format!(
        "echo {text} | dd of={} bs=4096 conv=sync,fsync",
        node(name)
    ))
}

/// The disks that wait for a restart.
fn waiting(status: &Value) -> Value {
    let devices = status["devices"].as_array().unwrap().iter();
    let waiting = devices.filter(|it| it["reason"].to_string().contains("restart"));
    Value::from_iter(waiting.map(|it| it["name"].clone()))
}

#[test]
#[ignore = "needs QEMU and root"]
fn disks_on_each_bus_follow_the_spec_and_go_into_snapshots_and_saves() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "modprobe -a sd_mod virtio_scsi ahci nvme");
    let scsi = disk("s", "scsi", json!({"sectorSize": 4096}));
    let sata = disk("a", "sata", json!({}));
    host.write_spec(&spec(&[&scsi, &sata]));
    let mut vm = host.boot();
    vm.wait_sh(
        DRIVES,
        "sata serial=a bytes=8388608 ro=0 sector=512\n\
         scsi serial=s bytes=8388608 ro=0 sector=4096",
    );
    vm.client(&["save"]).success();
    assert_eq!(vm.wait_exit(), 0);
    let mut vm = host.start(&mut host.run_command());
    let status = vm.wait_status_that("the spec to apply", |it| {
        it["specsApplied"] == 1 && it["state"] == "running"
    });
    assert_eq!(status["started"], "resumed");
    assert_eq!(status["restartRequired"], json!([]));

    // All but SATA come live.
    let nvme = disk("n", "nvme", json!({"sectorSize": 4096}));
    let scsi_2 = disk("s2", "scsi", json!({"readOnly": true}));
    let nvme_2 = disk("n2", "nvme", json!({"readOnly": true}));
    let sata_2 = disk("a2", "sata", json!({}));
    vm.apply(&spec(&[&scsi, &sata, &nvme, &scsi_2, &nvme_2, &sata_2]));
    let all = "nvme serial=n bytes=8388608 ro=0 sector=4096\n\
               nvme serial=n2 bytes=8388608 ro=0 sector=512\n\
               sata serial=a bytes=8388608 ro=0 sector=512\n\
               scsi serial=s bytes=8388608 ro=0 sector=4096\n\
               scsi serial=s2 bytes=8388608 ro=1 sector=512";
    vm.wait_sh(DRIVES, all);
    assert_eq!(waiting(&vm.status()), json!(["a2"]));
    assert!(write(&mut vm, "n2", "no").is_err() && host.read("n2")[0] == 0);
    vm.client(&["save"]).assert_failure(1, &["another `bus`"]);

    for name in ["s", "a", "n"] {
        write(&mut vm, name, &format!("on-{name}")).unwrap();
    }
    vm.client(&["snapshot", &host.path("shot")]).success();
    for (index, name) in [(1, "s"), (2, "a"), (3, "n")] {
        write(&mut vm, name, "later").unwrap();
        assert!(host.read(name).starts_with(b"later"));
        let image = host.path(&format!("shot/disk{index}.qcow2"));
        run(&["qemu-img", "convert", &image, &host.path("copy")]);
        assert!(
            host.read("copy")
                .starts_with(format!("on-{name}").as_bytes())
        );
    }

    // Only SCSI grows live.
    let [scsi, sata, nvme] = [scsi, sata, nvme].map(|it| merged(it, json!({"size": "16Mi"})));
    let status = vm.apply(&spec(&[&scsi, &sata, &nvme, &scsi_2, &nvme_2]));
    assert_eq!(status["restartRequired"], json!(["spec.vm.disks"]));
    assert_eq!(waiting(&status), json!(["a", "n"]));
    vm.wait_sh(
        DRIVES,
        &all.replace("=s bytes=8388608", "=s bytes=16777216"),
    );

    // And only SCSI goes live, once it is not mounted.
    vm.sh(&format!(
        "modprobe -a crc32c_generic ext4 && mke2fs -b 4096 {0} && mount -t ext4 {0} /mnt",
        node("s")
    ));
    vm.apply(&spec(&[]));
    vm.wait_status_that("the mount to be found", |it| {
        waiting(it) == json!(["s", "a", "n", "n2"])
    });
    vm.sh("umount /mnt");
    vm.signal(Signal::SIGHUP);
    vm.wait_sh("show drives | cut -d' ' -f1 | xargs", "nvme nvme sata");
    vm.shut_down();
    host.assert_nothing_left();
}
