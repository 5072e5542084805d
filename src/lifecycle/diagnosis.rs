//! Puts what QEMU and swtpm print into the log, and finds in their last words why they failed.

use super::event::{Child, ChildEnd, Step};
use super::remedies::{self, BAD_ARGUMENT, UNKNOWN_MACHINE};
use crate::api::{Exit, Failure};

const KEPT_LINES: usize = 6;
/// What QEMU says of every target of a snapshot, whose clusters have just the size that it assumes,
/// and of every page that a copy of a snapshot gives back.
const NOISE: [&str; 2] = [
    "doesn't provide information about the block size",
    "Discarding RAM with readonly files is not supported",
];
pub(super) const TPM_GAVE_UP: &str = "Entered failure mode";

#[derive(Default)]
pub struct LastWords {
    swtpm: Vec<String>,
    qemu: Vec<String>,
}

impl LastWords {
    pub(super) fn hear(&mut self, child: Child, text: &str, step: &mut Step) {
        if let Some(line) = self.keep(child, text) {
            step.warn(line);
        }
    }

    /// Returns the line as it may be shown.
    pub fn keep(&mut self, child: Child, text: &str) -> Option<&String> {
        let is_noise = child == Child::Qemu && NOISE.iter().any(|it| text.contains(it));
        if text.trim().is_empty() || is_noise || (child == Child::Swtpm && is_hex_dump(text)) {
            return None;
        }
        let prefix = format!("{}: ", child.name());
        let kept = match child {
            Child::Qemu => &mut self.qemu,
            Child::Swtpm => &mut self.swtpm,
        };
        kept.push(format!(
            "{prefix}{}",
            text.strip_prefix(&prefix).unwrap_or(text)
        ));
        kept.drain(..kept.len().saturating_sub(KEPT_LINES));
        kept.last()
    }

    fn lines(&self) -> impl Iterator<Item = &String> {
        self.swtpm.iter().chain(&self.qemu)
    }

    pub fn blame_the_machine_type(&self) -> bool {
        self.lines().any(|line| line.contains(UNKNOWN_MACHINE))
    }

    /// The failure of a start in which this child has ended so.
    pub fn explain_end(&self, child: Child, end: ChildEnd) -> Failure {
        self.explain(Failure::failed(end.describe(child)), true)
    }

    pub(super) fn explain(&self, mut failure: Failure, was_starting: bool) -> Failure {
        if failure.exit != Exit::Failed {
            return failure;
        }
        let remedy = remedies::find(self.lines().chain([&failure.message]));
        if let Some(remedy) = remedy.filter(|_| was_starting) {
            // Scripts rely on this code for a raw argument, of which only QEMU is the judge.
            let exit = match remedy {
                BAD_ARGUMENT => Exit::Failed,
                _ => Exit::HostNotReady,
            };
            failure = Failure::new(exit, format!("{failure}: {remedy}"));
        }
        for line in self.lines() {
            failure.message += &format!("\n  {line}");
        }
        failure
    }
}

/// swtpm prints the command that made it fail, and with it the guest's keys and passwords.
fn is_hex_dump(line: &str) -> bool {
    let is_byte = |word: &str| word.len() == 2 && word.chars().all(|c| c.is_ascii_hexdigit());
    line.split_whitespace().all(is_byte)
}
