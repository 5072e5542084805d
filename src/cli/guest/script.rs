//! Our own shell scripts, run in the guest.

use std::time::Duration;

use qapi::qga;

use super::agent::{Agent, Trouble};
use super::process::{self, Process};
use crate::text::printable;

/// A step that is not seen to its end cannot be undone.
const GRACE: Duration = Duration::from_secs(10);

/// The shell reads it from stdin, so that `pkill -f` and `pgrep -f` find nothing of it.
pub struct Script(String);

impl Script {
    pub fn new(text: &str, variables: &[(&str, &str)]) -> Self {
        let set = |(name, value): &(&str, &str)| format!("{name}={}\n", quoted(value));
        let lines = text.lines().map(str::trim_start);
        // An emulated guest takes its time over each byte.
        let code = Vec::from_iter(lines.filter(|line| !line.starts_with('#'))).join("\n");
        let settings: String = variables.iter().map(set).collect();
        Self(format!("{settings}{{\n{code}\n}} </dev/null\n"))
    }

    pub fn with_arguments(self, words: &[String]) -> Self {
        let words = Vec::from_iter(words.iter().map(|word| quoted(word)));
        Self(format!("set -- {}\n{}", words.join(" "), self.0))
    }

    pub fn command(&self) -> qga::guest_exec {
        process::command(&["/bin/sh"], Some(self.0.clone().into_bytes()))
    }

    /// Returns its stdout. `Trouble::Refused` means that the guest has no shell to run it.
    pub fn run(&self, agent: &Agent) -> Result<String, Trouble> {
        output_of(agent, &self.command())
    }
}

/// Of a short command that must succeed.
pub fn output_of(agent: &Agent, command: &qga::guest_exec) -> Result<String, Trouble> {
    let ended = Process::start(agent, command)?.wait(GRACE)?;
    match ended.code {
        0 => Ok(String::from_utf8_lossy(&ended.stdout).into_owned()),
        code => Err(complaint(code, &ended.stderr)),
    }
}

pub fn complaint(code: u8, stderr: &[u8]) -> Trouble {
    let lines = stderr.trim_ascii().split(|byte| *byte == b'\n');
    let said = Vec::from_iter(lines.take(5).map(printable)).join("; ");
    Trouble::Failed(match said.is_empty() {
        true => format!("a program in the guest failed with exit code {code}"),
        false => format!("in the guest: {said}"),
    })
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_reads_nothing_into_a_word() {
        let words = ["", "a  b", "it's", "'", "\\", "$(id) `id` *", "\n# ü\n"].map(String::from);
        let script = Script::new(r#"printf '[%s]' "$@" "$name""#, &[("name", "'; exit; '")]);
        let mut shell = std::process::Command::new("sh");
        let output = shell.args(["-c", &script.with_arguments(&words).0]);
        assert_eq!(
            String::from_utf8(output.output().unwrap().stdout).unwrap(),
            format!("[{}]['; exit; ']", words.join("]["))
        );
    }
}
