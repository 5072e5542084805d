//! Runs qemu-img. Every format is spelled out, so that it never probes one.

use std::ffi::OsString;
use std::path::Path;

use super::Job;
use super::image::Image;
use super::progress::Meter;
use crate::api::Failure;
use crate::lifecycle::ChildEnd;
use crate::spec::{Bytes, DiskFormat};
use crate::sys::spawn::{Helper, find_program};

const PROGRAM: &str = "qemu-img";
const SECTOR: u64 = 512;

pub fn require() -> Result<(), Failure> {
    if find_program(Path::new(PROGRAM)).is_some() {
        return Ok(());
    }
    Err(Failure::host(
        "it needs qemu-img, which is not on PATH; install qemu-utils (Debian) or qemu-img \
         (Fedora, Arch)",
    ))
}

/// Makes an empty qcow2 image.
pub fn create(path: &Path, size: Bytes, base: Option<&Image>, job: &Job) -> Result<(), Failure> {
    let mut command = command(&["create", "-q", "-f", "qcow2"]);
    if let Some(base) = base {
        command
            .arg("-u")
            .arg("-F")
            .arg(base.format.name())
            .arg("-b");
        command.arg(&base.path);
    }
    let size = size.0.div_ceil(SECTOR).saturating_mul(SECTOR);
    command.arg(path).arg(size.to_string());
    run(command, Meter::quiet(job, "creating an image".to_owned()))?.success()
}

pub fn resize(path: &Path, size: Bytes, job: &Job) -> Result<(), Failure> {
    let mut command = command(&["resize", "-q", "-f", "qcow2"]);
    command.arg(path).arg(size.0.to_string());
    let task = format!("growing an image to {size}");
    run(command, Meter::quiet(job, task))?.success()
}

pub fn convert(from: &Image, to: &Path, format: DiskFormat, job: &Job) -> Result<(), Failure> {
    let (old, new) = (from.format.name(), format.name());
    // The default cache mode would leave all flushing to a sync that cannot be cancelled.
    let mut command = command(&["convert", "-p", "-t", "writeback", "-f", old, "-O", new]);
    command.arg(&from.path).arg(to);
    let task = format!("converting the image from {old} to {new}");
    run(command, Meter::start(job, task))?.success()
}

/// What is wrong with a qcow2 image. One that was cut short would otherwise read as zeros.
pub fn damage(path: &Path, job: &Job) -> Result<Option<String>, Failure> {
    const ONLY_LEAKS: i32 = 3;
    let mut command = command(&["check", "-q", "-f", "qcow2"]);
    command.arg(path);
    let outcome = run(command, Meter::quiet(job, "checking the image".to_owned()))?;
    match outcome.status {
        ChildEnd::Code(0 | ONLY_LEAKS) => Ok(None),
        ChildEnd::Code(_) => Ok(Some(outcome.last_words())),
        ChildEnd::Signal(_) => outcome.success().map(|()| None),
    }
}

struct Command(Vec<OsString>);

impl Command {
    fn arg(&mut self, argument: impl Into<OsString>) -> &mut Self {
        self.0.push(argument.into());
        self
    }
}

fn command(arguments: &[&str]) -> Command {
    Command(
        [PROGRAM]
            .iter()
            .chain(arguments)
            .map(OsString::from)
            .collect(),
    )
}

struct Outcome {
    status: ChildEnd,
    output: String,
}

impl Outcome {
    fn success(&self) -> Result<(), Failure> {
        if self.status == ChildEnd::Code(0) {
            return Ok(());
        }
        let words = self.last_words();
        let remedy = if words.contains("No space left") || words.contains("quota exceeded") {
            "; the image is too large for that volume: free some space, or use a larger one"
        } else {
            ""
        };
        let status = self.status;
        Err(Failure::host(format!(
            "qemu-img failed ({status:?}): {words}{remedy}"
        )))
    }

    fn last_words(&self) -> String {
        let lines = self.output.split(['\r', '\n']).map(str::trim);
        let mut lines = lines.filter(|line| !line.is_empty() && percent(line).is_none());
        // An error may be followed by a hint.
        let error = lines.clone().rfind(|line| line.starts_with(PROGRAM));
        let line = error.or_else(|| lines.next_back());
        line.unwrap_or_default().replace(char::is_control, " ")
    }
}

/// Reads progress of the form `(12.34/100%)`.
fn percent(line: &str) -> Option<&str> {
    let number = line.trim().strip_prefix('(')?.strip_suffix("/100%)")?;
    number.split('.').next()
}

fn run(command: Command, mut meter: Meter) -> Result<Outcome, Failure> {
    require()?;
    let mut ticked = Ok(());
    let ended = Helper::default().run(&command.0, |output| {
        ticked = meter.tick(|| {
            let output = String::from_utf8_lossy(output);
            let latest = output.rsplit('\r').find_map(percent);
            latest.map_or_else(String::new, |percent| format!("{percent}%"))
        });
        ticked.is_ok()
    });
    ticked?;
    let (status, output) =
        ended.map_err(|error| Failure::host(format!("cannot run qemu-img: {error}")))?;
    Ok(Outcome { status, output })
}
