//! What a guest on a user network is told, and where its forwards lead.

use std::fs;

use crate::support::mounts::with_private_mounts;
use crate::support::network::{GUEST_PORT, ask_guest};
use crate::support::*;

const SHOW_LEASE: &str = r#"printf '#!/bin/sh\n[ $1 != bound ] || echo "$ip|$domain|$search"\n' >/run/lease
chmod +x /run/lease"#;

fn lease(vm: &mut Runner, nic: &str) -> String {
    vm.sh(&format!(
        "ip link set {nic} up; udhcpc -fnq -t60 -T1 -O search -i {nic} -s /run/lease 2>&1 | grep '|'"
    ))
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_guest_gets_the_hosts_domains_and_forwards_reach_its_own_address() {
    let host = need!(Host::new());
    let fixed = "ip address add 10.9.8.50/24 dev eth1; ip link set eth1 up";
    host.guest_disk(BOOT_DISK, &format!("{SHOW_LEASE}\n{fixed}"));
    let forward = |port| json!([{"hostPort": port, "guestPort": port}]);
    let fixed = json!({"user": {
        "net": "10.9.8.0/24", "guestAddress": "10.9.8.50", "restrict": true,
        "forwards": forward(GUEST_PORT),
    }});
    host.write_spec(&manifest(
        json!({"networks": [{"user": {"forwards": forward(7001)}}, fixed]}),
    ));
    // With the first two, these fill the answer to the last byte that we use.
    let long = ["a", "b", "c", "d"]
        .map(|letter| letter.repeat(55))
        .join(" ");
    let search = format!("corp.example lab.example {long}");
    let text = format!("domain old.example\nsearch a..b {search} more.example.\n");
    host.write("resolv.conf", text);

    with_private_mounts(|| {
        run(&[
            "mount",
            "--bind",
            &host.path("resolv.conf"),
            "/etc/resolv.conf",
        ]);
        let mut vm = host.boot();
        assert_eq!(
            lease(&mut vm, "eth0"),
            format!("10.0.2.15|corp.example|{search}")
        );
        assert!(mentions(&vm.status()["warnings"], "a..b more.example;"));
        assert_eq!(lease(&mut vm, "eth1"), "10.9.8.50||");

        vm.client(&["wait", "--port", "7000"]).success();
        assert_eq!(ask_guest("127.0.0.1:7000"), vm.sh("show summary"));
        vm.client(&["wait", "--port", "7001", "--timeout", "0"])
            .assert_failure(1, &["7001", "10.0.2.15", "guestAddress"]);

        let nics = vm.sh("show nics");
        vm.shut_down();
        host.write_spec(&manifest(json!({"networks": [fixed]})));
        let mut vm = host.boot();
        assert_eq!(Some(vm.sh("show nics").as_str()), nics.lines().last());
        vm.shut_down();
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_domains_of_systemd_resolved_are_found_and_ipv6_servers_are_a_warning() {
    let host = need!(Host::for_waiting());
    host.write_spec(&manifest(json!({"networks": [{"user": {}}], "disks": []})));
    host.write("resolv.conf", "nameserver 127.0.0.53\nsearch .\n");
    let plan = || Finished::of(host.vmrunner().args(["plan", "-c", &host.path(SPEC)]));
    with_private_mounts(|| {
        // Also where resolv.conf is a link into /run.
        run(&["mount", "-t", "tmpfs", "tmpfs", "/run"]);
        fs::create_dir_all("/run/systemd/resolve").unwrap();
        fs::write("/run/systemd/resolve/resolv.conf", "search vpn.example\n").unwrap();
        host.write("etc/resolv.conf", host.read("resolv.conf"));
        let layers = format!("lowerdir={}:/etc", host.path("etc"));
        run(&["mount", "-t", "overlay", "-o", &layers, "overlay", "/etc"]);
        assert_contains(&plan().success(), "dnssearch=vpn.example,");

        host.write("resolv.conf", "nameserver 2001:db8::1\n");
        run(&[
            "mount",
            "--bind",
            &host.path("resolv.conf"),
            "/etc/resolv.conf",
        ]);
        assert_contains(&plan().stderr, "no IPv4 name server");
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_status_names_the_address_that_qemu_forwards_to() {
    let host = need!(Host::for_waiting());
    let nets = [
        "10.1.2.3",
        "172.17.0.0",
        "130.1.0.0",
        "192.168.7.0",
        "198.18.9.0",
        "203.0.113.32",
        "10.9.8.64/27",
        "10.7.0.0/255.255.0.0",
    ];
    let nic = |net| json!({"user": {"net": net, "forwards": [{"hostPort": 0, "guestPort": 22}]}});
    host.write_spec(&manifest(json!({"networks": nets.map(nic), "disks": []})));
    let mut vm = host.start(host.run_command().arg("--paused"));
    let status = vm.wait_status("/state", "paused");
    let command = r#"{"command-line": "info usernet"}"#;
    let table = vm.client(&["qmp", "human-monitor-command", command]).json();
    let rules = table
        .as_str()
        .unwrap()
        .lines()
        .filter(|it| it.contains("HOST_FORWARD"));
    let real: Vec<_> = rules
        .filter_map(|it| it.split_whitespace().nth(4))
        .collect();
    let ours = status["forwards"].as_array().unwrap().iter();
    assert_eq!(
        json!(real),
        Value::from_iter(ours.map(|it| it["guestAddress"].clone()))
    );
    assert_eq!(real.len(), nets.len());
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn check_refuses_an_address_that_the_guest_cannot_have_and_warns_of_twins() {
    let host = need!(Host::for_waiting());
    let check = |networks| {
        host.write_spec(&manifest(json!({"networks": networks, "disks": []})));
        Finished::of(host.vmrunner().args(["check", "-c", &host.path(SPEC)]))
    };
    for (net, address, words) in [
        (None, "10.0.3.50", "outside the network 10.0.2.0/24"),
        (None, "10.0.2.2", "gateway"),
        (None, "10.0.2.3", "name server"),
        (None, "10.0.2.0", "own address"),
        (Some("10.1.0.0/27"), "10.1.0.31", "broadcast"),
        (None, "10.0.2.50/24", "not an IPv4 address"),
    ] {
        check(json!([{"user": {"net": net, "guestAddress": address}}]))
            .assert_failure(2, &["networks[0].user.guestAddress", words]);
    }
    let twins = check(json!([{"user": {}}, {"user": {}}]));
    twins.assert_failure(0, &["networks[1]", "told apart", "`name`"]);
    assert_eq!(
        check(json!([{"user": {}}, {"name": "a", "user": {}}])).stderr,
        ""
    );
}
