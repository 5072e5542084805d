//! `source` as a URL, and all that can go wrong on the way.

use std::fs;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::server::{Behaviour, Server};
use crate::support::{
    Finished, Host, MIB, Process, Runner, Signal, assert_contains, json, manifest, need, run, skip,
    try_run, wait_until,
};
use crate::{names_in, sha256, start_and_stop};

const IMAGE: &str = "image";
const DISK: &str = "disks/disk.raw";
const NOTHING: [&str; 0] = [];

/// An image of 4 MiB without zeros, its server, and a spec that names it.
fn serve_image(host: &Host) -> Server {
    let content: Vec<u8> = (1..=251).cycle().take(4 << 20).collect();
    host.write(IMAGE, content);
    fs::create_dir(host.path("disks")).unwrap();
    let server = Server::http(&host.path(IMAGE));
    use_source(host, &server.url("/image"), None);
    server
}

fn use_source(host: &Host, url: &str, sha256: Option<&str>) {
    let mut disk = json!({"file": DISK, "source": url});
    if let Some(sha256) = sha256 {
        disk["sha256"] = sha256.into();
    }
    host.write_spec(&manifest(json!({"disks": [disk]})));
}

/// Removes the disk again.
#[track_caller]
fn assert_start_makes_disk(host: &Host, command: Command) {
    start_and_stop(host, command);
    assert!(host.read(DISK) == host.read(IMAGE), "the disk differs");
    assert_eq!(names_in(host, "disks"), ["disk.raw"]);
    fs::remove_file(host.path(DISK)).unwrap();
}

fn start_stalled<'host>(host: &'host Host, server: &Server) -> Runner<'host> {
    server.behave(Behaviour::Stall(MIB));
    let mut runner = host.start(host.run_command().arg("--paused"));
    let status = runner.wait_status_that("the progress in the status", |status| {
        let reason = status["stateReason"].as_str().unwrap_or_default();
        status["state"] == "starting" && reason.contains("1 of 4 MiB (25%)")
    });
    let seconds = status["job"]["seconds"].as_u64().unwrap();
    let job =
        json!({"id": 1, "seconds": seconds, "kind": "download", "done": MIB, "total": 4 * MIB});
    assert_eq!(status["job"], job);
    runner
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_download_for_a_running_vm_is_a_job_that_an_edit_or_a_stop_calls_off() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    server.behave(Behaviour::Stall(MIB));
    let fetched = json!({"file": DISK, "source": server.url("/image")});
    let (without, with) = [json!([]), json!([fetched, {"file": "b", "size": "1Mi"}])]
        .map(|disks| manifest(json!({"disks": disks})))
        .into();
    host.write_spec(&without);
    let mut vm = host.start(&mut host.run_command());
    vm.wait_status("/state", "running");
    let stall = |vm: &mut Runner| {
        vm.apply(&with);
        let status = vm.wait_status("/job/done", MIB);
        assert_eq!(status["job"]["kind"], "download");
    };

    stall(&mut vm);
    vm.wait_status_that("the other disk", |it| {
        it["devices"][0]["present"] == true && it["state"] == "running"
    });
    vm.apply(&without);
    vm.wait_status("/job", json!(null));
    wait_until("the part to go", || names_in(&host, "disks").is_empty());

    stall(&mut vm);
    vm.client(&["stop", "--force"]).success();
    vm.wait_exit();
    assert!(!host.exists(DISK));

    host.write_spec(&without);
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");
    stall(&mut vm);
    server.behave(Behaviour::Serve);
    vm.client(&["wait", "applied"]).success();
    assert!(host.read(DISK) == host.read(IMAGE), "the disk differs");
    assert_eq!(names_in(&host, "disks"), ["disk.raw"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_cut_download_is_retried_and_then_fails_without_its_secrets() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    let url = format!("http://me:hunter2@{}/image?key=hunter2", server.address);
    use_source(&host, &url, None);
    server.behave(Behaviour::Cut(MIB));
    let failed = host.run_to_end(&[]);
    failed.assert_failure(3, &["spec.vm.disks[0]", "cannot download", "was cut"]);
    assert!(!failed.stderr.contains("hunter2"), "{}", failed.stderr);
    assert_eq!(server.requests(), ["GET /image?key=hunter2"; 4]);
    assert_eq!(names_in(&host, "disks"), NOTHING);

    server.behave(Behaviour::Serve);
    assert_start_makes_disk(&host, host.run_command());
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_reset_is_not_the_end_of_an_answer_without_a_length() {
    let host = need!(Host::for_waiting());
    let server = serve_image(&host);
    for count in [4096, MIB] {
        server.behave(Behaviour::Reset(count));
        let mut runner = host.start(host.run_command().arg("--paused"));
        runner.expect_log("trying again");
        server.behave(Behaviour::Serve);
        runner.wait_status("/state", "paused");
        runner.signal(Signal::SIGTERM);
        assert_eq!(runner.wait_exit(), 0);
        assert!(host.read(DISK) == host.read(IMAGE), "the disk differs");
        fs::remove_file(host.path(DISK)).unwrap();
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_pause_that_the_server_asks_for_is_shown_and_can_be_stopped() {
    let host = need!(Host::for_waiting());
    let server = serve_image(&host);
    server.behave(Behaviour::Busy(290));
    let mut runner = host.start(&mut host.run_command());
    runner.wait_status_that("the pause in the status", |status| {
        let reason = status["stateReason"].as_str().unwrap_or_default();
        reason.contains("503") && reason.contains("trying again in 290s")
    });
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);
    assert_eq!(server.requests().len(), 1);
    assert_eq!(names_in(&host, "disks"), NOTHING);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_wrong_download_is_refused_with_both_sums() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    let (right, wanted) = (host.read(IMAGE), sha256(&host.path(IMAGE)));
    use_source(&host, &server.url("/image"), Some(&wanted));
    host.write(IMAGE, &right[512..]);
    let found = sha256(&host.path(IMAGE));
    host.run_to_end(&[]).assert_failure(2, &[&wanted, &found]);
    assert_eq!(names_in(&host, "disks"), NOTHING);

    host.write(IMAGE, right);
    assert_start_makes_disk(&host, host.run_command());
}

/// A small file system that only this thread and its children see.
struct Volume(String);

impl Volume {
    fn mount(path: String, size: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        run(&["mount", "--make-rprivate", "/"]);
        run(&["mount", "-t", "tmpfs", "-o", size, "volume", &path]);
        Self(path)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        try_run(&["umount", "--lazy", &self.0]);
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_download_that_is_too_large_frees_the_volume_again() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    let volume = Volume::mount(host.path("disks"), "size=2m");
    let assert_too_large = || {
        let words = ["No space left", "too large for that volume"];
        host.run_to_end(&[]).assert_failure(3, &words);
        assert_eq!(names_in(&host, "disks"), NOTHING);
    };
    assert_too_large();
    assert_eq!(server.requests().len(), 1);

    // This one arrives whole, and outgrows the volume when it is unpacked.
    let (raw, packed) = (host.path(IMAGE), host.path("packed"));
    run(&["qemu-img", "convert", "-c", "-O", "qcow2", &raw, &packed]);
    let server = Server::http(&packed);
    use_source(&host, &server.url("/packed"), None);
    assert_too_large();

    run(&["mount", "-o", "remount,size=8m", &volume.0]);
    assert_start_makes_disk(&host, host.run_command());
}

#[test]
#[ignore = "needs QEMU and root"]
fn killed_downloads_leave_no_disk_and_do_not_pile_up() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    for _ in 0..2 {
        let mut runner = start_stalled(&host, &server);
        runner.signal(Signal::SIGKILL);
        runner.wait_exit();
        assert_eq!(names_in(&host, "disks"), [".disk.raw.partial"]);
        let leftovers = names_in(&host, "disks/.disk.raw.partial");
        assert_eq!(leftovers, ["download", "lock"]);
    }
    server.behave(Behaviour::Serve);
    assert_start_makes_disk(&host, host.run_command());
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_stop_ends_a_stalled_download_and_leaves_nothing() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    for signal in [Some(Signal::SIGTERM), Some(Signal::SIGINT), None] {
        let mut runner = start_stalled(&host, &server);
        match signal {
            Some(signal) => runner.signal(signal),
            None => drop(runner.client(&["stop"]).success()),
        }
        assert_eq!(runner.wait_exit(), 0);
        assert_contains(&runner.log(), &format!("downloading {}", server.url("")));
        assert!(
            !runner.log().contains("trying again"),
            "it sat out a timeout"
        );
        assert_eq!(names_in(&host, "disks"), NOTHING);
        host.assert_nothing_left();
    }
    server.behave(Behaviour::Serve);
    assert_start_makes_disk(&host, host.run_command());
}

#[test]
#[ignore = "needs QEMU and root"]
fn two_runners_make_one_disk_once() {
    let host = need!(Host::new());
    let server = serve_image(&host);
    let disk = json!({"file": DISK, "source": server.url("/image"), "readOnly": true});
    host.write_spec(&manifest(json!({"disks": [disk]})));
    let mut first = start_stalled(&host, &server);

    let mut second = host.vmrunner();
    second
        .args([
            "--paused",
            "--accel",
            "tcg",
            "-c",
            &host.path("config.yaml"),
        ])
        .args(["--data-dir", &host.path("data2")])
        .args(["--runtime-dir", &host.path("run2")]);
    let mut second = Process::spawn(&mut second);
    second.expect_log("waiting for another runner");
    server.behave(Behaviour::Serve);
    first.wait_status("/state", "paused");
    wait_until("the second QEMU", || {
        second.assert_alive("it had the disk");
        let lines = host.command_lines();
        lines.iter().filter(|line| line.contains(DISK)).count() == 2
    });
    assert_eq!(server.requests().len(), 1);
    assert!(host.read(DISK) == host.read(IMAGE), "the disk differs");
    assert_eq!(names_in(&host, "disks"), ["disk.raw"]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn https_is_verified_and_redirects_are_followed() {
    let host = need!(Host::new());
    need!(skip::program("openssl"));
    let plain = serve_image(&host);
    let secure = Server::https(&host, &host.path(IMAGE));
    let trusting = || {
        let mut command = host.run_command();
        command.env("SSL_CERT_FILE", host.path("ca.pem"));
        command
    };

    let without_authorities = || {
        let mut command = host.run_command();
        command.env("SSL_CERT_FILE", host.path("absent.pem"));
        command.env("SSL_CERT_DIR", host.path("absent"));
        command
    };
    assert_start_makes_disk(&host, without_authorities());

    plain.behave(Behaviour::Redirect(secure.url("/moved")));
    Finished::of(&mut without_authorities()).assert_failure(3, &["SSL_CERT_FILE"]);
    host.run_to_end(&[]).assert_failure(3, &["SSL_CERT_FILE"]);
    assert_eq!(secure.requests(), NOTHING);
    assert_start_makes_disk(&host, trusting());
    assert_eq!(secure.requests(), ["GET /moved"]);

    plain.behave(Behaviour::Serve);
    secure.behave(Behaviour::Redirect(plain.url("/mirror")));
    use_source(&host, &secure.url("/image"), None);
    Finished::of(&mut trusting()).assert_failure(3, &["from https to http"]);
    let sum = sha256(&host.path(IMAGE));
    use_source(&host, &secure.url("/image"), Some(&sum));
    assert_start_makes_disk(&host, trusting());
}

#[test]
#[ignore = "needs QEMU and root"]
fn the_proxy_variables_are_followed() {
    let host = need!(Host::new());
    need!(skip::program("openssl"));
    let origin = serve_image(&host);
    let secure = Server::https(&host, &host.path(IMAGE));
    let proxy = Server::http(&host.path(IMAGE));
    let download = |url: &str, variable: &str| {
        use_source(&host, url, None);
        let mut command = host.run_command();
        command
            .env(variable, proxy.url(""))
            .env("no_proxy", "example.test,127.0.0.0/8")
            .env("SSL_CERT_FILE", host.path("ca.pem"));
        assert_start_makes_disk(&host, command);
    };

    download(&origin.url("/direct"), "http_proxy");
    assert_eq!(origin.requests(), ["GET /direct"]);
    download("http://images.test/plain", "http_proxy");
    proxy.behave(Behaviour::Tunnel(secure.address));
    download("https://images.test/secure", "HTTPS_PROXY");
    assert_eq!(secure.requests(), ["GET /secure"]);
    let wanted = ["GET http://images.test/plain", "CONNECT images.test:443"];
    assert_eq!(proxy.requests(), wanted);
}
