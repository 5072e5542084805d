//! What a child prints, line by line.

use std::io::{self, PipeReader};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::framing::{Line, Lines};
use crate::text::{printable, without_url_secrets};

const LONGEST_LINE: usize = 1024;

pub(super) struct Words {
    output: pipe::Receiver,
    lines: Lines,
    ready: std::vec::IntoIter<String>,
}

impl Words {
    pub fn new(output: PipeReader) -> io::Result<Self> {
        Ok(Self {
            output: pipe::Receiver::from_owned_fd(output.into())?,
            lines: Lines::new(LONGEST_LINE),
            ready: Default::default(),
        })
    }

    /// Safe to show. `None` once the output has ended.
    pub async fn next(&mut self) -> Option<String> {
        let safe = |line: Line| without_url_secrets(&printable(line.bytes()));
        let mut buffer = [0; LONGEST_LINE];
        while self.ready.len() == 0 {
            let Ok(length @ 1..) = self.output.read(&mut buffer).await else {
                return self.lines.take_rest().map(safe);
            };
            let lines = self.lines.push(&buffer[..length]).into_iter();
            self.ready = Vec::from_iter(lines.map(safe)).into_iter();
        }
        self.ready.next()
    }
}
