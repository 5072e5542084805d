//! Runs qemu-storage-daemon, which is QEMU's block layer without a guest.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::api::Failure;
use crate::lifecycle::ChildEnd;
use crate::store::images::Job;
use crate::sys::spawn::{Helper, Started, find_program};
use crate::text::printable;

const PROGRAM: &str = "qemu-storage-daemon";
/// For one that has nothing to keep.
const PATIENCE: Duration = Duration::from_secs(2);

/// It is ended when it is dropped.
pub struct Daemon(Option<Started>);

/// An image of a snapshot. Its backing file stays closed, as only whole clusters are written, and
/// the snapshot is synced once, at its end.
pub(super) fn target(node: &str, path: &Path) -> Value {
    json!({
        "driver": "qcow2",
        "node-name": node,
        "backing": null,
        "discard": "unmap",
        "detect-zeroes": "unmap",
        "file": {"driver": "file", "filename": path, "cache": {"no-flush": true}},
    })
}

impl Daemon {
    pub fn require() -> Result<(), Failure> {
        let advice = "a snapshot needs qemu-storage-daemon, which is not on PATH; install qemu-utils \
                      and qemu-system-common (Debian), or qemu-img (Fedora, Arch)";
        find_program(Path::new(PROGRAM))
            .map(drop)
            .ok_or_else(|| Failure::host(advice))
    }

    pub fn start(arguments: &[String], descriptors: Vec<OwnedFd>) -> Result<Self, Failure> {
        let helper = Helper {
            descriptors,
            death_signal: Some(SIGTERM),
            ..Helper::default()
        };
        let argv = [&[PROGRAM.to_owned()], arguments].concat();
        let started = helper.start(&argv).map(|it| Self(Some(it)));
        started.map_err(|error| Failure::host(format!("cannot run {PROGRAM}: {error}")))
    }

    /// Has it write out its tables. It tells of a failure in that only in words.
    pub fn finish(mut self, job: &Job) -> Result<(), Failure> {
        match self.end(|| job.go_on().is_ok()) {
            Some(words) => job.go_on().and(Err(Failure::failed(words))),
            None => Ok(()),
        }
    }

    /// Adds what it has to say.
    pub fn explain(mut self, failure: Failure) -> Failure {
        let began = Instant::now();
        match self.end(|| began.elapsed() < PATIENCE) {
            Some(words) => Failure::new(failure.exit, format!("{failure}\n  {words}")),
            None => failure,
        }
    }

    /// Returns what has gone wrong.
    fn end(&mut self, mut go_on: impl FnMut() -> bool) -> Option<String> {
        let mut started = self.0.take()?;
        started.process.signal(SIGTERM);
        let (end, output) = match started.follow(|_| go_on()) {
            Ok(ended) => ended,
            Err(error) => return Some(format!("{PROGRAM}: {error}")),
        };
        // That is how every snapshot of a running VM ends.
        let mut lines = output
            .lines()
            .filter(|it| !it.contains("Disconnect client"));
        let words = match end {
            ChildEnd::Code(0) => lines.rfind(|it| it.contains("Failed") || it.contains("Lost"))?,
            ChildEnd::Code(_) => lines.next_back().unwrap_or("it has failed"),
            ChildEnd::Signal(name) => return Some(format!("{PROGRAM} was killed by {name}")),
        };
        Some(printable(words.as_bytes()))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let began = Instant::now();
        self.end(|| began.elapsed() < PATIENCE);
    }
}
