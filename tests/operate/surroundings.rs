//! What a runner's surroundings do to it: stray signals, a terminal that stops or goes, and a
//! service manager that does not read.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::libc;

use crate::pty::{Pty, in_shell};
use crate::support::{Finished, Host, PATIENCE, Signal, Value, json, need, run, wait_until};
use crate::{diskless, qemu_pid, start_paused, unattended};

const CTRL_S: &str = "\x13";
const CTRL_Q: &str = "\x11";

#[track_caller]
fn client(host: &Host, args: &[&str]) -> String {
    Finished::of(&mut host.client(args)).success()
}

#[test]
#[ignore = "starts QEMU"]
fn a_stray_signal_is_logged_and_changes_nothing() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let mut vm = start_paused(&host, &[]);
    let qemu = qemu_pid(&vm);

    vm.signal(Signal::SIGPIPE);
    let names = "QUIT USR1 USR2 ALRM STKFLT TTIN TTOU XCPU XFSZ VTALRM PROF IO PWR";
    for name in names.split(' ') {
        vm.signal(format!("SIG{name}").parse().unwrap());
        vm.expect_log(&format!("ignoring SIG{name};"));
    }
    for number in [libc::SIGRTMIN(), libc::SIGRTMAX()] {
        run(&["sh", "-c", &format!("kill -{number} {}", vm.pid())]);
        vm.expect_log(&format!("ignoring signal {number};"));
    }
    assert_eq!(vm.status()["state"], "paused");
    assert_eq!(qemu_pid(&vm), qemu);

    // QEMU has it neither ignored nor blocked.
    nix::sys::signal::kill(qemu, Signal::SIGPWR).unwrap();
    assert_eq!(vm.wait_exit(), 1);
}

#[test]
#[ignore = "starts QEMU"]
fn a_terminal_that_takes_no_output_costs_only_the_oldest_lines() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let mut terminal = Pty::spawn(unattended(&host).args(["--paused", "--trace-qmp"]));
    terminal.expect("started test");
    terminal.type_in(CTRL_S);
    for _ in 0..10 {
        client(&host, &["qmp", "query-qmp-schema"]);
    }
    client(&host, &["qmp", "query-uuid"]);
    client(&host, &["probe", "live"]);
    terminal.type_in(CTRL_Q);
    terminal.expect("lines were dropped while nobody read this log");
    terminal.expect("query-uuid");
    terminal.signal(Signal::SIGTERM);
    terminal.expect("ended: stopped");
    assert_eq!(terminal.wait_exit(), 0);

    // With the console on it too, and never read again.
    let mut terminal = Pty::spawn(host.run_command().args(["--paused", "--trace-qmp"]));
    terminal.expect("started test");
    client(&host, &["qmp", "query-qmp-schema"]);
    client(&host, &["probe", "live"]);
    terminal.signal(Signal::SIGTERM);
    wait_until("the runner to exit", || terminal.has_ended());
    assert_eq!(terminal.wait_exit(), 0);
    terminal.assert_restored();
}

#[test]
#[ignore = "starts QEMU"]
fn a_runner_goes_on_in_the_background_and_without_its_terminal() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    // The job is suspended in the foreground, and goes on where it may neither read nor write.
    let script =
        "set -m; \"$@\" --paused; stty sane tostop; bg; echo in the back''ground; sleep 1000";
    let mut terminal = Pty::spawn(&in_shell(script, &host.run_command()));
    terminal.expect("started test");
    let status: Value = serde_json::from_str(&client(&host, &["status", "--json"])).unwrap();
    let runner = status["pids"]["runner"].to_string();
    run(&["kill", "-TSTP", &runner]);
    terminal.expect("in the background");
    terminal.type_in("for the shell\n");
    run(&["kill", "-USR1", &runner]);
    terminal.expect("ignoring SIGUSR1");
    client(&host, &["probe", "live"]);

    drop(terminal);
    run(&["kill", "-HUP", &runner]);
    client(&host, &["resume"]);
    client(&host, &["stop", "--force"]);
    wait_until("the runner to exit", || {
        fs::read_link(format!("/proc/{runner}/exe")).is_err()
    });
}

#[test]
#[ignore = "starts QEMU"]
fn ready_reaches_an_abstract_socket_even_if_that_is_full_at_first() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    // Abstract names belong to the test's network namespace.
    let address = SocketAddr::from_abstract_name("manager").unwrap();
    let manager = UnixDatagram::bind_addr(&address).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let other = UnixDatagram::unbound().unwrap();
    other.set_nonblocking(true).unwrap();
    while other.send_to_addr(b"other", &address).is_ok() {}

    let mut command = unattended(&host);
    let mut vm = host.start(command.arg("--paused").env("NOTIFY_SOCKET", "@manager"));
    vm.wait_status("/state", "paused");
    vm.client(&["probe", "live"]).success();
    let mut notice = [0; 256];
    while !notice.starts_with(b"READY=1\n") {
        manager.recv(&mut notice).unwrap();
    }

    while other.send_to_addr(b"other", &address).is_ok() {}
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
}
