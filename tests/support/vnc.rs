//! A real VNC client.

use std::fs;
use std::process::Command;

use super::{Host, Process};

pub const CLIENT: &str = "gvnccapture";

/// Whether the client gets a picture of the screen.
pub fn gets_in(host: &Host, address: &str, port: u16, password: Option<&str>) -> bool {
    let picture = host.path("screen.png");
    let _ = fs::remove_file(&picture);
    let capture = format!("{CLIENT} {address}:{} {picture}", port - 5900);
    // It asks for the password only on a terminal.
    let mut client = Process::spawn(Command::new("script").args(["-qec", &capture, "/dev/null"]));
    if let Some(password) = password {
        client.expect("Password:");
        client.send_line(password);
    }
    client.wait_exit() == 0 && fs::read(picture).is_ok_and(|bytes| bytes.starts_with(b"\x89PNG"))
}
