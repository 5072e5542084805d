//! Results go to stdout, and warnings to stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use crate::api::Failure;
use crate::spec::{Bytes, LogLevel};
use crate::sys::log;

pub fn print(text: &str) -> Result<(), Failure> {
    write(&mut io::stdout(), text.as_bytes())
}

pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(&(serde_json::to_string_pretty(value).map_err(Failure::failed)? + "\n"))
}

/// On a terminal, in place of the last.
pub fn show_line(text: &str) {
    use std::io::IsTerminal;
    if io::stderr().is_terminal() {
        let _ = write(&mut io::stderr(), format!("\r\x1b[K{text}").as_bytes());
    }
}

pub fn warn(text: impl AsRef<str>) {
    log::complain(LogLevel::Warn, text.as_ref());
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn write(stream: &mut impl Write, bytes: &[u8]) -> Result<(), Failure> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Each column as wide as its widest cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let pad = |(cell, width)| format!("{cell:width$}  ");
        let cells: String = row.iter().zip(widths).map(pad).collect();
        cells.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// In parentheses, to be appended.
pub fn aside(text: Option<impl Display>) -> String {
    text.map(|text| format!(" ({text})")).unwrap_or_default()
}

/// From the working directory, if it lies below that.
pub fn short_path(path: &str) -> String {
    let here = std::env::current_dir()
        .ok()
        .filter(|here| here.parent().is_some());
    let below = here.and_then(|here| Path::new(path).strip_prefix(here).ok());
    below.map_or_else(|| path.to_owned(), |below| below.display().to_string())
}

/// To the nearest MiB.
pub fn ram(bytes: u64) -> String {
    Bytes(bytes.saturating_add(Bytes::MIB / 2) / Bytes::MIB * Bytes::MIB).to_string()
}

pub fn epoch_seconds() -> u64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

pub fn time_span(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        3600..86400 => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d {}h", seconds / 86400, seconds / 3600 % 24),
    }
}
