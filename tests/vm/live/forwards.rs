//! Forwards come and go.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use super::edit;
use crate::support::network::{GUEST_PORT, ask_guest};
use crate::support::*;

fn forwards_change(revision: u32, options: &[&str]) {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "setsid nc -ll -p 7 -e cat &");
    let spec = |forwards: &[&Value]| json!({"hardwareRevision": revision, "networks": [{"user": {"forwards": forwards}}]});
    let to = |host_port: u16| json!({"hostPort": host_port, "guestPort": GUEST_PORT});
    let echo = json!({"hostPort": 2007, "guestPort": 7});
    host.write_spec(&manifest(spec(&[&echo, &to(2001)])));
    let mut vm = host.boot_with(options);
    vm.client(&["wait", "--port", "7"]).success();
    let mut connection = BufReader::new(TcpStream::connect("127.0.0.1:2007").unwrap());
    connection
        .get_ref()
        .set_read_timeout(Some(PATIENCE))
        .unwrap();
    let mut is_connected = || {
        connection.get_mut().write_all(b"hello\n").unwrap();
        let mut answer = String::new();
        connection.read_line(&mut answer).unwrap();
        answer == "hello\n"
    };
    assert!(is_connected());

    let rival = TcpListener::bind("127.0.0.1:2002").unwrap();
    let udp = json!({"hostPort": 2053, "guestPort": 53, "protocol": "udp"});
    let more = spec(&[&to(2002), &to(0), &echo, &udp]);
    edit(&host, &more).assert_failure(1, &["port 2002", "stop what listens there"]);
    let status = vm.status();
    assert_eq!(status["restartRequired"], json!([]));
    let answer = ask_guest(&format!("127.0.0.1:{}", status["forwards"][1]["hostPort"]));
    assert!(UdpSocket::bind("127.0.0.1:2053").is_err());
    // Without SO_REUSEADDR, so this fails if anyone still holds the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:2001".parse().unwrap()).unwrap();
    assert!(is_connected());

    drop(rival);
    assert_eq!(ask_guest("127.0.0.1:2002"), answer);
    edit(&host, &spec(&[&echo, &to(0)])).success();
    assert_eq!(
        vm.status()["forwards"],
        json!([status["forwards"][0], status["forwards"][1]])
    );
    assert!(TcpStream::connect("127.0.0.1:2002").is_err());
    UdpSocket::bind("127.0.0.1:2053").unwrap();
    assert!(is_connected());
    vm.shut_down();
}

#[test]
#[ignore = "needs QEMU and root"]
fn forwards_change_and_cut_no_connection() {
    forwards_change(0, &[]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn forwards_change_on_qemu_10() {
    forwards_change(2, &["--qemu", &need!(fixtures::qemu10())]);
}
