//! No number of clients keeps a probe or a stop from getting through.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{Backlog, listen};

use crate::support::{Host, Process, assert_contains, json, need, run, wait_until};
use crate::{ask, diskless, raw_client, socket_name, start_paused};

const LISTEN: &str = "127.0.0.1:9100";
/// More than any of the runner's limits.
const CROWD: usize = 300;
/// Less than it takes the runner to give up on an idle client.
const AT_ONCE: Duration = Duration::from_secs(8);

fn http_client(bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(LISTEN).unwrap();
    socket.set_read_timeout(Some(AT_ONCE)).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

fn first_line(socket: impl Read) -> String {
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line).unwrap();
    line
}

#[test]
#[ignore = "starts QEMU"]
fn probes_and_stop_get_through_any_crowd() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let mut vm = start_paused(&host, &["--listen", LISTEN]);
    let pid = vm.pid().to_string();
    run(&["prlimit", "--pid", &pid, "--nofile=1024:"]);
    let assert_probes_pass = || {
        let probe = http_client("GET /healthz HTTP/1.0\r\n\r\n");
        assert_contains(&first_line(probe), " 200 ");
        let probe = raw_client(&host, "{\"command\": \"live\"}\n");
        probe.set_read_timeout(Some(AT_ONCE)).unwrap();
        assert_eq!(first_line(probe), "{\"return\":null}\n");
    };
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let before = descriptors();
    let mut waiter = Process::spawn(&mut host.client(&["wait", "stopped"]));
    wait_until("`wait` to connect", || descriptors() > before);

    let (mut remote, mut local) = (Vec::new(), Vec::new());
    for request in [
        "GET /metrics HTTP/1.0\r\n\r\n",
        "GET /healthz HTTP/1.0\r\n\r\n",
        "GET /hea",
        "",
    ] {
        // In batches that fit the backlog, as a connection beyond it is tried again a second later.
        for _ in 0..3 {
            remote.extend((0..CROWD / 3).map(|_| http_client(request)));
            assert_probes_pass();
        }
    }
    for request in [
        "{\"command\": \"watch\"}\n",
        "{\"command\": \"console\"}\n",
        "{\"command\": \"status\"}\n",
        "{\"command\": \"live\"}\n",
        "{\"command\": \"qmp\", \"name\": \"query-qmp-schema\", \"arguments\": {}}\n",
        &" ".repeat(32 << 10),
        "",
    ] {
        local.extend((0..CROWD).map(|_| raw_client(&host, request)));
        assert_probes_pass();
    }
    assert!(descriptors() < 600, "{}", descriptors());
    assert_eq!(vm.status()["state"], "paused");
    vm.client(&["console"])
        .assert_failure(1, &["too many clients"]);
    // One that had to make way must not take that for the runner's exit.
    assert_eq!(waiter.wait_exit(), 1);
    assert_contains(&waiter.log(), "too many clients");

    vm.client(&["stop"]).success();
    assert_eq!(vm.wait_exit(), 0);
    assert!(!host.exists(&socket_name()));
}

#[test]
fn a_client_gives_up_on_a_runner_whose_backlog_is_full() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("control.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let _queued = UnixStream::connect(&socket).unwrap();
    ask(&["reset", "--runtime-dir", folder.path().to_str().unwrap()])
        .assert_failure(1, &["timed out", "suspended"]);
}
