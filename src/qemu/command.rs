//! A command line in QEMU's syntax, and the descriptors that its process inherits. All escaping
//! happens here.

use std::path::Path;

use crate::machine::{Channel, Descriptor, HelperCommand, Part, Value};
use crate::sys::spawn::FIRST_DESCRIPTOR;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub argv: Vec<String>,
    pub descriptors: Vec<Descriptor>,
}

impl Command {
    pub(super) fn new(program: &Path, arguments: &[&str]) -> Self {
        let mut argv = vec![program.display().to_string()];
        argv.extend(arguments.iter().map(|argument| (*argument).to_owned()));
        Self {
            argv,
            descriptors: Vec::new(),
        }
    }

    /// For one that has its socket as its only descriptor.
    pub fn of_helper(helper: &HelperCommand) -> Self {
        Self {
            argv: helper.argv.clone(),
            descriptors: vec![helper.socket.clone()],
        }
    }

    /// The driver is not escaped: it is ours, or a spec value that is documented as raw.
    pub(super) fn add(&mut self, part: &Part) {
        let mut words = Vec::from_iter((!part.driver.is_empty()).then(|| part.driver.clone()));
        for (key, value) in &part.properties {
            words.push(match value {
                Value::Raw(text) => text.clone(),
                Value::Text(text) => format!("{key}={}", text.replace(',', ",,")),
                Value::Number(number) => format!("{key}={number}"),
                Value::Switch(on) => format!("{key}={}", if *on { "on" } else { "off" }),
                Value::Slot(slot) => format!("{key}={slot:#04x}"),
                Value::PathOf(file) => format!("{key}={}", path(&self.inherit(file))),
                Value::Descriptors(all) => {
                    let numbers: Vec<_> = all.iter().map(|one| self.inherit(one)).collect();
                    format!("{key}={}", numbers.join(":"))
                }
            });
        }
        self.argv
            .extend([format!("-{}", part.class), words.join(",")]);
    }

    /// Of a part without descriptors, as its option has it.
    pub(super) fn text(part: &Part) -> String {
        let mut command = Self::new(Path::new(""), &[]);
        command.add(part);
        command.argv.pop().unwrap_or_default()
    }

    /// Returns the number that the descriptor has in the process.
    fn inherit(&mut self, descriptor: &Descriptor) -> String {
        self.descriptors.push(descriptor.clone());
        self.numbered()
            .last()
            .map(|(number, _)| number)
            .unwrap_or_default()
    }

    fn numbered(&self) -> impl Iterator<Item = (String, &Descriptor)> {
        (FIRST_DESCRIPTOR..)
            .map(|number| number.to_string())
            .zip(&self.descriptors)
    }

    /// The name by which the process can open an inherited file.
    pub fn path_of(&self, file: &Descriptor) -> Option<String> {
        let (number, _) = self.numbered().find(|(_, other)| *other == file)?;
        Some(path(&number))
    }

    /// In shell syntax, one option a line, with a legend for the descriptors.
    pub fn readable(&self) -> String {
        let mut text = String::new();
        for argument in &self.argv {
            if !text.is_empty() {
                text += if argument.starts_with('-') {
                    " \\\n    "
                } else {
                    " "
                };
            }
            text += &shell_quoted(argument);
        }
        for (number, descriptor) in self.numbered() {
            text += &format!("\n# fd {number}: {}", purpose(descriptor));
        }
        text
    }
}

fn path(number: &str) -> String {
    format!("/proc/self/fd/{number}")
}

fn purpose(descriptor: &Descriptor) -> String {
    match descriptor {
        Descriptor::Channel(Channel::Qmp) => "QMP, to the runner".into(),
        Descriptor::Channel(Channel::Serial) => "the serial port, to the runner".into(),
        Descriptor::Channel(Channel::GuestAgent) => {
            "the QEMU guest agent's port, to the runner".into()
        }
        Descriptor::Channel(Channel::VmopAgent) => "the vmop agent's port, to the runner".into(),
        Descriptor::Channel(Channel::Tpm) => "the control channel between QEMU and swtpm".into(),
        Descriptor::Tap { number, .. } => format!("a queue of the tap of network {number}"),
        Descriptor::Node(path) => path.display().to_string(),
        Descriptor::Secret(purpose, _) => format!("{purpose}, in memory"),
        Descriptor::ForPasst => "the socket between QEMU and passt".into(),
        Descriptor::ToVirtiofsd(share) => {
            format!("the socket between QEMU and virtiofsd, for share {share}")
        }
        Descriptor::Seed => "the cloud-init seed disk, in memory".into(),
        Descriptor::Screenshot => "room for a screenshot, in memory".into(),
        Descriptor::DataLock => "a lock that makes the next start wait for this process".into(),
    }
}

fn shell_quoted(argument: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.,=:/+@%".contains(c);
    if !argument.is_empty() && argument.chars().all(plain) {
        argument.to_owned()
    } else {
        format!("'{}'", argument.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// As QEMU reads it: a doubled comma is a comma, and a single one ends the value.
    fn split(argument: &str) -> Vec<String> {
        let mut parts = vec![String::new()];
        let mut chars = argument.chars().peekable();
        while let Some(c) = chars.next() {
            if c == ',' && chars.next_if_eq(&',').is_none() {
                parts.push(String::new());
            } else {
                parts.last_mut().unwrap().push(c);
            }
        }
        parts
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_string_survives_escaping(a in "([,= ]|.){0,30}", b in "([,= ]|.){0,30}") {
            let mut command = Command::new(Path::new("qemu"), &[]);
            command.add(&Part::device("x").set("a", &a).set("b", &b));
            prop_assert_eq!(split(&command.argv[2]), ["x".to_owned(), format!("a={a}"), format!("b={b}")]);
        }
    }
}
