//! A real SPICE client.

use std::fs;
use std::process::Command;

use super::{Finished, Host, run};

pub const CLIENT: &str = "spicy-screenshot";

/// Whether the client gets a picture of the screen.
pub fn gets_in(host: &Host, address: &str, port: u16, password: Option<&str>) -> bool {
    let mut client = Command::new(CLIENT);
    client.args(["--host", address, "--port", &port.to_string()]);
    client.args(password.into_iter().flat_map(|it| ["--password", it]));
    sees_screen(host, &mut client)
}

/// The client trusts the certificate of this `authority` alone.
pub fn gets_in_by_tls(host: &Host, url: &str, authority: &str, password: &str) -> bool {
    let mut client = Command::new(CLIENT);
    client.env("SSL_CERT_FILE", host.path(authority));
    sees_screen(host, client.args(["--uri", url, "--password", password]))
}

fn sees_screen(host: &Host, client: &mut Command) -> bool {
    let picture = host.path("screen.ppm");
    let _ = fs::remove_file(&picture);
    Finished::of(client.args(["--out-file", &picture])).code == 0
        && fs::read(&picture).is_ok_and(|bytes| bytes.starts_with(b"P6"))
}

/// Makes `NAME-ca.crt`, and from it `NAME.crt` and `NAME.key` for a server at `address`.
pub fn certify(host: &Host, name: &str, address: &str) {
    let base = host.path(name);
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    for options in [
        format!("-subj /CN={name}-ca -out {base}-ca.crt -keyout {base}-ca.key"),
        format!(
            "-subj /CN={name} -out {base}.crt -keyout {base}.key -CA {base}-ca.crt \
             -CAkey {base}-ca.key -addext subjectAltName=IP:{address}"
        ),
    ] {
        run(&Vec::from_iter(
            request.split(' ').chain(options.split(' ')),
        ));
    }
}
