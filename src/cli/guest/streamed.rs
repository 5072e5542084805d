//! Runs a command under `run.sh`, which passes its streams on as they flow.

use std::time::{Duration, Instant};

use super::agent::{Agent, Pace, Trouble};
use super::process::{Ended, Process};
use super::script::Script;
use super::spool::Spool;
use super::streams::Streams;
use crate::cli::output;
use crate::text::printable;

/// Memory comes first: a build may fill the disk, and a snapshot freezes it.
const PLACES: [&str; 3] = ["/run", "/dev/shm", "/tmp"];
/// For a script that was killed. The agent logs each look.
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);
/// A process that was not found may hold the outputs open.
const LAST_OUTPUT: Duration = Duration::from_secs(5);

pub enum Outcome {
    Ran(u8),
    /// The command was not started, for this reason.
    Declined(String),
}

pub fn run(agent: &Agent, words: &[String], streams: &mut Streams) -> Result<Outcome, Trouble> {
    let declined = |why: &str| Ok(Outcome::Declined(why.to_owned()));
    if !agent.has_file_calls()? {
        return declined("the guest agent's file commands are blocked");
    }
    for place in PLACES {
        let id = uuid::Uuid::new_v4().simple().to_string();
        let folder = format!("{place}/vmrunner-exec-{id}");
        let input = match streams.input {
            Some(_) => format!("{folder}/0.pipe"),
            None => "/dev/null".into(),
        };
        let variables = [("id", &*id), ("folder", &folder), ("input", &input)];
        let script = Script::new(include_str!("run.sh"), &variables).with_arguments(words);
        let process = match Process::start(agent, &script.command()) {
            Err(Trouble::Refused(_)) => return declined("the guest has no /bin/sh"),
            started => started?,
        };
        let ended = Run {
            spool: Spool::new(agent, folder.clone()),
            agent,
            process,
            id: &id,
            folder,
        }
        .follow(streams)?;
        let said = printable(ended.stdout.trim_ascii());
        let failed = |text: &str| Err(Trouble::Failed(text.to_owned()));
        return match said.strip_prefix(&id).unwrap_or_default().trim() {
            "ran" => Ok(Outcome::Ran(ended.code)),
            "no-folder" => continue,
            "no-program" => declined("the guest's shell does not find the program"),
            lack if lack.starts_with("lacks ") => declined(&format!("the guest {lack}")),
            "unstarted" => failed(&format!("cannot run `{}`", words[0])),
            "cut" => failed(&format!(
                "the command's output is cut short: in the guest, {place} is full, or the `dd` \
                 that passes the output on was killed"
            )),
            _ => failed(
                "the shell that watched over the command in the guest was killed, so the \
                 command's result is lost",
            ),
        };
    }
    declined(&format!(
        "the guest can write to none of {}",
        PLACES.join(", ")
    ))
}

/// `folder` is empty for a process that does not run under `run.sh`.
pub fn ending(root: i64, id: &str, folder: &str, spares_helpers: bool) -> Script {
    let (root, spare) = (root.to_string(), if spares_helpers { "yes" } else { "" });
    let variables = [
        ("root", &*root),
        ("id", id),
        ("folder", folder),
        ("spare", spare),
    ];
    Script::new(include_str!("end.sh"), &variables)
}

struct Run<'a> {
    agent: &'a Agent<'a>,
    process: Process<'a>,
    spool: Spool<'a>,
    id: &'a str,
    folder: String,
}

impl Run<'_> {
    fn follow(mut self, streams: &mut Streams) -> Result<Ended, Trouble> {
        self.agent.bequeath(&self.ending(false).command());
        let result = self
            .relay(streams, None)
            .and_then(|it| it.ok_or(Trouble::TimedOut));
        if let Err(trouble) = &result {
            let ended = self.end(streams);
            // Any other trouble says by itself that something is lost.
            if let (Err(why), Trouble::Interrupted | Trouble::TimedOut) = (ended, trouble) {
                output::warn(format!(
                    "the command may go on in the guest, and its last output may be missing: {why}"
                ));
            }
        }
        result
    }

    /// `None` if nothing has happened for as long as `patience`.
    fn relay(
        &mut self,
        streams: &mut Streams,
        patience: Option<Duration>,
    ) -> Result<Option<Ended>, Trouble> {
        let (mut pace, mut looked, mut moved) = (Pace::default(), Instant::now(), Instant::now());
        while patience.is_none_or(|it| moved.elapsed() < it) {
            self.agent.may_go_on()?;
            let has_moved = self.spool.tend(streams)?;
            if self.spool.is_at_rest() || looked.elapsed() > BETWEEN_LOOKS {
                looked = Instant::now();
                if let Some(ended) = self.process.look()? {
                    return Ok(Some(ended));
                }
            }
            match has_moved {
                true => (pace, moved) = (Pace::default(), Instant::now()),
                false => self.spool.pause(streams, pace.next_pause()),
            }
        }
        Ok(None)
    }

    fn end(&mut self, streams: &mut Streams) -> Result<(), Trouble> {
        self.agent.wind_down();
        streams.input = None;
        let gently = self.ending(true).run(self.agent).and_then(|_| {
            for output in &mut streams.outputs {
                output.deliver(&[], self.agent)?;
            }
            self.relay(streams, Some(LAST_OUTPUT))
        });
        if !matches!(gently, Ok(Some(_))) {
            self.agent.wind_down();
            self.ending(false).run(self.agent)?;
            self.process.look()?;
        }
        gently.map(drop)
    }

    fn ending(&self, spares_helpers: bool) -> Script {
        ending(self.process.pid, self.id, &self.folder, spares_helpers)
    }
}
