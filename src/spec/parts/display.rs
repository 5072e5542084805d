//! Display outputs, SPICE and its password.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use crate::spec::fields::{Field, Kind, field};
use crate::spec::limits;
use crate::spec::model::{Display, Password, Protocol, Spice, User};
use crate::spec::parts::{network, tls};
use crate::spec::reader::{Entry, Section, tolerance};
use crate::spec::values::Secret;

pub const FIELDS: &[Field] = &[
    field("outputs", Kind::Int(1, limits::OUTPUTS))
        .about("The number of monitors.")
        .or("1"),
    field("loggedInUser", Kind::Text)
        .about("The user whom the guest's vmop agent logs in; followed live."),
];

pub const STREAMING_MODES: &[&str] = &["off", "all", "filter"];

pub const SPICE: &[Field] = &[
    field("port", Kind::Int(1, 65535))
        .about("The TCP port that SPICE listens on.")
        .or("5900"),
    field("ticket", Kind::Verbatim)
        .about("The password; followed live. passwordFile keeps it out of the spec."),
    field("streamingVideo", Kind::Choice(STREAMING_MODES))
        .about("Which parts of the screen SPICE sends as video.")
        .also(&["streaming-video"]),
    field("usbRedirects", Kind::Int(0, limits::USB_REDIRECTS))
        .about("How many USB devices a client can pass to the guest.")
        .or("2"),
];

/// What a template may set as well.
pub const SPICE_ADDITIONS: &[Field] = &[
    field("address", Kind::Text)
        .about("Where SPICE listens. The default is all addresses with a password, else loopback."),
    field("passwordFile", Kind::Text).about(
        "A file that holds the password, less one final newline; followed live. \
         A file named password-expiry beside it limits its life.",
    ),
    field("tls", Kind::Map(&tls::SHAPE)).about("With this, the port speaks only TLS."),
];

/// `field` is the display's path in a manifest.
pub fn read(section: &Section<'_>, spice: Option<Spice>, field: &str) -> Display {
    Display {
        outputs: section.get("outputs").int().unwrap_or(1),
        logged_in_user: user(&section.get("loggedInUser")),
        spice,
        vnc: None,
        field: field.to_owned(),
    }
}

/// Leaves `ticket` to the caller, as the formats differ on it.
pub fn spice(section: &Section<'_>) -> Spice {
    let mut spice = Spice {
        port: section.get("port").int().unwrap_or(0),
        address: None,
        password: None,
        password_field: "ticket",
        tls: None,
        streaming_video: section.get("streamingVideo").string(),
        usb_redirects: section.get("usbRedirects").int().unwrap_or(0),
    };
    apply_additions(&mut spice, section);
    spice
}

/// Changes only what is written.
pub fn apply_additions(spice: &mut Spice, section: &Section<'_>) {
    spice.address = address(&section.get("address")).or(spice.address);
    let file = section.get("passwordFile");
    if file.is_present() {
        let password = password_line(&file).and_then(|line| file.accept(password(&line)));
        spice.password = password.and_then(|it| Some(with_expiry(it, &file, &file.file_path()?)));
        spice.password_field = "passwordFile";
    }
    if section.get("tls").is_present() {
        spice.tls = tls::read(&section.section("tls"));
    }
}

/// The content of a password's file, less one final newline.
pub(super) fn password_line(file: &Entry<'_>) -> Option<Vec<u8>> {
    if file.is_present() && !file.is_written() {
        // A template with a missing value must not open the display.
        return file.refuse("is empty; name a file, or remove the field");
    }
    let content = file.file_content()?;
    let line = (content.strip_suffix(b"\r\n")).or(content.strip_suffix(b"\n"));
    Some(line.unwrap_or(&content).to_vec())
}

/// The keys of the manager's display secret, beside the spec.
pub fn apply_secret(spice: &mut Spice, entry: &Entry<'_>) {
    let entry = &entry.tolerating(tolerance::LOCKED);
    let path = entry.context().resolve("display-password");
    if let Some(password) = secret_key(entry, &path, password) {
        spice.password = Some(password.map_or_else(locked, |it| with_expiry(it, entry, &path)));
        spice.password_field = "passwordFile";
    }
}

/// Stands in for a password that cannot be used, as none at all would open the display. SPICE
/// refuses every client while its password is empty.
fn locked() -> Password {
    Password {
        secret: Secret::new(String::new()),
        expiry: Some("now".into()),
    }
}

/// The expiry is beside the password's file, as in a mounted display secret.
fn with_expiry(password: Password, entry: &Entry<'_>, path: &Path) -> Password {
    match secret_key(entry, &path.with_file_name("password-expiry"), expiry) {
        None => password,
        Some(None) => locked(),
        Some(expiry) => Password { expiry, ..password },
    }
}

/// `Some(None)` for one that is there but cannot be used, which has been reported.
fn secret_key<T>(
    entry: &Entry<'_>,
    path: &Path,
    parse: fn(&[u8]) -> Result<T, String>,
) -> Option<Option<T>> {
    let content = entry.context().read_if_present(path).transpose()?;
    let value = content
        .map_err(|error| error.to_string())
        .and_then(|bytes| parse(&bytes));
    Some(entry.accept(value.map_err(|message| format!("{}: {message}", path.display()))))
}

fn expiry(bytes: &[u8]) -> Result<String, String> {
    let text = encoding_rs::UTF_8
        .decode(bytes)
        .0
        .trim()
        .to_ascii_lowercase();
    let is_time = text.parse::<i64>().is_ok() && !text.starts_with('-');
    match is_time || text == "now" || text == "never" {
        true => Ok(text),
        false => Err("expected `now`, `never`, `+SECONDS` or seconds since 1970".into()),
    }
}

/// A password from a file wins.
pub fn apply_ticket(spice: &mut Spice, ticket: &Entry<'_>) {
    let text = match ticket.is_written() {
        true => ticket.verbatim(),
        false => Some(""),
    };
    if ticket.is_present() && spice.password_field == "ticket" {
        let password = text.and_then(|text| ticket.accept(password(text.as_bytes())));
        spice.password = Some(password.unwrap_or_else(locked));
    }
}

pub(super) fn password(bytes: &[u8]) -> Result<Password, String> {
    let limit = limits::PASSWORD_BYTES;
    match str::from_utf8(bytes) {
        Ok("") => Err("the password is empty; set one, or remove it to do without".into()),
        Ok(text) if text.len() > limit => Err(format!(
            "the password is too long: SPICE's limit is {limit} bytes"
        )),
        Ok(text) if !text.contains('\0') => Ok(Password {
            secret: Secret::new(text.to_owned()),
            expiry: None,
        }),
        _ => Err("the password must be UTF-8 text without NUL".into()),
    }
}

/// The checks that need the final address and password.
pub fn check_listener(spice: &Spice, section: &Section<'_>) {
    if spice.password.is_none() && !spice.address.is_some_and(|address| address.is_loopback()) {
        section.entry.warn(
            "SPICE has no password, so whoever can reach its port gets the VM's screen and keyboard",
        );
    }
    claim_port(&section.get("port"), spice.address, spice.port);
}

pub(super) fn claim_port(entry: &Entry<'_>, address: Option<IpAddr>, port: u16) {
    let ipv4 = match address {
        Some(IpAddr::V4(address)) => Some(address),
        Some(IpAddr::V6(address)) if !address.is_unspecified() => return,
        _ => None,
    };
    network::claim_port(entry, Protocol::Tcp, ipv4, port);
}

pub(super) fn address(entry: &Entry<'_>) -> Option<IpAddr> {
    let parser = |text| match text {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        _ => text.trim_matches(['[', ']']).parse().ok(),
    };
    entry.convert(parser, "is not an IP address; 0.0.0.0 is all of them")
}

/// The agent is a shell script that runs as root, so the name must mean nothing to a shell. A final
/// `$`, as in Samba's names, expands to nothing else.
fn user(entry: &Entry<'_>) -> Option<User> {
    let is_safe = |text: &str| {
        let name = text.strip_suffix('$').unwrap_or(text);
        let fits = |c: char| c.is_alphanumeric() || "._-@+".contains(c);
        let starts_well = name.starts_with(|c| !"-.+".contains(c));
        text.len() <= 255 && starts_well && name.chars().all(fits)
    };
    let problem = "is not a user name; use letters, digits and `._-@+`";
    let name = entry.string_if(is_safe, problem);
    entry
        .is_written()
        .then(|| name.map_or(User::Unusable, User::Named))
}
