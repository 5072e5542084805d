//! Taps on a bridge, and QEMU's user network.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::Path;

use crate::support::mounts::{open_kvm_to_all, with_private_mounts};
use crate::support::network::{GUEST_ON_BRIDGE, GUEST_PORT, HOST_ON_BRIDGE, ask_guest};
use crate::support::*;

const NOBODY: u32 = 65534;
const HELPER: &str = "/usr/lib/qemu/qemu-bridge-helper";

fn link(host: &Host, name: &str) -> Value {
    let links = host.network.links();
    links
        .into_iter()
        .find(|link| link["ifname"] == name)
        .unwrap()
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_tap_carries_traffic_with_the_mtu_of_its_bridge() {
    let host = need!(Host::new());
    host.network.add_bridge("jumbo", 9000);
    run(&["ip", "link", "add", "narrow", "up", "type", "bridge"]);
    // Like most real bridges, this one has its MTU and its address from a port.
    run(&[
        "ip",
        "link",
        "add",
        "uplink",
        "address",
        "f2:00:00:00:00:01",
        "type",
        "veth",
    ]);
    run(&[
        "ip", "link", "set", "uplink", "mtu", "1450", "master", "narrow", "up",
    ]);
    let narrow = link(&host, "narrow");

    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"currentCpus": 2, "networks": [
        {"tap": {"bridge": "jumbo", "mac": "52:54:00:00:00:01"}},
        {"tap": {"bridge": "narrow", "mac": "52:54:00:00:00:02"}},
        {"tap": {"bridge": "narrow", "mac": "52:54:00:00:00:03", "mtu": 1400}},
    ]})));
    let mut vm = host.boot();
    assert_eq!(
        vm.sh("show nics"),
        "01:00.0 52:54:00:00:00:01 mtu=9000\n02:00.0 52:54:00:00:00:02 mtu=1450\n03:00.0 52:54:00:00:00:03 mtu=1400"
    );
    // The driver takes a queue for each CPU, and the test guest boots on one.
    vm.sh("rmmod virtio_net && modprobe virtio_net");
    vm.sh("ip address add 192.168.76.2/24 dev eth0 && ip link set eth0 up");
    assert_eq!(vm.sh("show queues"), "2");
    assert_eq!(ask_guest(GUEST_ON_BRIDGE), vm.sh("show summary"));
    vm.sh(&format!("ping -c1 -W60 -s8900 {HOST_ON_BRIDGE}"));
    assert_eq!(vm.uses_vhost(), fixtures::has_vhost());

    let taps = host.network.taps();
    let taps: Vec<_> = taps
        .iter()
        .map(|tap| json!([tap["master"], tap["mtu"]]))
        .collect();
    assert_eq!(
        json!(taps),
        json!([["jumbo", 9000], ["narrow", 1450], ["narrow", 1450]])
    );
    for property in ["mtu", "address"] {
        assert_eq!(link(&host, "narrow")[property], narrow[property]);
    }
    vm.shut_down();
    host.assert_nothing_left();
}

/// What an administrator does to let users onto a bridge, but in this mount namespace alone.
fn set_up_bridge_helper(host: &Host) {
    let path = |name: &str| host.path(&format!("private/{name}"));
    fs::create_dir(path("")).unwrap();
    run(&["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", &path("")]);

    run(&["install", "-m", "4755", HELPER, &path("helper")]);
    run(&["mount", "--bind", &path("helper"), HELPER]);
    run(&["mknod", "-m", "666", &path("tun"), "c", "10", "200"]);
    run(&["mount", "--bind", &path("tun"), "/dev/net/tun"]);

    run(&["install", "-d", &path("etc/qemu")]);
    run(&[
        "install",
        "-m",
        "644",
        "/dev/null",
        &path("etc/qemu/bridge.conf"),
    ]);
    let layers = format!("lowerdir={}:/etc", path("etc"));
    run(&["mount", "-t", "overlay", "-o", &layers, "overlay", "/etc"]);
    run(&["mount", "--bind", &path("etc/qemu"), "/etc/qemu"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_user_gets_a_tap_from_the_bridge_helper() {
    let mut host = need!(Host::new());
    need!(
        Path::new(HELPER)
            .exists()
            .then_some(())
            .ok_or(format!("needs {HELPER}"))
    );
    host.network.add_bridge("br0", 1500);
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"networks": [{"tap": {}}]})));
    // The build folder may be closed to that user.
    run(&["install", &host.binary, &host.path("vmrunner")]);
    host.binary = host.path("vmrunner");
    run(&["chown", "-R", &NOBODY.to_string(), &host.path("")]);
    let as_user = || {
        let mut command = host.run_command();
        command.uid(NOBODY).gid(NOBODY);
        command
    };

    with_private_mounts(|| {
        set_up_bridge_helper(&host);
        open_kvm_to_all();
        Finished::of(&mut as_user()).assert_failure(3, &["br0", "bridge.conf"]);

        fs::write("/etc/qemu/bridge.conf", "allow br0\n").unwrap();
        let mut vm = host.start(&mut as_user());
        vm.wait_ready();
        assert_eq!(ask_guest(GUEST_ON_BRIDGE), vm.sh("show summary"));
        vm.shut_down();
    });
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn ports_are_forwarded_and_restrict_cuts_off_all_else() {
    let host = need!(Host::new());
    host.guest_disk(
        BOOT_DISK,
        "ip address add 10.9.8.15/24 dev eth1; ip link set eth1 up",
    );
    host.write_spec(&manifest(json!({"networks": [
        {"user": {"mac": "52:54:00:00:00:01", "forwards": [
            {"hostPort": 0, "guestPort": GUEST_PORT},
            {"hostPort": 5353, "guestPort": 53, "protocol": "udp"},
        ]}},
        {"user": {"net": "10.9.8.0/24", "restrict": true, "forwards": [
            {"hostPort": 7001, "guestPort": GUEST_PORT, "address": "127.0.0.2"},
        ]}},
    ]})));
    let mut vm = host.boot();
    assert_eq!(
        vm.sh("cat /sys/class/net/eth0/address"),
        "52:54:00:00:00:01"
    );

    let summary = vm.sh("show summary");
    let chosen = format!("127.0.0.1:{}", vm.status()["forwards"][0]["hostPort"]);
    assert_eq!(ask_guest(&chosen), summary);
    assert_eq!(ask_guest("127.0.0.2:7001"), summary);
    let listeners = run(&[
        "ss",
        "--no-header",
        "--listening",
        "--numeric",
        "--tcp",
        "--udp",
    ]);
    let mut addresses = listeners
        .lines()
        .map(|line| line.split_whitespace().nth(4).unwrap());
    assert!(
        addresses.all(|address| address.starts_with("127.")),
        "{listeners}"
    );

    // Nothing listens on that port, and the guest counts such datagrams.
    let unclaimed = "awk '/^Udp: [0-9]/ {print ($3 > 0)}' /proc/net/snmp";
    assert_eq!(vm.sh(unclaimed), "0");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(b"hello", "127.0.0.1:5353").unwrap();
    vm.wait_sh(unclaimed, "1");

    // Address 2 of a user network stands for the host's loopback.
    let server = TcpListener::bind("127.0.0.1:8000").unwrap();
    server.set_nonblocking(true).unwrap();
    assert!(vm.try_sh("nc -w3 10.9.8.2 8000").is_err());
    assert!(
        server.accept().is_err(),
        "the restricted NIC reached the host"
    );
    vm.send_line("sleep 600 | nc 10.0.2.2 8000 &");
    let (mut guest, _) = wait_for("the guest's call", || {
        server.accept().map_err(|e| e.to_string())
    });
    guest.write_all(b"greetings from the host\n").unwrap();
    vm.expect("greetings from the host");
    vm.shut_down();
}
