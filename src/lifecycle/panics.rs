//! Reads a panic of Linux from the serial port, for a kernel that has no pvpanic driver yet.
//!
//! A guest may also print such lines, from a log or from a VM of its own. So they count only if
//! nothing else follows them, or if the guest resets itself.

use std::time::Duration;

use super::event::Time;
use super::observation::PanicSign;
use crate::text::printable;

const FIRST_WORDS: &str = "Kernel panic - not syncing: ";
const LAST_WORDS: [&str; 2] = ["---[ end Kernel panic - not syncing", "Rebooting in "];
/// The traces between the first words and the last.
const MOST_LINES: usize = 300;
const LONGEST_LINE: usize = 256;
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct PanicListener {
    line: Vec<u8>,
    lines_since: usize,
    sign: Option<PanicSign>,
}

impl PanicListener {
    /// Returns the sign if it has changed.
    pub fn hear(&mut self, bytes: &[u8]) -> Option<Option<PanicSign>> {
        let before = self.sign.clone();
        for byte in bytes.iter().filter(|byte| **byte != b'\r') {
            if *byte == b'\n' {
                self.end_line();
            } else if self.line.len() < LONGEST_LINE {
                self.line.push(*byte);
                // Such as a shell's prompt, which ends in no line break.
                (self.sign).take_if(|it| it.is_complete && !may_be_stamped(&self.line));
            }
        }
        (self.sign != before).then(|| self.sign.clone())
    }

    fn end_line(&mut self) {
        let line = printable(&std::mem::take(&mut self.line));
        self.lines_since += 1;
        if LAST_WORDS.iter().any(|words| line.contains(words)) {
            self.sign.iter_mut().for_each(|it| it.is_complete = true);
        } else if let Some((_, cause)) = line.split_once(FIRST_WORDS) {
            self.lines_since = 0;
            self.sign = Some(PanicSign {
                cause: cause.trim().to_owned(),
                is_complete: false,
            });
        }
        self.sign.take_if(|_| self.lines_since > MOST_LINES);
    }
}

/// Interrupts go on after a panic, and may log a line such as `[  1.5] random: crng init done`.
fn may_be_stamped(line: &[u8]) -> bool {
    let mut stamp = line.iter().skip(1).take_while(|byte| **byte != b']');
    line.starts_with(b"[") && stamp.all(|byte| b" .0123456789".contains(byte))
}

#[derive(Debug, Default)]
pub(super) struct Suspicion(Option<(PanicSign, Time)>);

impl Suspicion {
    pub fn follow(&mut self, sign: Option<PanicSign>, now: Time) {
        self.0 = sign.map(|sign| (sign, now));
    }

    pub fn next(&self) -> Option<Time> {
        let (sign, since) = self.0.as_ref()?;
        sign.is_complete.then(|| *since + SILENCE)
    }

    /// Returns the cause of a panic, once.
    pub fn confirmed_by_silence(&mut self, now: Time) -> Option<String> {
        self.next().filter(|due| *due <= now)?;
        self.confirmed()
    }

    pub fn confirmed(&mut self) -> Option<String> {
        self.0.take().map(|(sign, _)| sign.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PANIC: &str = "[    0.9] Kernel panic - not syncing: No working init found.\r\n\
                         [    0.9] Call Trace:\r\n";
    const END: &str = "[    0.9] ---[ end Kernel panic - not syncing: No working init ]---\r\n";

    /// Byte by byte, as QEMU writes.
    fn completeness(text: &str) -> Option<bool> {
        let mut listener = PanicListener::default();
        let last = text.bytes().filter_map(|it| listener.hear(&[it])).last();
        let sign = last.flatten()?;
        assert_eq!(sign.cause, "No working init found.");
        Some(sign.is_complete)
    }

    #[test]
    fn only_a_panic_that_ends_the_output_is_complete() {
        for (rest, wanted) in [
            (String::new(), Some(false)),
            (END.to_owned(), Some(true)),
            ("[ 1.0] Rebooting in 9 seconds..\n".to_owned(), Some(true)),
            (format!("{END}[ 1.5] random: crng init done\n"), Some(true)),
            (format!("{END}# "), None),
            (format!("{END}[root@ci ~]# "), None),
            ("more\n".repeat(MOST_LINES), None),
        ] {
            assert_eq!(completeness(&format!("{PANIC}{rest}")), wanted, "{rest}");
        }
        assert_eq!(completeness("Rebooting in 9 seconds..\n"), None);
    }
}
