//! The user's cache of downloads.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;
use std::time::UNIX_EPOCH;

use crate::server::{Behaviour, Server};
use crate::support::mounts::with_private_mounts;
use crate::support::{
    Finished, Host, MIB, Process, Runner, SPEC, Signal, Value, assert_contains, json, manifest,
    merged, need, run,
};
use crate::user::User;
use crate::{names_in, sha256, start_paused};

const IMAGE: &str = "image";
const DISK: &str = "disks/disk.raw";
const ENTRIES: &str = "cache/sources";
const NOTHING: [&str; 0] = [];

/// 4 MiB without zeros.
fn publish(host: &Host, edition: u8) {
    let content = (edition..=251).cycle().take(4 << 20);
    host.write(IMAGE, Vec::from_iter(content));
}

fn serve(host: &Host) -> Server {
    publish(host, 1);
    fs::create_dir(host.path("disks")).unwrap();
    let server = Server::tagged(&host.path(IMAGE));
    use_disk(host, json!({"source": server.url("/latest")}));
    server
}

fn use_disk(host: &Host, fields: Value) {
    let disk = merged(json!({"file": DISK}), fields);
    host.write_spec(&manifest(json!({"disks": [disk]})));
}

/// Stops the runner, checks its disk against the image and removes it. Returns the log.
#[track_caller]
fn finish(host: &Host, mut runner: Runner) -> String {
    runner.wait_status("/state", "paused");
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);
    assert!(host.read(DISK) == host.read(IMAGE), "the disk differs");
    fs::remove_file(host.path(DISK)).unwrap();
    runner.log()
}

/// `methods` are those of all requests that it makes.
#[track_caller]
fn assert_start_asks(host: &Host, server: &Server, methods: &[&str]) -> String {
    let before = server.requests().len();
    let log = finish(host, start_paused(host, host.run_command()));
    let requests = server.requests().split_off(before);
    let asked = requests.iter().filter_map(|it| it.split(' ').next());
    assert_eq!(Vec::from_iter(asked), methods, "{log}");
    log
}

fn only_entry(host: &Host) -> String {
    let [name] = names_in(host, ENTRIES).try_into().unwrap();
    host.path(&format!("{ENTRIES}/{name}"))
}

#[test]
#[ignore = "needs QEMU and root"]
fn without_a_checksum_the_server_says_whether_the_copy_will_do() {
    let host = need!(Host::new());
    let server = serve(&host);
    assert_start_asks(&host, &server, &["GET"]);
    assert_start_asks(&host, &server, &["HEAD"]);
    publish(&host, 2);
    assert_start_asks(&host, &server, &["HEAD", "GET"]);

    server.behave(Behaviour::OnlyGet);
    let log = assert_start_asks(&host, &server, &["HEAD", "GET"]);
    assert_contains(&log, "from the cache");
    server.behave(Behaviour::Busy(1));
    let log = assert_start_asks(&host, &server, &["HEAD", "GET"]);
    assert_contains(&log, "may be out of date");

    server.behave(Behaviour::Serve);
    let entry = File::options().write(true).open(only_entry(&host));
    entry.unwrap().write_all_at(b"rot", 2 * MIB).unwrap();
    assert_start_asks(&host, &server, &["HEAD", "GET"]);
    run(&["truncate", "-s", "2M", &only_entry(&host)]);
    assert_start_asks(&host, &server, &["GET"]);

    let entry = File::open(only_entry(&host)).unwrap();
    entry.set_modified(UNIX_EPOCH).unwrap();
    let silent = Server::http(&host.path(IMAGE));
    use_disk(&host, json!({"source": silent.url("/latest")}));
    assert_contains(&assert_start_asks(&host, &silent, &["GET"]), "not cached");
    assert_eq!(names_in(&host, ENTRIES), NOTHING);
}

#[test]
#[ignore = "needs QEMU and root"]
fn with_a_checksum_nothing_is_asked_twice_and_no_secret_is_kept() {
    let host = need!(Host::new());
    let server = serve(&host);
    let sum = sha256(&host.path(IMAGE));
    let url = |token| format!("http://me:hunter2@{}/1?key={token}", server.address);
    use_disk(&host, json!({"source": url("hunter2"), "sha256": sum}));
    for verb in ["doctor", "plan"] {
        let mut command = host.client(&[verb, "-c", &host.path(SPEC), "--accel=tcg"]);
        Finished::of(command.args(["--data-dir", &host.path("data")])).success();
    }
    assert!(!host.exists("cache") && server.requests().is_empty());
    assert_start_asks(&host, &server, &["GET"]);
    let entry = only_entry(&host);
    assert!(!String::from_utf8_lossy(&fs::read(&entry).unwrap()).contains("hunter2"));
    assert_eq!(fs::metadata(entry).unwrap().mode() & 0o777, 0o600);
    use_disk(&host, json!({"source": url("renewed"), "sha256": sum}));
    assert_start_asks(&host, &server, &[]);

    publish(&host, 2);
    use_disk(&host, json!({"source": server.url("/2"), "sha256": sum}));
    host.run_to_end(&[]).assert_failure(2, &[&sum]);
    only_entry(&host);
}

fn start_stalled<'host>(host: &'host Host, server: &Server) -> Runner<'host> {
    server.behave(Behaviour::Stall(MIB));
    let mut runner = host.start(host.run_command().arg("--paused"));
    runner.wait_status("/job/done", MIB);
    runner
}

fn start_waiting(host: &Host, server: &Server) -> Process {
    let disk = json!({"file": "other.raw", "source": server.url("/latest")});
    host.write("other.yaml", manifest(json!({"disks": [disk]})).to_string());
    let mut command = host.vmrunner();
    command
        .args([
            "--ephemeral",
            "--paused",
            "--accel=tcg",
            "-c",
            &host.path("other.yaml"),
        ])
        .args(["--runtime-dir", &host.path("run2")])
        .env("TMPDIR", host.path(""));
    let second = Process::spawn(&mut command);
    second.expect_log("waiting for another runner to download");
    second
}

fn stop_once_ready(host: &Host, mut second: Process) {
    let wait = ["wait", "paused", "--runtime-dir", &host.path("run2")];
    Finished::of(host.vmrunner().args(wait)).success();
    second.signal(Signal::SIGTERM);
    assert_eq!(second.wait_exit(), 0);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_download_is_shared_and_outlasts_a_kill_and_an_emptied_cache() {
    let host = need!(Host::new());
    let server = serve(&host);
    let first = start_stalled(&host, &server);
    let second = start_waiting(&host, &server);
    server.behave(Behaviour::Serve);
    stop_once_ready(&host, second);
    finish(&host, first);
    assert_eq!(server.requests(), ["GET /latest", "HEAD /latest"]);

    fs::remove_dir_all(host.path("cache")).unwrap();
    let first = start_stalled(&host, &server);
    fs::remove_dir_all(host.path("cache")).unwrap();
    server.behave(Behaviour::Serve);
    assert_contains(&finish(&host, first), "emptied meanwhile");

    let mut first = start_stalled(&host, &server);
    let second = start_waiting(&host, &server);
    first.signal(Signal::SIGKILL);
    first.wait_exit();
    server.behave(Behaviour::Serve);
    stop_once_ready(&host, second);
    only_entry(&host);
    assert_start_asks(&host, &server, &["HEAD"]);

    use_disk(&host, json!({"source": server.url("/abandoned")}));
    let mut killed = start_stalled(&host, &server);
    killed.signal(Signal::SIGKILL);
    killed.wait_exit();
    server.behave(Behaviour::Serve);
    use_disk(&host, json!({"source": server.url("/other")}));
    assert_start_asks(&host, &server, &["GET"]);
    let names = names_in(&host, ENTRIES);
    assert!(names.len() == 2 && !names[0].starts_with('.'), "{names:?}");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_start_does_without_a_cache_that_is_unusable_or_in_the_way() {
    let host = need!(Host::new());
    let _server = serve(&host);
    let start_with = |cache: &str| {
        let mut command = host.run_command();
        command.env("VMRUNNER_CACHE_DIR", cache);
        command.current_dir(host.path("disks"));
        finish(&host, start_paused(&host, command))
    };
    assert!(!start_with("off").contains("cache"));
    assert_eq!(names_in(&host, "disks"), NOTHING);
    with_private_mounts(|| {
        fs::create_dir(host.path("cache")).unwrap();
        for (options, words) in [("ro", "Read-only"), ("size=2m", "No space left")] {
            let cache = host.path("cache");
            run(&["mount", "-t", "tmpfs", "-o", options, "volume", &cache]);
            assert_contains(&start_with(&cache), words);
        }
        assert_eq!(names_in(&host, ENTRIES), NOTHING);

        // Room for the disk, and not for both.
        let disks = host.path("disks");
        run(&["mount", "-t", "tmpfs", "-o", "size=5m", "volume", &disks]);
        start_with(&host.path("disks/cache"));
        assert_eq!(names_in(&host, "disks/cache/sources"), NOTHING);
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_users_cache_is_in_the_home_but_a_pod_has_none() {
    let host = need!(Host::new());
    let server = serve(&host);
    let user = User::own(&host);
    let run_once = |change: &dyn Fn(&mut Command) -> &mut Command| {
        let mut command = user.vmrunner(&["--ephemeral", "--paused", "-c", SPEC]);
        let mut runner = Process::spawn(change(&mut command));
        Finished::of(&mut user.vmrunner(&["wait", "paused"])).success();
        runner.signal(Signal::SIGTERM);
        assert_eq!(runner.wait_exit(), 0);
        assert!(!runner.log().contains("not cached"), "{}", runner.log());
    };
    run_once(&|it| it.env("KUBERNETES_SERVICE_HOST", "127.0.0.1"));
    run_once(&|it| it.env_remove("HOME"));
    assert_eq!(names_in(&host, "home"), NOTHING);
    run_once(&|it| it);
    run_once(&|it| it);
    assert_eq!(names_in(&host, "home/.cache/vmrunner/sources").len(), 1);
    assert_eq!(server.requests()[2..], ["GET /latest", "HEAD /latest"]);
}
