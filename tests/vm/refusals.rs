//! Starts that must fail before anything runs or is written.

use std::fs;
use std::net::TcpListener;

use crate::support::mounts::with_private_mounts;
use crate::support::*;

fn host() -> Result<Host, skip::Lack> {
    let host = Host::new()?;
    host.guest_disk(BOOT_DISK, "");
    Ok(host)
}

#[track_caller]
fn assert_refused(host: &Host, vm: Value, options: &[&str], code: i32, words: &[&str]) {
    host.write_spec(&manifest(vm));
    host.run_to_end(options).assert_failure(code, words);
    assert!(!host.exists(DATA_DIR), "the data directory was made");
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_bad_spec_is_exit_2() {
    let host = need!(host());
    let words = ["config.yaml:", "spec.vm", "useTPM", "useTpm"];
    assert_refused(&host, json!({"useTPM": true}), &[], 2, &words);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_missing_program_firmware_or_image_is_exit_3() {
    let host = need!(host());
    let absent = host.path("absent");
    assert_refused(&host, json!({}), &["--qemu", &absent], 3, &[&absent]);
    assert_refused(
        &host,
        json!({"useTpm": true}),
        &["--swtpm", &absent],
        3,
        &[&absent],
    );

    fs::create_dir(host.path("empty")).unwrap();
    let options = ["--firmware-dir", &host.path("empty")];
    assert_refused(
        &host,
        json!({"firmware": "uefi"}),
        &options,
        3,
        &["uefi", "ovmf"],
    );

    for disk in [
        json!({"hostDevice": absent}),
        json!({"file": absent}),
        json!({"cdrom": {"image": absent}}),
    ] {
        assert_refused(
            &host,
            json!({"disks": [disk]}),
            &[],
            3,
            &[&absent, "spec.vm.disks[0]"],
        );
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_missing_bridge_or_device_is_exit_3() {
    let host = need!(host());
    host.network.add_bridge("br-lan", 1500);
    let on = |bridge: &str| json!({"networks": [{"tap": {"bridge": bridge}}]});
    assert_refused(
        &host,
        on("br0"),
        &[],
        3,
        &["br0", "spec.vm.networks[0].tap.bridge", "br-lan"],
    );

    with_private_mounts(|| {
        run(&["mount", "-t", "tmpfs", "tmpfs", "/dev/net"]);
        assert_refused(&host, on("br-lan"), &[], 3, &["/dev/net/tun"]);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_port_in_use_is_exit_3() {
    let host = need!(host());
    let _holder = TcpListener::bind("127.0.0.1:5901").unwrap();
    let spice = json!({"displays": [{"spice": {"port": 5901}}]});
    assert_refused(&host, spice, &[], 3, &["5901"]);
    let forward =
        json!({"networks": [{"user": {"forwards": [{"hostPort": 5901, "guestPort": 22}]}}]});
    assert_refused(&host, forward, &[], 3, &["5901"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_second_runner_names_the_first_and_disturbs_nothing() {
    let host = need!(host());
    host.write_spec(&manifest(json!({})));
    let mut first = host.start(host.run_command().arg("--paused"));
    let before = first.wait_status("/state", "paused");

    host.run_to_end(&[])
        .assert_failure(3, &[&first.pid().to_string()]);
    assert_eq!(first.status()["pids"], before["pids"]);
    first.signal(Signal::SIGTERM);
    assert_eq!(first.wait_exit(), 0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_newer_data_directory_is_refused_untouched() {
    let host = need!(host());
    host.write_spec(&manifest(json!({"firmware": "uefi", "useTpm": true})));
    let record = r#"{"format": 999, "somethingNew": true}"#;
    host.write("data/machine.json", record);

    host.run_to_end(&[])
        .assert_failure(3, &["machine.json", "newer"]);
    assert_eq!(host.read("data/machine.json"), record.as_bytes());
    assert_eq!(run(&["ls", "-A", &host.path(DATA_DIR)]), "machine.json");
}
