//! The guest's serial port, shared among any number of consoles.
//!
//! It is always drained, as a guest whose port is full can hang. A console that is too slow
//! loses the oldest output.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::ReadHalf;
use tokio::sync::{Mutex, mpsc, watch};

use crate::framing::{Line, Lines};
use crate::lifecycle::{Event, PanicListener};
use crate::sys::terminal::has_hung_up;
use crate::text::printable;

const KEPT: usize = 256 << 10;
const REPLAYED: usize = 64 << 10;
const LONGEST_LOG_LINE: usize = 1024;
/// QEMU writes byte by byte. Resting after a short read gathers them, at a fraction of the cost.
const GATHER: Duration = Duration::from_millis(1);
/// How long the keys of a console that has left wait for the guest.
const LAST_KEYS: Duration = Duration::from_secs(30);
/// A terminal answers these by typing. Nothing in the guest waits for the answer to a replayed one.
const QUESTIONS: [&[u8]; 6] = [
    b"\x1b[6n",
    b"\x1b[5n",
    b"\x1b[c",
    b"\x1b[0c",
    b"\x1b[>c",
    b"\x1b[18t",
];

#[derive(Default)]
struct Output {
    recent: VecDeque<u8>,
    /// How many bytes came before `recent`.
    forgotten: usize,
    closed: bool,
}

impl Output {
    fn push(&mut self, bytes: &[u8]) {
        let excess = (self.recent.len() + bytes.len()).saturating_sub(KEPT);
        self.recent.drain(..excess);
        self.forgotten += excess;
        self.recent.extend(bytes);
    }

    fn end(&self) -> usize {
        self.forgotten + self.recent.len()
    }

    /// As much as is left of what followed the first `shown` bytes.
    fn after(&self, shown: usize) -> Vec<u8> {
        let start = shown.saturating_sub(self.forgotten);
        self.recent.range(start..).copied().collect()
    }

    /// What a new console is shown first. It starts with a whole line, if there is one.
    fn replay(&self) -> Vec<u8> {
        let start = self.end().saturating_sub(REPLAYED);
        let recent = self.after(start);
        let first_break = recent.iter().position(|byte| start > 0 && *byte == b'\n');
        let mut rest = &recent[first_break.map_or(0, |at| at + 1)..];
        let mut replay = Vec::new();
        while let Some((first, tail)) = rest.split_first() {
            let after_question = QUESTIONS.iter().find_map(|text| rest.strip_prefix(*text));
            rest = after_question.unwrap_or_else(|| {
                replay.push(*first);
                tail
            });
        }
        replay
    }
}

#[derive(Clone)]
pub struct Serial {
    output: watch::Sender<Output>,
    /// Keys wait here while the guest takes none, or QEMU has yet to start.
    keys: mpsc::Sender<Vec<u8>>,
    typed: Arc<Mutex<mpsc::Receiver<Vec<u8>>>>,
}

impl Default for Serial {
    fn default() -> Self {
        let (keys, typed) = mpsc::channel(16);
        Self {
            output: watch::Sender::default(),
            keys,
            typed: Arc::new(Mutex::new(typed)),
        }
    }
}

impl Serial {
    /// Runs until QEMU closes the port. `panics` hears of output that looks like a kernel's panic.
    pub async fn serve(self, mut port: UnixStream, log: bool, panics: Option<mpsc::Sender<Event>>) {
        let (reader, mut writer) = port.split();
        let type_in = async {
            let mut typed = self.typed.lock().await;
            while let Some(keys) = typed.recv().await {
                let _ = writer.write_all(&keys).await;
            }
        };
        tokio::select! {
            () = type_in => {}
            () = self.drain(reader, log, panics) => {}
        }
    }

    async fn drain(&self, mut port: ReadHalf<'_>, log: bool, panics: Option<mpsc::Sender<Event>>) {
        let mut listener = PanicListener::default();
        let mut lines = Lines::new(LONGEST_LOG_LINE);
        let log_line = |line: Line| tracing::info!("serial: {}", printable(line.bytes()));
        let mut buffer = [0; 1024];
        while let Ok(length @ 1..) = port.read(&mut buffer).await {
            let bytes = &buffer[..length];
            self.output.send_modify(|output| output.push(bytes));
            if log {
                lines.push(bytes).into_iter().for_each(log_line);
            }
            if let Some(events) = &panics
                && let Some(sign) = listener.hear(bytes)
            {
                let _ = events.send(Event::Console(sign)).await;
            }
            if length < 16 {
                tokio::time::sleep(GATHER).await;
            }
        }
        lines.take_rest().into_iter().for_each(log_line);
    }

    /// Consoles end once they have the rest of the output.
    pub fn close(&self) {
        self.output.send_modify(|output| output.closed = true);
    }

    pub async fn attach(self, mut console: UnixStream) {
        let (mut keys, mut screen) = console.split();
        let type_in = async {
            let mut buffer = [0; 1024];
            while let Ok(length @ 1..) = keys.read(&mut buffer).await {
                let typed = || self.keys.send_timeout(buffer[..length].to_vec(), LAST_KEYS);
                while typed().await.is_err() {
                    if has_hung_up(keys.as_ref()) {
                        return;
                    }
                }
            }
        };
        let show = async {
            let mut changes = self.output.subscribe();
            let (mut new, mut shown) = {
                let output = changes.borrow();
                (output.replay(), output.end())
            };
            loop {
                // A console that has left may have typed something first, which is still to be read.
                if screen.write_all(&new).await.is_err() {
                    return std::future::pending().await;
                }
                let more = changes.wait_for(|output| output.end() > shown || output.closed);
                match more.await {
                    Ok(output) if output.end() > shown => {
                        (new, shown) = (output.after(shown), output.end());
                    }
                    _ => return,
                }
            }
        };
        tokio::select! {
            () = type_in => {}
            () = show => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_console_that_has_left_is_let_go_even_if_the_guest_takes_no_keys() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&[b'x'; 32 << 10]).await.unwrap();
        let mut attached = Box::pin(Serial::default().attach(ours));
        let mut ends = async || tokio::time::timeout(LAST_KEYS * 5, &mut attached).await;
        assert!(ends().await.is_err());
        drop(theirs);
        assert!(ends().await.is_ok());
    }

    #[test]
    fn the_replay_is_whole_lines_without_questions_to_the_terminal() {
        let mut output = Output::default();
        output.push(b"first\n\x1b[1m# \x1b[6n\x1b[6nls\x1b[");
        assert_eq!(output.replay(), b"first\n\x1b[1m# ls\x1b[");
        for _ in 0..KEPT {
            output.push(b"12345678\n");
        }
        assert_eq!(output.replay(), b"12345678\n".repeat(REPLAYED / 9));
        assert_eq!(output.after(0).len(), KEPT);
    }
}
