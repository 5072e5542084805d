//! The VNC server.

use std::net::Ipv4Addr;

use crate::spec::fields::{Kind, Shape, field};
use crate::spec::model::Vnc;
use crate::spec::parts::display;
use crate::spec::reader::{Entry, Section};
use crate::spec::values::Secret;

/// The protocol ignores the rest.
const PASSWORD_BYTES: usize = 8;

pub const SHAPE: Shape = Shape::new(&[&[
    field("port", Kind::Int(Vnc::FIRST_PORT as i64, 65535))
        .about("The TCP port that VNC listens on.")
        .or("5900"),
    field("address", Kind::Text)
        .about("Where VNC listens. The default is loopback; any other needs a password."),
    field("passwordFile", Kind::Text)
        .about("A file that holds the password of up to 8 bytes, less one final newline."),
]]);

pub fn read(section: &Section<'_>) -> Vnc {
    let [port, address, file] = ["port", "address", "passwordFile"].map(|it| section.get(it));
    let vnc = Vnc {
        port: port.int().unwrap_or(Vnc::FIRST_PORT),
        address: display::address(&address).unwrap_or(Ipv4Addr::LOCALHOST.into()),
        password: password(&file),
    };
    if !vnc.address.is_loopback() && !file.is_present() {
        address.error(
            "whoever reaches it would get the VM's screen and keyboard; set passwordFile, or \
             leave the address out",
        );
    }
    display::claim_port(&port, Some(vnc.address), vnc.port);
    vnc
}

fn password(file: &Entry<'_>) -> Option<Secret> {
    let line = display::password_line(file)?;
    if line.len() > PASSWORD_BYTES {
        return file.refuse(format!(
            "the password is too long: VNC checks only {PASSWORD_BYTES} bytes"
        ));
    }
    file.accept(display::password(&line)).map(|it| it.secret)
}
