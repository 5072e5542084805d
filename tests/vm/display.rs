//! SPICE and VNC, as real clients meet them.

use crate::format::{Format, in_both_formats};
use crate::support::network::HOST_ON_BRIDGE;
use crate::support::*;

const PORT: u16 = 5930;

fn host() -> Result<Host, skip::Lack> {
    skip::program(spice::CLIENT)?;
    let host = Host::new()?;
    // It gives the host an address besides loopback.
    host.network.add_bridge("br0", 1500);
    host.guest_disk(BOOT_DISK, "");
    Ok(host)
}

fn gets_in(host: &Host, password: Option<&str>) -> bool {
    spice::gets_in(host, HOST_ON_BRIDGE, PORT, password)
}

/// There is a screen without a guest.
fn start_paused(host: &Host) -> Runner<'_> {
    let mut vm =
        host.start(
            host.run_command()
                .args(["--paused", "--trace-qmp", "--log-level", "trace"]),
        );
    vm.wait_status("/state", "paused");
    vm
}

fn assert_is_kept_secret(host: &Host, vm: &Runner, secret: &str) {
    let public = [
        vm.log(),
        vm.status().to_string(),
        host.command_lines().join("\n"),
    ];
    for text in public {
        assert!(!text.contains(secret), "{text}");
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn only_the_ticket_lets_a_client_in() {
    let host = need!(host());
    let ticket = "open, sesame";
    let spice =
        json!({"port": PORT, "ticket": ticket, "usbRedirects": 3, "streamingVideo": "filter"});
    host.write_spec(&manifest(json!({"displays": [{"spice": spice}]})));
    let mut vm = host.start(
        host.run_command()
            .args(["--trace-qmp", "--log-level", "trace"]),
    );
    vm.wait_ready();

    assert!(gets_in(&host, Some(ticket)));
    assert!(!gets_in(&host, Some("open, barley")));
    assert!(!gets_in(&host, None));
    assert_is_kept_secret(&host, &vm, "sesame");
    vm.expect_log("not encrypted");

    assert_eq!(
        vm.sh("show ports"),
        "1 org.qemu.guest_agent.0\n2 org.jdrupes.vmop_agent.0\n3 com.redhat.spice.0"
    );
    // A redirection is nothing to the guest until a client plugs a device into it.
    let tree = vm
        .client(&[
            "qmp",
            "human-monitor-command",
            r#"{"command-line": "info qtree"}"#,
        ])
        .success();
    assert_eq!(tree.matches("dev: usb-redir").count(), 3);
    assert_contains(&tree, "dev: hda-duplex");
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn without_a_password_a_manifest_stays_on_loopback() {
    let host = need!(host());
    host.write_spec(&manifest(json!({"displays": [{"spice": {"port": PORT}}]})));
    let _vm = start_paused(&host);

    assert!(spice::gets_in(&host, "127.0.0.1", PORT, None));
    assert!(!gets_in(&host, None));
}

#[test]
#[ignore = "needs QEMU and root"]
fn without_a_password_a_runner_config_is_open_and_says_so() {
    let host = need!(host());
    host.write_spec(&runner_config(
        json!({"display": {"spice": {"port": PORT}}}),
    ));
    let mut vm = start_paused(&host);
    assert!(gets_in(&host, None));
    assert!(mentions(&vm.status()["warnings"], "password"));

    // QEMU cannot turn passwords on later.
    host.write("display-password", "too late");
    let status = vm.wait_status_that("a needed restart", |s| s["restartRequired"] != json!([]));
    assert_eq!(status["spice"]["passwordsSet"], Value::Null);
}

fn the_password_is_followed_live(format: Format) {
    let host = need!(host());
    let password_file = (format == Format::Manifest).then_some("display-password");
    let display = json!({"spice": {"port": PORT, "passwordFile": password_file}});
    host.write_spec(&format.spec(json!({"display": display}), json!({})));
    host.write("display-password", "first secret");
    let mut vm = start_paused(&host);
    assert!(gets_in(&host, Some("first secret")));

    host.write("display-password", "second secret");
    vm.wait_status("/spice/passwordsSet", 2);
    assert!(gets_in(&host, Some("second secret")));
    assert!(!gets_in(&host, Some("first secret")));

    host.write("password-expiry", "now");
    wait_until("the password to expire", || {
        !gets_in(&host, Some("second secret"))
    });
    // In the year 2100.
    host.write("password-expiry", "4102444800");
    wait_until("the password to be valid", || {
        gets_in(&host, Some("second secret"))
    });

    assert_is_kept_secret(&host, &vm, "first secret");
    assert_is_kept_secret(&host, &vm, "second secret");
}
in_both_formats!(the_password_is_followed_live);

#[test]
#[ignore = "needs QEMU and root"]
fn loopback_works_on_a_host_without_ipv4() {
    let host = need!(host());
    run(&["ip", "address", "flush", "dev", "br0"]);
    run(&["ip", "address", "add", "fd00::1/64", "dev", "br0", "nodad"]);
    host.write_spec(&manifest(json!({"displays": [{"spice": {"port": PORT}}]})));
    let _vm = start_paused(&host);
    assert!(std::net::TcpStream::connect(("127.0.0.1", PORT)).is_ok());
    assert!(std::net::TcpStream::connect(("fd00::1", PORT)).is_err());
}

#[test]
#[ignore = "needs QEMU and root"]
fn with_tls_only_a_client_that_verifies_the_certificate_gets_in() {
    let host = need!(host());
    need!(skip::program("openssl"));
    spice::certify(&host, "a", HOST_ON_BRIDGE);
    spice::certify(&host, "b", HOST_ON_BRIDGE);
    // As Notepad saves it.
    let text = String::from_utf8(host.read("a.crt")).unwrap();
    host.write("a.crt", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let spec = |tls: Value| {
        let spice = json!({"port": PORT, "ticket": "sesame", "tls": tls});
        manifest(json!({"display": {"spice": spice}}))
    };
    for (key, words) in [
        ("b.key", "is not the key of"),
        ("a.crt", "holds no private key"),
        ("none.key", "cannot read"),
    ] {
        host.write_spec(&spec(json!({"certFile": "a.crt", "keyFile": key})));
        (host.run_to_end(&[])).assert_failure(2, &["spice.tls.keyFile", words]);
    }

    host.write_spec(&spec(json!({"certFile": "a.crt", "keyFile": "a.key"})));
    // QEMU's user cannot read the key's file.
    run(&["chmod", "600", &host.path("a.key")]);
    run(&["chown", "nobody", &host.path(BOOT_DISK)]);
    let options = ["--paused", "--run-as", "nobody", "--log-level", "trace"];
    let mut vm = host.start(host.run_command().args(options));
    assert_eq!(vm.wait_status("/state", "paused")["spice"]["tls"], true);
    let url = format!("spice+tls://{HOST_ON_BRIDGE}:{PORT}");
    assert!(spice::gets_in_by_tls(&host, &url, "a-ca.crt", "sesame"));
    assert!(!spice::gets_in_by_tls(&host, &url, "a-ca.crt", "barley"));
    assert!(!spice::gets_in_by_tls(&host, &url, "b-ca.crt", "sesame"));
    assert!(!gets_in(&host, Some("sesame")));
    let key = String::from_utf8(host.read("a.key")).unwrap();
    assert_is_kept_secret(&host, &vm, key.lines().nth(1).unwrap());
    assert!(!vm.log().contains("not encrypted"));

    let renewed = spec(json!({"certFile": "b.crt", "keyFile": "b.key", "caFile": "b-ca.crt"}));
    let waiting = json!(["spec.vm.display.spice.tls"]);
    assert_eq!(vm.apply(&renewed)["restartRequired"], waiting);
    vm.client(&["stop"]).success();
    vm.wait_exit();
    let _vm = start_paused(&host);
    assert!(spice::gets_in_by_tls(&host, &url, "b-ca.crt", "sesame"));
}

#[test]
#[ignore = "needs QEMU and root"]
fn vnc_stays_on_loopback_unless_it_has_a_password() {
    let host = need!(host());
    need!(skip::program(vnc::CLIENT));
    let spec = |vnc: Value| manifest(json!({"display": {"vnc": vnc}}));
    host.write("long", "open sesame\n");
    for (vnc, words) in [
        (json!({"address": "0.0.0.0"}), "set passwordFile"),
        (json!({"passwordFile": "long"}), "only 8 bytes"),
        (json!({"address": "::", "passwordFile": ""}), "is empty"),
    ] {
        host.write_spec(&spec(vnc));
        (host.run_to_end(&[])).assert_failure(2, &["display.vnc", words]);
    }
    host.write_spec(&manifest(json!({"display": {"vnc": {}, "spice": {}}})));
    (host.run_to_end(&[])).assert_failure(2, &["5900 is already used"]);

    host.write_spec(&spec(json!({})));
    let mut vm = start_paused(&host);
    assert_eq!(
        vm.status()["vnc"],
        json!({"address": "127.0.0.1", "port": 5900})
    );
    assert!(vnc::gets_in(&host, "127.0.0.1", 5900, None));
    assert!(!vnc::gets_in(&host, HOST_ON_BRIDGE, 5900, None));
    vm.client(&["stop"]).success();
    vm.wait_exit();

    host.write("password", "sesame\r\n");
    let open = json!({"address": "0.0.0.0", "port": PORT, "passwordFile": "password"});
    host.write_spec(&spec(open));
    let vm = start_paused(&host);
    assert!(vnc::gets_in(&host, HOST_ON_BRIDGE, PORT, Some("sesame")));
    assert!(!vnc::gets_in(&host, HOST_ON_BRIDGE, PORT, Some("barley")));
    assert_is_kept_secret(&host, &vm, "sesame");
    vm.expect_log("not encrypted");
}
