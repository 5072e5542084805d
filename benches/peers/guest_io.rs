//! Disk, network and memory as a guest sees them. One guest has a device for each of the settings
//! that are compared, so they take turns within one boot.

use std::fs::File;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::figures::{Samples, Table, interleaved};
use crate::support::network::HOST_ON_BRIDGE;
use crate::support::{BOOT_DISK, Host, Process, Runner, Value, json, manifest, merged, run};
use crate::usage;

const ROUNDS: usize = 5;
/// A difference of a few percent is at stake, under a spread of twenty.
const NETWORK_ROUNDS: usize = 40;
const CPUS: u32 = 2;

/// Boots a guest that has the host's `program`.
pub fn boot_with<'host>(
    host: &'host Host,
    program: &str,
    mut vm: Value,
    options: &[&str],
) -> Runner<'host> {
    let pack = r#"p=$(command -v "$0"); ldd "$p" | grep -o "/[^ ]*" |
        xargs tar --transform s,usr/bin,bin, -chf "$1" "$p""#;
    run(&["sh", "-c", pack, program, &host.path("tools.tar")]);
    host.bootable_disk(BOOT_DISK, "agent=absent vmop=absent");
    let boot = json!({"file": BOOT_DISK, "bootindex": 1});
    let mut disks = vec![boot, json!({"file": "tools.tar", "name": "tools"})];
    disks.extend(vm["disks"].as_array().cloned().unwrap_or_default());
    vm["disks"] = disks.into();
    let size = json!({"maximumCpus": CPUS, "currentCpus": CPUS, "maximumRam": "1Gi"});
    host.write_spec(&manifest(merged(size, vm)));
    let mut guest = host.boot_with(options);
    let tools = device(&mut guest, "tools");
    guest.sh(&format!("tar -xf {tools} -C /"));
    guest
}

fn device(guest: &mut Runner, serial: &str) -> String {
    let file = guest.sh(&format!("grep -lx {serial} /sys/block/*/serial"));
    format!("/dev/{}", file.split('/').nth(3).unwrap())
}

/// A name, and the options of the file and of the device. VM-Operator's runner starts QEMU with
/// one CPU, and so gets one queue.
const OTHER_DISKS: [(&str, &str, &str); 4] = [
    ("QEMU's defaults", "", ""),
    ("VM-Operator, file", "", ",num-queues=1"),
    (
        "VM-Operator, device",
        ",cache.direct=on,aio=native,discard=unmap",
        ",num-queues=1",
    ),
    (
        "ours with io_uring",
        ",cache.direct=on,aio=io_uring,discard=unmap",
        ",iothread=disk-io",
    ),
];

/// A name, fio's options, and the requests a second that make one unit.
const DISK_LOADS: [(&str, &str, f64, &str); 5] = [
    (
        "4k random read",
        "--rw=randread --bs=4k --iodepth=32 --numjobs=2",
        1e3,
        "kIOPS",
    ),
    (
        "4k random write",
        "--rw=randwrite --bs=4k --iodepth=32 --numjobs=2",
        1e3,
        "kIOPS",
    ),
    (
        "4k write and flush",
        "--rw=randwrite --bs=4k --fdatasync=1",
        1e3,
        "kIOPS",
    ),
    ("1M read", "--rw=read --bs=1M --iodepth=8", 1.0, "MiB/s"),
    ("1M write", "--rw=write --bs=1M --iodepth=8", 1.0, "MiB/s"),
];

/// In requests a second.
pub fn fio(guest: &mut Runner, file: &str, options: &str) -> f64 {
    let report = guest.sh(&format!(
        "fio --name=load --filename={file} --direct=1 --runtime=1 --thread --norandommap \
         --gtod_reduce=1 --group_reporting --minimal {options}"
    ));
    // In fio's terse format, these are the requests a second that read and that write.
    let fields: Vec<_> = report.lines().last().unwrap().split(';').collect();
    [7, 48]
        .map(|field| fields[field].parse::<f64>().unwrap())
        .iter()
        .sum()
}

pub fn disk(host: &Host, table: &mut Table) {
    // One file for all, as two files never lie equally well on the host's disk.
    let file = host.path("scratch.raw");
    let fill = ["bs=1M", "count=1024", "oflag=direct", "conv=fsync"];
    run(&[&["dd", "if=/dev/zero", &format!("of={file}")], &fill[..]].concat());
    let mut names = vec!["vmrunner"];
    let mut arguments = Vec::new();
    for (index, (name, of_file, of_device)) in (1..).zip(OTHER_DISKS) {
        names.push(name);
        let node = format!("driver=file,filename={file},locking=off,node-name=file{index}");
        arguments.extend([
            "-blockdev".to_owned(),
            format!("{node}{of_file}"),
            "-blockdev".to_owned(),
            format!("driver=raw,file=file{index},node-name=raw{index}"),
            "-device".to_owned(),
            format!("virtio-blk-pci,drive=raw{index},serial=scratch{index}{of_device}"),
        ]);
    }
    let ours = json!([{"file": file, "name": "scratch0"}]);
    let mut guest = boot_with(
        host,
        "fio",
        json!({"disks": ours, "extraArgs": arguments}),
        &[],
    );
    let devices: Vec<_> = (0..names.len())
        .map(|index| device(&mut guest, &format!("scratch{index}")))
        .collect();

    let scratch = File::open(&file).unwrap();
    for (load, options, per_unit, unit) in DISK_LOADS {
        let mut rates = vec![Samples::default(); names.len()];
        for turn in interleaved(names.len(), ROUNDS) {
            // Reads start from the disk, and writes count once they are on it.
            posix_fadvise(&scratch, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
            let options = format!("--ioengine=libaio --end_fsync=1 {options}");
            rates[turn].add(fio(&mut guest, &devices[turn], &options) / per_unit);
        }
        for (name, rate) in names.iter().zip(&rates) {
            table.row(&format!("{load}: {name}"), rate, unit);
        }
    }
    guest.shut_down();
}

/// In Mbit/s.
pub fn iperf(guest: &mut Runner, server: &mut Process, address: &str, options: &str) -> f64 {
    server.expect("Server listening");
    let report = guest.sh(&format!(
        "iperf3 --client {address} --time 1 --parallel 4 --interval 0 --json {options}"
    ));
    let report: Value = serde_json::from_str(&report).unwrap();
    let rate = &report["end"]["sum_received"]["bits_per_second"];
    rate.as_f64().unwrap() / 1e6
}

pub fn network(host: &Host, table: &mut Table) {
    const PLAIN_HOST: &str = "192.168.77.1";
    host.network.add_bridge("br0", 1500);
    for change in [
        "link add br1 up type bridge",
        &format!("address add {PLAIN_HOST}/24 dev br1"),
        "tuntap add plain mode tap vnet_hdr",
        "link set plain master br1 up",
    ] {
        run(&["sh", "-c", &format!("ip {change}")]);
    }
    let mut server = Process::spawn(Command::new("iperf3").args(["--server", "--forceflush"]));
    let plain = [
        "-netdev",
        "tap,id=plain,ifname=plain,script=no,downscript=no",
        "-device",
        "virtio-net-pci,netdev=plain,addr=0x18",
    ];
    let vm = json!({"networks": [{"tap": {"bridge": "br0"}}], "extraArgs": plain});
    let mut guest = boot_with(host, "iperf3", vm, &[]);
    guest.sh("ip address add 192.168.77.2/24 dev eth1 && ip link set eth1 up");

    let ends = [
        ("vmrunner", HOST_ON_BRIDGE),
        ("QEMU's defaults, as in VM-Operator", PLAIN_HOST),
    ];
    for (load, options) in [("TCP out", ""), ("TCP in", "--reverse")] {
        let mut rates = <[Vec<f64>; 2]>::default();
        for turn in interleaved(ends.len(), NETWORK_ROUNDS) {
            rates[turn].push(iperf(&mut guest, &mut server, ends[turn].1, options));
        }
        for ((name, _), rate) in ends.iter().zip(&rates) {
            table.row(
                &format!("{load}: {name}"),
                &rate.iter().copied().collect(),
                "Mbit/s",
            );
        }
        let ratios = rates[0]
            .iter()
            .zip(&rates[1])
            .map(|(ours, plain)| ours / plain);
        table.row(
            &format!("{load}: vmrunner, round by round"),
            &ratios.collect(),
            "times",
        );
    }
    guest.shut_down();
}

pub fn free_pages(host: &Host, table: &mut Table) {
    let off = ["-set", "device.balloon.free-page-reporting=off"];
    let cases = [("vmrunner", &[][..]), ("without reporting", &off)];
    host.bootable_disk(BOOT_DISK, "");
    let mut sizes = <[(Samples, Samples); 2]>::default();
    for turn in interleaved(cases.len(), 3) {
        let vm = json!({"maximumRam": "1Gi", "extraArgs": cases[turn].1});
        host.write_spec(&manifest(vm));
        let mut guest = host.boot();
        let qemu = serde_json::from_value(guest.status()["pids"]["qemu"].take()).unwrap();
        guest.sh("mount -t tmpfs -o size=600m tmpfs /mnt");
        guest.sh("dd if=/dev/zero of=/mnt/fill bs=1M count=512");
        sizes[turn].0.add(usage::resident(qemu));
        guest.sh("rm /mnt/fill");
        sleep(Duration::from_secs(5));
        sizes[turn].1.add(usage::resident(qemu));
        guest.shut_down();
    }
    for ((name, _), (full, freed)) in cases.iter().zip(&sizes) {
        table.row(&format!("QEMU, 512 MiB in use: {name}"), full, "MiB");
        table.row(
            &format!("QEMU, 5 s after it is freed: {name}"),
            freed,
            "MiB",
        );
    }
}
