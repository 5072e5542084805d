//! A `pod` network and a share, each beside the same helper started by hand for the same guest.

use std::process::Command;

use crate::figures::{Samples, Table, interleaved};
use crate::guest_io::{boot_with, fio, iperf};
use crate::support::network::Neighbour;
use crate::support::{Host, Process, fixtures, json, run, wait_until};

/// A difference of a few percent is at stake, under a spread of twenty.
const ROUNDS: usize = 30;
const MOST_TIME: f64 = 1.05;

/// Returns each contender's rates. The first is ours, and the second is by hand.
fn compare(
    table: &mut Table,
    (load, unit): (&str, &str),
    names: &[&str],
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<Vec<f64>> {
    let mut rates = vec![Vec::new(); names.len()];
    for turn in interleaved(names.len(), ROUNDS) {
        rates[turn].push(measure(turn));
    }
    for (name, rates) in names.iter().zip(&rates) {
        table.row(
            &format!("{load}: {name}"),
            &rates.iter().copied().collect(),
            unit,
        );
    }
    let ratios = over_ours(&rates, 1);
    table.row(
        &format!("{load}: by hand over ours, round by round"),
        &ratios,
        "times",
    );
    table.at_most(
        &format!("{load}, by hand over ours"),
        ratios.median(),
        MOST_TIME,
    );
    rates
}

fn over_ours(rates: &[Vec<f64>], other: usize) -> Samples {
    let pairs = rates[0].iter().zip(&rates[other]);
    pairs.map(|(ours, other)| other / ours).collect()
}

pub fn pod_network(host: &Host, table: &mut Table) {
    // One address of the server for each NIC.
    const SERVERS: [&str; 3] = ["10.77.0.2", "10.79.0.1", "10.79.0.2"];
    let node = Neighbour::of(&host.network);
    node.become_gateway(1500);
    let mut server = node.enter(|| {
        run(&["ip", "address", "add", "10.79.0.0/24", "dev", "lo"]);
        Process::spawn(Command::new("iperf3").args(["--server", "--forceflush"]))
    });
    let (passt, socket) = (fixtures::helper("passt").unwrap(), host.path("passt.sock"));
    let options = "--foreground --one-off --no-map-gw --mtu 1500 --ipv4-only --address 10.78.0.1 \
                   --netmask 24 --gateway 10.78.0.2 --socket";
    let _by_hand = Process::spawn(
        Command::new(&passt)
            .args(options.split_whitespace())
            .arg(&socket),
    );
    wait_until("passt's socket", || host.exists("passt.sock"));
    let netdev = format!("stream,id=hand,server=off,addr.type=unix,addr.path={socket}");
    let card = "virtio-net-pci,netdev=hand,mac=52:54:00:00:00:02,addr=0x14";
    let vm = json!({
        "networks": [{"pod": {"mac": "52:54:00:00:00:01"}}, {"user": {"mac": "52:54:00:00:00:03"}}],
        "extraArgs": ["-netdev", netdev, "-device", card],
    });
    let mut guest = boot_with(host, "iperf3", vm, &["--passt", &passt]);
    let ends = [
        ("10.77.0.1", "10.77.0.2"),
        ("10.78.0.1", "10.78.0.2"),
        ("10.0.2.15", "10.0.2.2"),
    ];
    guest.sh("ip address flush dev eth0");
    for (number, ((own, gateway), server)) in (1..).zip(ends.into_iter().zip(SERVERS)) {
        guest.sh(&format!(
            "nic=$(grep -l 00:00:0{number} /sys/class/net/eth*/address | cut -d/ -f5); \
             ip address add {own}/24 dev $nic && ip link set $nic up && \
             ip route add {server} via {gateway} dev $nic"
        ));
    }

    let names = ["vmrunner", "passt by hand", "a user network"];
    for (load, options) in [("TCP out", ""), ("TCP in", "--reverse")] {
        let measure = |turn: usize| iperf(&mut guest, &mut server, SERVERS[turn], options);
        let rates = compare(table, (load, "Mbit/s"), &names, measure);
        table.at_most(
            &format!("{load}, user over ours"),
            over_ours(&rates, 2).median(),
            1.0,
        );
    }
    guest.shut_down();
}

pub fn share(host: &Host, table: &mut Table) {
    const TAGS: [&str; 2] = ["ours", "hand"];
    // One file for both, in the host's cache, so that its disk has no say.
    host.write("folder/file", vec![1; 256 << 20]);
    let (virtiofsd, socket) = (fixtures::helper("virtiofsd").unwrap(), host.path("fs.sock"));
    let options = [
        "--shared-dir",
        &host.path("folder"),
        "--socket-path",
        &socket,
    ];
    let _by_hand = Process::spawn(Command::new(&virtiofsd).args(options));
    wait_until("virtiofsd's socket", || host.exists("fs.sock"));
    let chardev = format!("socket,id=hand,path={socket}");
    let card = "vhost-user-fs-pci,chardev=hand,tag=hand,queue-size=1024,addr=0x14";
    let vm = json!({
        "shares": [{"name": "ours", "path": "folder"}],
        "extraArgs": ["-chardev", chardev, "-device", card],
    });
    let mut guest = boot_with(host, "fio", vm, &["--virtiofsd", &virtiofsd]);
    for tag in TAGS {
        guest.sh(&format!(
            "modprobe virtiofs; mkdir /{tag} && mount -t virtiofs {tag} /{tag}"
        ));
    }
    for (load, unit, options) in [
        ("1M read", "MiB/s", "--rw=read --bs=1M"),
        ("1M write", "MiB/s", "--rw=write --bs=1M"),
        ("4k random read", "IOPS", "--rw=randread --bs=4k"),
    ] {
        let options = format!("{options} --time_based");
        let measure = |turn: usize| fio(&mut guest, &format!("/{}/file", TAGS[turn]), &options);
        compare(
            table,
            (load, unit),
            &["vmrunner", "virtiofsd by hand"],
            measure,
        );
    }
    guest.shut_down();
}
