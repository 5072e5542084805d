//! Puts what QEMU and swtpm print into the log, and keeps their last words.

use std::collections::VecDeque;
use std::io::{self, PipeReader};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::framing::{Line, Lines};
use crate::lifecycle::Child;
use crate::text::{printable, without_url_secrets};

const KEPT_LINES: usize = 6;
const LONGEST_LINE: usize = 1024;
const TPM_GAVE_UP: &str = "Entered failure mode";

pub(super) struct Output(watch::Receiver<VecDeque<String>>);

impl Output {
    pub fn follow(child: Child, pipe: PipeReader) -> io::Result<Self> {
        let mut pipe = pipe::Receiver::from_owned_fd(pipe.into())?;
        let (kept, reader) = watch::channel(VecDeque::new());
        let keep = move |line: Line| {
            let text = without_url_secrets(&printable(line.bytes()));
            if text.trim().is_empty() || (child == Child::Swtpm && is_hex_dump(&text)) {
                return;
            }
            let prefix = format!("{}: ", child.name());
            let text = format!("{prefix}{}", text.strip_prefix(&prefix).unwrap_or(&text));
            tracing::warn!("{text}");
            if text.contains(TPM_GAVE_UP) {
                tracing::error!(
                    "the TPM refuses all commands until the guest is reset, and keeps its last saved state; check the data directory's volume for room"
                );
            }
            kept.send_modify(|kept| {
                kept.drain(..(kept.len() + 1).saturating_sub(KEPT_LINES));
                kept.push_back(text);
            });
        };
        tokio::spawn(async move {
            let mut lines = Lines::new(LONGEST_LINE);
            let mut buffer = [0; LONGEST_LINE];
            while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
                lines.push(&buffer[..length]).into_iter().for_each(&keep);
            }
            lines.take_rest().into_iter().for_each(&keep);
        });
        Ok(Self(reader))
    }

    /// Of a process that has ended. A child of its own could keep the pipe open.
    pub async fn last_lines(mut self) -> Vec<String> {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.0.wait_for(|_| false)).await;
        self.0.borrow().iter().cloned().collect()
    }
}

/// swtpm prints the command that made it fail, and with it the guest's keys and passwords.
fn is_hex_dump(line: &str) -> bool {
    let is_byte = |word: &str| word.len() == 2 && word.chars().all(|c| c.is_ascii_hexdigit());
    line.split_whitespace().all(is_byte)
}
