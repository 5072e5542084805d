//! Joins a command in the guest to work on the host, by a pipe.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread;

use crate::cli::guest::agent::{Agent, Trouble};
use crate::cli::guest::job;
use crate::cli::guest::script::complaint;
use crate::cli::guest::streams::{Input, Output, Streams};

/// `write` reports a closed pipe as `Trouble::OutputClosed`.
pub fn into(
    agent: &Agent,
    words: &[&str],
    write: impl FnOnce(PipeWriter) -> Result<(), Trouble> + Send,
) -> Result<(), Trouble> {
    let (reader, writer) = io::pipe().map_err(lack)?;
    let command = move || {
        let input = Some(Input::from(reader.as_fd()));
        run(agent, words, input, Output::default())
    };
    match side_by_side(command, || write(writer))? {
        (Err(trouble), Ok(()) | Err(Trouble::OutputClosed)) => Err(trouble),
        (_, written) => written,
    }
}

pub fn out_of<T: Send>(
    agent: &Agent,
    words: &[&str],
    read: impl FnOnce(PipeReader) -> Result<T, Trouble> + Send,
) -> Result<T, Trouble> {
    let (reader, writer) = io::pipe().map_err(lack)?;
    let command = move || run(agent, words, None, Output::to(writer.as_fd()));
    match side_by_side(command, || read(reader))? {
        (Err(Trouble::OutputClosed), Err(trouble)) | (Err(trouble), _) => Err(trouble),
        (Ok(()), read) => read,
    }
}

fn side_by_side<A, B: Send>(
    here: impl FnOnce() -> A,
    aside: impl FnOnce() -> B + Send,
) -> Result<(A, B), Trouble> {
    thread::scope(|scope| {
        let aside = thread::Builder::new().spawn_scoped(scope, aside);
        let aside = aside.map_err(lack)?;
        let here = here();
        let crashed = |_| Trouble::Failed("a thread has crashed".into());
        Ok((here, aside.join().map_err(crashed)?))
    })
}

fn run(agent: &Agent, words: &[&str], input: Option<Input>, output: Output) -> Result<(), Trouble> {
    let words = Vec::from_iter(words.iter().map(|word| (*word).to_owned()));
    let outputs = [output, Output::default()];
    let mut streams = Streams { input, outputs };
    match job::run(agent, &words, &mut streams)? {
        0 => Ok(()),
        code => Err(complaint(code, streams.outputs[1].held.make_contiguous())),
    }
}

fn lack(error: io::Error) -> Trouble {
    Trouble::Failed(format!("cannot make a pipe and its thread: {error}"))
}
