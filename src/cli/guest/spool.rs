//! The host's side of the folder through which `run.sh` passes a command's streams.

use std::time::Duration;

use super::agent::{Agent, Trouble};
use super::file::GuestFile;
use super::streams::{Input, Output, Streams};

/// The agent allocates what it is asked for, however little there is.
const FIRST_READ: usize = 16 << 10;
const STDIN: usize = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    GuestsTurn,
    Filling,
    /// An output's portion is complete, or the input's has been used up.
    HostsTurn,
    Ended,
}

#[derive(Default)]
struct Channel<'a> {
    phase: Phase,
    portion: Option<GuestFile<'a>>,
    turn: Option<GuestFile<'a>>,
}

pub struct Spool<'a> {
    folder: Folder<'a>,
    events: Option<GuestFile<'a>>,
    /// By the number of their stream.
    channels: [Channel<'a>; 3],
}

struct Folder<'a> {
    agent: &'a Agent<'a>,
    path: String,
}

impl<'a> Folder<'a> {
    /// `None` before the script has made the folder, and after it has removed it.
    fn open<'file>(
        &self,
        place: &'file mut Option<GuestFile<'a>>,
        name: &str,
        mode: &str,
    ) -> Result<Option<&'file GuestFile<'a>>, Trouble> {
        if place.is_none() {
            match GuestFile::open(self.agent, &format!("{}/{name}", self.path), mode) {
                Err(Trouble::Refused(why)) if why.contains("No such file") => {}
                Err(Trouble::Refused(why)) => {
                    return Err(Trouble::Failed(format!(
                        "the guest agent cannot open the command's streams in {}: {why}",
                        self.path
                    )));
                }
                opened => *place = Some(opened?),
            }
        }
        Ok(place.as_ref())
    }

    fn hand_back(&self, channel: &mut Channel<'a>, at: usize, word: &str) -> Result<(), Trouble> {
        channel.phase = Phase::GuestsTurn;
        // For reading too, as it then opens whether or not the script waits there yet.
        if let Some(turn) = self.open(&mut channel.turn, &format!("{at}.turn"), "r+")? {
            turn.write(format!("{word}\n").into_bytes())?;
            turn.flush()?;
        }
        Ok(())
    }
}

impl<'a> Spool<'a> {
    pub fn new(agent: &'a Agent<'a>, path: String) -> Self {
        Self {
            folder: Folder { agent, path },
            events: None,
            channels: Default::default(),
        }
    }

    /// Whether there is no output to wait for, so that the script may have ended.
    pub fn is_at_rest(&self) -> bool {
        self.events.is_none() || self.channels[1..].iter().all(|it| it.phase == Phase::Ended)
    }

    /// Moves what there is to move, and returns whether there was anything.
    pub fn tend(&mut self, streams: &mut Streams) -> Result<bool, Trouble> {
        // Before the files, so that a portion that is called complete is read to its end.
        let events = match self.folder.open(&mut self.events, "events", "r")? {
            Some(file) => file.read(FIRST_READ)?,
            None => return Ok(false),
        };
        for (at, phase) in events.iter().filter_map(meaning) {
            self.channels[at].phase = phase;
        }
        let mut has_moved = !events.is_empty();
        for (at, output) in (1..).zip(&mut streams.outputs) {
            has_moved |= self.drain(at, output)?;
        }
        if let Some(input) = &mut streams.input {
            has_moved |= self.feed(input)?;
        }
        Ok(has_moved)
    }

    /// Input that the guest waits for cuts it short.
    pub fn pause(&self, streams: &Streams, time: Duration) {
        match &streams.input {
            Some(input) if self.channels[STDIN].phase == Phase::HostsTurn => drop(input.wait(time)),
            _ => std::thread::sleep(time),
        }
    }

    fn drain(&mut self, at: usize, output: &mut Output) -> Result<bool, Trouble> {
        let (folder, channel) = (&self.folder, &mut self.channels[at]);
        if matches!(channel.phase, Phase::GuestsTurn | Phase::Ended) {
            return Ok(false);
        }
        let Some(file) = folder.open(&mut channel.portion, &at.to_string(), "r")? else {
            return Ok(false);
        };
        let (mut most, mut has_moved) = (FIRST_READ, false);
        loop {
            let bytes = file.read(most)?;
            has_moved |= !bytes.is_empty();
            output.deliver(&bytes, folder.agent)?;
            if bytes.len() < most {
                break;
            }
            most = folder.agent.portion();
        }
        if channel.phase == Phase::HostsTurn {
            file.rewind()?;
            folder.hand_back(channel, at, "more")?;
        }
        Ok(has_moved)
    }

    fn feed(&mut self, input: &mut Input) -> Result<bool, Trouble> {
        let (folder, channel) = (&self.folder, &mut self.channels[STDIN]);
        if channel.phase != Phase::HostsTurn {
            return Ok(false);
        }
        let bytes = input.take(folder.agent.portion())?;
        if !bytes.is_empty() {
            if let Some(file) = folder.open(&mut channel.portion, "0", "a")? {
                file.write(bytes)?;
                file.flush()?;
            }
            folder.hand_back(channel, STDIN, "more")?;
        } else if input.has_ended {
            folder.hand_back(channel, STDIN, "end")?;
        }
        Ok(channel.phase != Phase::HostsTurn)
    }
}

fn meaning(event: &u8) -> Option<(usize, Phase)> {
    Some(match event {
        b'i' => (STDIN, Phase::HostsTurn),
        b'o' => (1, Phase::Filling),
        b'O' => (1, Phase::HostsTurn),
        b'1' => (1, Phase::Ended),
        b'e' => (2, Phase::Filling),
        b'E' => (2, Phase::HostsTurn),
        b'2' => (2, Phase::Ended),
        _ => return None,
    })
}
