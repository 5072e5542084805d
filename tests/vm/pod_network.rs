//! A guest with its host's address, in a network namespace that is laid out as a pod's.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};

use nix::sys::signal::kill;

use crate::support::mounts::with_private_mounts;
use crate::support::network::{Neighbour, ask_guest};
use crate::support::*;

const POD: [&str; 2] = ["10.77.0.1", "[fd77::1]"];
/// How many datagrams of each family have come to a port on which nothing listens.
const STRAY_DATAGRAMS: [&str; 2] = [
    "awk '/^Udp: [0-9]/ {print $3}' /proc/net/snmp",
    "awk '/^Udp6NoPorts/ {print $2}' /proc/net/snmp6",
];

fn pod() -> Result<(Host, Neighbour), skip::Lack> {
    skip::program("passt")?;
    let host = Host::new()?;
    let node = Neighbour::of(&host.network);
    node.become_gateway(1400);
    run(&[
        "sh",
        "-c",
        "echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start",
    ]);
    Ok((host, node))
}

#[test]
#[ignore = "needs QEMU, passt and root"]
fn the_guest_is_the_pod_for_both_families_and_protocols_and_gets_a_new_passt() {
    with_private_mounts(|| {
        let (host, node) = need!(pod());
        let passt = need!(fixtures::helper("passt"));
        host.write(
            "resolv.conf",
            "nameserver 10.77.0.53\nsearch team.svc.test\n",
        );
        run(&[
            "mount",
            "--bind",
            &host.path("resolv.conf"),
            "/etc/resolv.conf",
        ]);
        host.guest_disk(BOOT_DISK, "");
        let spec = |networks| manifest(json!({"networks": networks, "display": {"vnc": {}}}));
        host.write_spec(&spec(json!([{"pod": {"mac": "52:54:00:12:34:56"}}])));
        let mut vm = host.boot_with(&["--listen", ":9100", "--passt", &passt]);
        assert_eq!(
            vm.sh("dhcp"),
            "10.77.0.1/24 via 10.77.0.2 mtu 1400 dns 10.77.0.53 search team.svc.test"
        );
        // The guest has no client for DHCPv6. Its route comes from a router advertisement.
        vm.sh("ip address add fd77::1/64 dev eth0");
        vm.wait_sh("ip -6 route | grep -c ^default", "1");
        vm.wait_sh("ip address | grep -c tentative || :", "0");
        vm.sh("nc -ll -p 80 -e echo low & :");
        let uuid = vm.sh("show uuid");

        for (pod, strays) in POD.into_iter().zip(STRAY_DATAGRAMS) {
            let ask = |port: u16| node.enter(|| ask_guest(&format!("{pod}:{port}")));
            assert_contains(&ask(7000), &uuid);
            assert_eq!(ask(80), "low");
            let gateway = pod.replace(".0.1", ".0.2").replace("::1", "::2");
            let (tcp, udp) = node.enter(|| {
                let address = format!("{gateway}:69");
                (
                    TcpListener::bind(&address).unwrap(),
                    UdpSocket::bind(&address).unwrap(),
                )
            });
            let before = vm.sh(strays);
            wait_until("a datagram to reach the guest", || {
                udp.send_to(b"in", format!("{pod}:1234")).unwrap();
                vm.sh(strays) != before
            });
            let bare = gateway.trim_matches(['[', ']']);
            vm.sh(&format!(
                "echo out | nc {bare} 69 & tftp -g -r note -l /tmp/note {bare} & :"
            ));
            let (client, address) = tcp.accept().unwrap();
            assert_eq!(std::io::read_to_string(client).unwrap(), "out\n");
            assert_eq!(address.ip().to_string(), pod.trim_matches(['[', ']']));
            udp.set_read_timeout(Some(PATIENCE)).unwrap();
            let (_, sender) = udp.recv_from(&mut [0; 512]).unwrap();
            assert_eq!(sender.ip(), address.ip());
            // The first and last block of that file.
            udp.send_to(&[b"\0\x03\0\x01", pod.as_bytes()].concat(), sender)
                .unwrap();
            vm.wait_sh("cat /tmp/note", pod);
        }

        // The runner's own ports stay its own, and what is on loopback stays out of reach.
        let listeners = run(&["ss", "-Hltnp", "sport = 5900 or sport = 9100"]);
        assert_eq!(listeners.lines().count(), 2, "{listeners}");
        assert!(!listeners.contains("passt"), "{listeners}");
        assert!(TcpStream::connect("127.0.0.1:5900").is_ok());
        assert_eq!(
            vm.sh("nc -w 5 10.77.0.2 5900 </dev/null 2>/dev/null || :"),
            ""
        );
        let second = ["--ephemeral", "--runtime-dir", &host.path("second")];
        let mut twin = host.vmrunner();
        twin.args(["run", "-c", &host.path(SPEC), "--accel=tcg"])
            .args(second);
        Finished::of(&mut twin).assert_failure(3, &["another VM has this host's ports"]);

        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            let old = host.processes_of("passt");
            kill(old[0], signal).unwrap();
            wait_until("a new passt", || {
                let now = host.processes_of("passt");
                now.len() == 1 && now != old
            });
            assert_contains(&node.enter(|| ask_guest("10.77.0.1:7000")), &uuid);
        }
        vm.expect_log("passt was killed by SIGKILL; it is being started again");
        vm.wait_status("/ailments", json!([]));

        vm.apply(&spec(json!([])));
        vm.wait_sh("show nics", "");
        wait_until("passt to end", || host.processes_of("passt").is_empty());
        let status = vm.apply(&spec(json!([{"pod": {}}])));
        assert_eq!(status["restartRequired"], json!(["spec.vm.networks"]));
        assert_eq!(status["ailments"], json!([]));
        vm.shut_down();
        host.assert_nothing_left();
    });
}

#[test]
#[ignore = "needs QEMU, passt and root"]
fn a_guest_that_goes_on_at_another_address_is_made_to_ask_for_it() {
    let (host, node) = need!(pod());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"networks": [{"pod": {}}]})));
    let mut holder = host.boot();
    holder.sh("dhcp");
    let changes = "cat /sys/class/net/eth0/carrier_changes";
    let before: u32 = holder.sh(changes).parse().unwrap();
    run(&["ip", "address", "flush", "cable"]);
    run(&["ip", "address", "add", "10.77.0.9/24", "dev", "cable"]);
    run(&["ip", "route", "add", "default", "via", "10.77.0.2"]);

    // Both need the same ports, so it goes by way of a save.
    let mut heir = host.start(host.run_command().arg("--take-over"));
    heir.expect_log("standing by");
    holder.client(&["handover"]).success();
    assert_eq!(holder.wait_exit(), 0);
    heir.wait_status("/started", "resumed");
    heir.wait_status("/state", "running");
    heir.wait_sh(changes, &(before + 2).to_string());
    assert_contains(&heir.sh("dhcp"), "10.77.0.9/24");
    // With Debian 12's passt, the client must speak first.
    heir.sh("nc -ll -p 80 -e head -n 1 & :");
    heir.wait_sh("netstat -ltn | grep -c :80", "1");
    let mut client = node.enter(|| TcpStream::connect("10.77.0.9:80").unwrap());
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.write_all(b"echo\n").unwrap();
    assert_eq!(std::io::read_to_string(client).unwrap(), "echo\n");

    // Another network has its own ports, so the guest moves there live.
    let mut last = node.enter(|| {
        run(&["ip", "route", "add", "default", "via", "10.77.0.9"]);
        let passt = fixtures::helper("passt").unwrap();
        host.start(host.run_command().args(["--take-over", "--passt", &passt]))
    });
    last.expect_log("standing by");
    heir.client(&["handover"]).success();
    assert_eq!(heir.wait_exit(), 0);
    host.assert_nothing_left();
    last.wait_status("/started", "takenOver");
    last.wait_sh(changes, &(before + 4).to_string());
    assert_contains(&last.sh("dhcp"), "10.77.0.2/24");
    ask_guest("10.77.0.2:7000");

    // Even then passt goes.
    last.signal(Signal::SIGKILL);
    wait_until("all to end", || node.processes().is_empty());
}

#[test]
#[ignore = "needs QEMU, passt and root"]
fn a_host_without_passt_a_route_or_user_namespaces_is_refused_with_a_remedy() {
    need!(skip::program("passt"));
    let host = need!(Host::for_waiting());
    host.write_spec(&manifest(json!({"networks": [{"pod": {}}], "disks": []})));
    let refusal = host.run_to_end(&["--passt", "no-passt"]);
    refusal.assert_failure(3, &["the package passt", "no default route"]);
    let node = Neighbour::of(&host.network);
    node.become_gateway(1500);
    let report = host.doctor_after("").success();
    assert_contains(&report, "ports below 1024 do not reach the guest");
    let refusal = host.doctor_after("echo 0 >/proc/sys/user/max_user_namespaces;");
    assert_eq!(refusal.code, 3);
    assert_contains(&refusal.stdout, "allowed to make a user namespace");
    assert!(!host.exists(DATA_DIR));
}

#[test]
#[ignore = "needs QEMU, passt and root"]
fn a_second_launch_for_another_machine_type_gets_every_port() {
    let (host, _node) = need!(pod());
    host.write_spec(&manifest(json!({"networks": [{"pod": {}}], "disks": []})));
    let start = || {
        let mut vm = host.start(host.run_command().arg("--paused"));
        let status = vm.wait_status("/state", "paused");
        // passt takes the ports of TCP first.
        wait_until("passt to listen", || !run(&["ss", "-Hlun"]).is_empty());
        let ports = run(&["ss", "-Hltn"]).lines().count();
        vm.signal(Signal::SIGTERM);
        assert_eq!(vm.wait_exit(), 0);
        (status, ports)
    };
    let (status, ports) = start();
    let record = String::from_utf8(host.read("data/machine.json")).unwrap();
    let dropped = record.replace(status["machineType"].as_str().unwrap(), "pc-q35-99.9");
    host.write("data/machine.json", dropped);
    let (status, ports_again) = start();
    assert!(mentions(&status["warnings"], "pc-q35-99.9"));
    assert_eq!(ports_again, ports);
}
