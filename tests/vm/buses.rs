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

#[test]
#[ignore = "needs QEMU and root"]
fn disks_on_each_bus_follow_the_spec_and_go_into_snapshots_and_saves() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "modprobe -a sd_mod virtio_scsi ahci nvme");
    let scsi = disk("s", "scsi", json!({"sectorSize": 4096}));
    let sata = disk("a", "sata", json!({}));
    let nvme = disk("n", "nvme", json!({"sectorSize": 4096}));
    host.write_spec(&spec(&[&scsi, &sata, &nvme]));
    let mut vm = host.boot();
    let first = "nvme serial=n bytes=8388608 ro=0 sector=4096\n\
                 sata serial=a bytes=8388608 ro=0 sector=512\n\
                 scsi serial=s bytes=8388608 ro=0 sector=4096";
    vm.wait_sh(DRIVES, first);

    for name in ["s", "a", "n"] {
        write(&mut vm, name, &format!("on-{name}")).unwrap();
    }
    assert_eq!(vm.client(&["snapshot", &host.path("shot")]).code, 0);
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
    let refusal = vm.client(&["save"]);
    assert_eq!(refusal.code, 1);
    assert_contains(&refusal.stderr, "another `bus`");

    // Only SCSI grows now, and all but SATA come now.
    let [scsi, larger_sata, nvme] =
        [&scsi, &sata, &nvme].map(|it| merged(it.clone(), json!({"size": "16Mi"})));
    let read_only = json!({"readOnly": true});
    let (scsi_2, nvme_2) = (
        disk("s2", "scsi", read_only.clone()),
        disk("n2", "nvme", read_only),
    );
    let sata_2 = disk("a2", "sata", json!({}));
    vm.apply(&spec(&[
        &scsi,
        &larger_sata,
        &nvme,
        &scsi_2,
        &nvme_2,
        &sata_2,
    ]));
    vm.wait_sh(
        DRIVES,
        "nvme serial=n bytes=8388608 ro=0 sector=4096\n\
         nvme serial=n2 bytes=8388608 ro=0 sector=512\n\
         sata serial=a bytes=8388608 ro=0 sector=512\n\
         scsi serial=s bytes=16777216 ro=0 sector=4096\n\
         scsi serial=s2 bytes=8388608 ro=1 sector=512",
    );
    assert!(write(&mut vm, "n2", "no").is_err() && host.read("n2")[0] == 0);
    let waiting = |status: &Value| {
        let devices = status["devices"].as_array().unwrap().iter();
        let waiting = devices.filter(|it| it["reason"].to_string().contains("restart"));
        Value::from_iter(waiting.map(|it| it["name"].clone()))
    };
    assert_eq!(waiting(&vm.status()), json!(["a", "n", "a2"]));

    // What the guest has mounted stays.
    for name in ["s", "n"] {
        let node = node(name);
        vm.sh(&format!("mkdir /{name} && mke2fs -b 4096 {node} && modprobe -a crc32c_generic ext4 && mount -t ext4 {node} /{name}"));
    }
    vm.apply(&spec(&[&sata, &scsi_2]));
    vm.wait_status_that("both mounts to be found", |it| {
        waiting(it) == json!(["s", "n"])
    });
    vm.sh("umount /s /n");
    vm.signal(Signal::SIGHUP);
    let last = "sata serial=a bytes=8388608 ro=0 sector=512\n\
                scsi serial=s2 bytes=8388608 ro=1 sector=512";
    vm.wait_sh(DRIVES, last);
    vm.wait_status("/pending", json!([]));

    assert_eq!(vm.client(&["save"]).code, 0);
    assert_eq!(vm.wait_exit(), 0);
    host.write_spec(&spec(&[&larger_sata, &scsi_2]));
    let mut vm = host.start(&mut host.run_command());
    let status = vm.wait_status("/restartRequired", json!(["spec.vm.disks"]));
    assert_eq!(
        (&status["started"], waiting(&status)),
        (&json!("resumed"), json!(["a"]))
    );
    assert_eq!(vm.sh(DRIVES), last);
    write(&mut vm, "a", "resumed").unwrap();
    assert!(host.read("a").starts_with(b"resumed"));
    vm.shut_down();
    host.assert_nothing_left();
}
