//! The host's ends of a command's stdin, stdout and stderr. None blocks past a signal or the deadline.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::agent::{Agent, GLANCE, Trouble};

const MOST_HELD: usize = 64 << 10;

pub struct Streams<'a> {
    pub input: Option<Input<'a>>,
    /// Stdout and stderr.
    pub outputs: [Output<'a>; 2],
}

pub struct Input<'a> {
    source: BorrowedFd<'a>,
    pub has_ended: bool,
}

impl<'a> Input<'a> {
    pub fn from(source: BorrowedFd<'a>) -> Self {
        Self {
            source,
            has_ended: false,
        }
    }

    pub fn wait(&self, longest: Duration) -> bool {
        is_ready(self.source, PollFlags::POLLIN, longest)
    }

    /// What is there now.
    pub fn take(&mut self, most: usize) -> Result<Vec<u8>, Trouble> {
        let (mut bytes, mut length) = (vec![0; most], 0);
        let mut patience = Duration::ZERO;
        while length < most && !self.has_ended && self.wait(patience) {
            match nix::unistd::read(self.source, &mut bytes[length..]) {
                Ok(0) => self.has_ended = true,
                Ok(more) => length += more,
                Err(Errno::EINTR | Errno::EAGAIN) => break,
                Err(error) => return Err(Trouble::Failed(format!("cannot read stdin: {error}"))),
            }
            // Whoever has filled a pipe needs a moment to fill it again.
            patience = Duration::from_millis((length >= PIPE_BUF).into());
        }
        bytes.truncate(length);
        Ok(bytes)
    }
}

/// By default it holds the first bytes, for a message.
#[derive(Default)]
pub struct Output<'a> {
    sink: Option<BorrowedFd<'a>>,
    pub held: VecDeque<u8>,
}

impl<'a> Output<'a> {
    pub fn to(sink: BorrowedFd<'a>) -> Self {
        Self {
            sink: Some(sink),
            held: VecDeque::new(),
        }
    }

    /// What a signal or the deadline keeps it from writing is written by the next call.
    pub fn deliver(&mut self, bytes: &[u8], agent: &Agent) -> Result<(), Trouble> {
        self.held.extend(bytes);
        let Some(sink) = self.sink else {
            self.held.truncate(MOST_HELD);
            return Ok(());
        };
        while !self.held.is_empty() {
            agent.may_go_on()?;
            if !is_ready(sink, PollFlags::POLLOUT, GLANCE) {
                continue;
            }
            // A pipe that is ready promises room for no more.
            let next = self.held.as_slices().0;
            match nix::unistd::write(sink, &next[..next.len().min(PIPE_BUF)]) {
                Ok(length) => drop(self.held.drain(..length)),
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                Err(error) => {
                    self.sink = None;
                    return Err(match error {
                        Errno::EPIPE => Trouble::OutputClosed,
                        _ => Trouble::Failed(format!("cannot write the output: {}", error.desc())),
                    });
                }
            }
        }
        Ok(())
    }
}

fn is_ready(file: BorrowedFd, event: PollFlags, longest: Duration) -> bool {
    let longest = PollTimeout::try_from(longest).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(file, event)], longest) == Ok(1)
}
