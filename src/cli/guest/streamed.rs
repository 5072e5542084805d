//! Runs a command under `run.sh`, which passes its streams on as they flow.

use std::time::{Duration, Instant};

use super::agent::{Agent, Pace, Trouble};
use super::file::GuestFile;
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
/// A short and silent command ends within these, and then no file is ever opened.
const FIRST_LOOKS: u64 = 5;
/// The reader may stall, and a process that was not found may hold the outputs open.
const LAST_OUTPUT: Duration = Duration::from_secs(10);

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
            "no-folder" if GuestFile::can_be_opened(agent)? => continue,
            "no-folder" => declined(&format!("the guest's {place} is full or read-only")),
            "no-program" => declined("the guest's shell does not find the program"),
            lack if lack.starts_with("lacks ") => declined(&format!("the guest {lack}")),
            "unstarted" => failed(&format!("cannot run `{}`", words[0])),
            "starved" => failed(&format!(
                "the command's input was cut short: in the guest, {place} is full, or the `cat` \
                 that passes the input on was killed"
            )),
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
        let result = self.relay(streams);
        if let Err(trouble) = &result {
            let risk = self.end(streams);
            // Any other trouble says by itself that something is lost.
            if let (Some(risk), Trouble::Interrupted | Trouble::TimedOut) = (risk, trouble) {
                output::warn(risk);
            }
        }
        result
    }

    fn relay(&mut self, streams: &mut Streams) -> Result<Ended, Trouble> {
        let (mut pace, mut looked, mut round) = (Pace::new(), Instant::now(), 0_u64);
        loop {
            self.agent.may_go_on()?;
            round += 1;
            let has_moved = round > FIRST_LOOKS && self.spool.tend(streams)?;
            if self.spool.is_at_rest() || looked.elapsed() > BETWEEN_LOOKS {
                looked = Instant::now();
                if let Some(ended) = self.process.look()? {
                    return Ok(ended);
                }
            }
            match has_moved {
                true => pace = Pace::new(),
                false => pace.rest(|time| self.spool.pause(streams, time)),
            }
        }
    }

    /// Returns what the user should know.
    fn end(&mut self, streams: &mut Streams) -> Option<String> {
        self.agent.wind_down();
        streams.input = None;
        let gently = self.ending(true).run(self.agent).and_then(|_| {
            self.agent.wind_down_within(LAST_OUTPUT);
            for output in &mut streams.outputs {
                output.deliver(&[], self.agent)?;
            }
            self.relay(streams)
        });
        let why = gently.err()?;
        self.agent.wind_down();
        let ended = self.ending(false).run(self.agent);
        Some(match ended.and_then(|_| self.process.look()) {
            Ok(_) => format!("the command was ended, but its last output may be missing: {why}"),
            Err(why) => format!(
                "the command's last output is missing, and it may go on in the guest: {why}"
            ),
        })
    }

    fn ending(&self, spares_helpers: bool) -> Script {
        ending(self.process.pid, self.id, &self.folder, spares_helpers)
    }
}
