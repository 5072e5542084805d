//! The image under podman.

use crate::file_server::{CERTIFICATE, FileServer};
use crate::podman::{Container, image};
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::*;

#[test]
#[ignore = "needs root and the image"]
fn the_image_is_small_labelled_and_whole() {
    let host = need!(Host::new());
    let inspected = run(&["podman", "image", "inspect", &need!(image())]);
    let inspected = &serde_json::from_str::<Value>(&inspected).unwrap()[0];
    // A debug build of the binary is several times the size of a release, which has under 15 MB.
    let stat = ["-c%s", "/usr/local/bin/vmrunner"];
    let mut stat = Container::confined(&host, &["--entrypoint=stat"], &stat);
    let binary: u64 = stat.expect("\n").trim().parse().unwrap();
    assert_eq!(stat.wait_exit(), 0);
    drop(stat);
    assert!(inspected["Size"].as_u64().unwrap() - binary < 285_000_000);
    let version = &inspected["Labels"]["org.opencontainers.image.version"];
    assert_eq!(version, env!("CARGO_PKG_VERSION"));

    let script = "set -e; apt-get check -o Debug::NoLocking=1; dpkg-query -W; qemu-img --version
        ls -L /etc/ssl/certs/ca-certificates.crt /usr/share/OVMF/OVMF_CODE{,_4M}{,.secboot}.fd \
            /usr/share/OVMF/OVMF_VARS{,_4M}{,.ms}.fd
        ! ldd /usr/lib/*/qemu/*.so | grep 'not found'";
    let mut shell = Container::confined(&host, &["--entrypoint=bash"], &["-c", script]);
    assert_eq!(shell.wait_exit(), 0);
    assert_contains(&shell.output(), "qemu-system-x86\t1:10.");

    let script = "for file in /usr/share/OVMF/OVMF_VARS{,_4M}.ms.fd; do
        for name in {Corporation\\ {KEK,UEFI}\\ ,Production\\ P}CA\\ 2011 \
            {KEK\\ 2K,{Microsoft,Windows}\\ UEFI}\\ CA\\ 2023; do grep -q \"$name\" $file || exit; done
        done; vmrunner doctor";
    let mut shell = Container::confined(&host, &["--entrypoint=bash"], &["-c", script]);
    assert_eq!(shell.wait_exit(), 0);
    assert!(!shell.output().contains("CA 2023"), "{}", shell.output());
}

#[test]
#[ignore = "needs root and the image"]
fn a_desktop_runs_without_any_capability_and_stops_cleanly() {
    let host = need!(Host::new());
    need!(image());
    host.bootable_disk(BOOT_DISK, "");
    host.cd_image("tools.iso", "from-the-web");
    let server = FileServer::https(&host, &host.path("tools.iso"));
    spice::certify(&host, "tls", "127.0.0.1");
    let tls = json!({"certFile": "tls.crt", "keyFile": "tls.key"});
    host.write("vnc-password", "barley");
    host.write_spec(&manifest(json!({
        "firmware": "secure-4m",
        "useTpm": true,
        "disks": [{"file": BOOT_DISK, "bootindex": 1}, {"cdrom": {"image": server.url}}],
        "networks": [{"user": {"forwards": [{"hostPort": 7001, "guestPort": 7000}]}}],
        "display": {
            "spice": {"port": 5900, "ticket": "sesame", "usbRedirects": 2, "tls": tls},
            "vnc": {"port": 5901, "passwordFile": "vnc-password"},
        },
    })));
    let certificate = host.path(CERTIFICATE);
    let trust = format!("--volume={certificate}:/etc/ssl/certs/ca-certificates.crt");
    let mut vm = Container::boot(&host, &[&trust]);

    assert_eq!(vm.sh("show firmware"), "secure");
    assert_eq!(vm.sh("tpm-nv write key && tpm-nv read"), "key");
    assert_eq!(vm.sh("cdrom read label"), "from-the-web");
    assert_contains(&ask_guest("127.0.0.1:7001"), "cpus=1");
    let url = "spice+tls://127.0.0.1:5900";
    assert!(spice::gets_in_by_tls(&host, url, "tls-ca.crt", "sesame"));
    assert!(vnc::gets_in(&host, "127.0.0.1", 5901, Some("barley")));
    let status: Value = serde_json::from_str(&vm.exec(&["vmrunner", "status", "--json"])).unwrap();
    assert_eq!(status["pids"]["runner"], 1);

    vm.stop();
    assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
    assert!(host.exists("data/test/tpm2-00.permall"));
}

#[test]
#[ignore = "needs root and the image"]
fn a_user_who_is_not_root_gets_a_tap_from_the_bridge_helper() {
    let host = need!(Host::new());
    need!(image());
    host.network.add_bridge("br0", 1500);
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({"networks": [{"tap": {}}]})));
    run(&["mkdir", &host.path("data")]);
    run(&["chown", "-R", "1000", &host.path("")]);
    // With the mode that udev gives it on most hosts.
    run(&["mknod", "-m666", &host.path("tun"), "c", "10", "200"]);
    let device = format!("--device={}:/dev/net/tun", host.path("tun"));
    // podman would hand an added capability to the user, so the user is changed inside.
    let options = ["--cap-add=NET_ADMIN", &device, "--entrypoint=setpriv"];
    let command = "--reuid=1000 --regid=1000 --clear-groups --inh-caps=-all vmrunner --console \
                   --data-dir=/var/lib/vmrunner/test --runtime-dir=/tmp/test";
    let mut vm = Container::start(&host, &options, &command.split(' ').collect::<Vec<_>>());
    vm.wait_ready();

    let rights = vm.exec(&["grep", "CapEff", "/proc/1/status"]);
    assert_eq!(rights, "CapEff:\t0000000000000000");
    assert_contains(&ask_guest(GUEST_ON_BRIDGE), "cpus=1");
    vm.stop();
    assert_eq!(host.network.taps(), [Value::Null; 0]);
}

#[test]
#[ignore = "needs root and the image"]
fn too_low_a_memory_limit_is_warned_of_and_the_oom_kill_is_named() {
    let host = need!(Host::new());
    need!(image());
    host.write_spec(&manifest(json!({"maximumRam": "1Gi", "disks": []})));
    // QEMU touches all of the guest's RAM, as Windows would.
    let options = ["--memory=256m", "--memory-swap=256m"];
    let mut vm = Container::confined(&host, &options, &["--", "-mem-prealloc"]);
    assert_eq!(vm.wait_exit(), 1);
    assert_contains(&vm.log(), "the memory limit is 256Mi");
    assert_contains(&vm.log(), "SIGKILL, most likely by the OOM killer");
}
