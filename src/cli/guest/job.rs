//! Runs a command in the best way that the guest allows.

use super::agent::{Agent, Trouble};
use super::captured;
use super::streamed::{self, Outcome};
use super::streams::Streams;

/// Returns its exit code. After any `Trouble`, the command has been ended if the guest allows.
pub fn run(agent: &Agent, words: &[String], streams: &mut Streams) -> Result<u8, Trouble> {
    match streamed::run(agent, words, streams)? {
        Outcome::Ran(code) => Ok(code),
        Outcome::Declined(why) => captured::run(agent, words, streams, &why),
    }
}
