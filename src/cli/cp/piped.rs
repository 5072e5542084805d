//! Joins a command in the guest to work on the host, by a pipe.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread;

use crate::cli::guest::agent::{Agent, Trouble};
use crate::cli::guest::job;
use crate::cli::guest::script::complaint;
use crate::cli::guest::streams::{Input, Output, Streams};
use crate::cli::output;
use crate::text::printable;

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
    let code = job::run(agent, &words, &mut streams)?;
    let said = streams.outputs[1].held.make_contiguous();
    let text = String::from_utf8_lossy(said);
    if code != 0 && !is_whole_all_the_same(code, &text) {
        return Err(complaint(code, said));
    }
    for line in text.lines().filter(|line| line.starts_with("tar: ")) {
        output::warn(format!("in the guest: {}", printable(line.as_bytes())));
    }
    Ok(())
}

/// GNU's `tar` exits with 1 for a log that grows, but BusyBox's does for any failure.
fn is_whole_all_the_same(code: u8, stderr: &str) -> bool {
    const CHANGED: &str = "file changed as we read it";
    let is_harmless = |line: &str| line.ends_with(CHANGED) || line.ends_with("socket ignored");
    code == 1 && stderr.contains(CHANGED) && stderr.lines().all(is_harmless)
}

fn lack(error: io::Error) -> Trouble {
    Trouble::Failed(format!("cannot make a pipe and its thread: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_changed_is_forgiven() {
        let changed = "tar: ./syslog: file changed as we read it\n";
        assert!(is_whole_all_the_same(1, changed));
        assert!(!is_whole_all_the_same(2, changed));
        assert!(!is_whole_all_the_same(1, ""));
        assert!(!is_whole_all_the_same(
            1,
            &format!("{changed}tar: read error\n")
        ));
    }
}
