//! A process that the guest agent has started, and whose output the agent keeps until its end.

use std::time::{Duration, Instant};

use qapi::qga;

use super::agent::{Agent, Pace, Trouble};

/// Of each of the two outputs.
pub const MOST_KEPT: usize = 16 << 20;

pub struct Process<'a> {
    agent: &'a Agent<'a>,
    pub pid: i64,
}

pub struct Ended {
    /// As a shell would give it.
    pub code: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub is_cut: bool,
}

pub fn command(words: &[impl AsRef<str>], input: Option<Vec<u8>>) -> qga::guest_exec {
    let mut words = words.iter().map(|word| word.as_ref().to_owned());
    qga::guest_exec {
        path: words.next().unwrap_or_default(),
        arg: Some(words.collect()),
        capture_output: Some(qga::GuestExecCaptureOutput::flag(true)),
        env: None,
        input_data: input.filter(|it| !it.is_empty()),
    }
}

impl<'a> Process<'a> {
    pub fn start(agent: &'a Agent<'a>, command: &qga::guest_exec) -> Result<Self, Trouble> {
        let pid = agent.call(command)?.pid;
        Ok(Self { agent, pid })
    }

    /// The agent tells of the end only once.
    pub fn look(&self) -> Result<Option<Ended>, Trouble> {
        let status = self.agent.call(&qga::guest_exec_status { pid: self.pid })?;
        let code = (status.exitcode).or(status.signal.map(|signal| signal.saturating_add(128)));
        let stdout = status.out_data.unwrap_or_default();
        let stderr = status.err_data.unwrap_or_default();
        // Some agents say `false` where they have cut, and nothing where they have not.
        let is_cut = |flag: Option<bool>, kept: &[u8]| {
            flag.is_some_and(|flag| flag || kept.len() >= MOST_KEPT)
        };
        Ok(status.exited.then(|| Ended {
            // Windows has wider codes, and none of them may turn into success.
            code: code.and_then(|it| it.try_into().ok()).unwrap_or(u8::MAX),
            is_cut: is_cut(status.out_truncated, &stdout) || is_cut(status.err_truncated, &stderr),
            stdout,
            stderr,
        }))
    }

    /// For the time of `grace`, neither a signal nor the deadline ends the wait.
    pub fn wait(&self, grace: Duration) -> Result<Ended, Trouble> {
        let (mut pace, began) = (Pace::new(), Instant::now());
        loop {
            if let Some(ended) = self.look()? {
                return Ok(ended);
            }
            if began.elapsed() >= grace {
                self.agent.may_go_on()?;
            }
            pace.rest(std::thread::sleep);
        }
    }
}
