//! From the words of a command line to a command.

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches};

use super::advice;
use super::commands::{Cli, Command};

/// The grammar of the whole program.
pub fn grammar() -> clap::Command {
    let tidy = |mut arg: Arg| {
        // A switch's variable may say 1, yes or on, not only true.
        if arg.get_env().is_some() && matches!(arg.get_action(), ArgAction::SetTrue) {
            arg = arg.value_parser(BoolishValueParser::new());
        }
        // Pod specs and environment files switch a setting off by leaving its value empty.
        let value = arg.get_env().and_then(std::env::var_os);
        let arg = arg.hide_env_values(true);
        if value.is_some_and(|value| value.is_empty()) {
            arg.env(None)
        } else {
            arg
        }
    };
    Cli::command().mut_subcommands(|command| command.mut_args(tidy))
}

/// `words` starts with the program's name. Without a command, they are for `run`.
pub fn parse(mut words: Vec<OsString>) -> Result<Command, clap::Error> {
    let mut grammar = grammar();
    let is_for_run = words.get(1).is_none_or(|first| {
        first.as_encoded_bytes().starts_with(b"-")
            && !["-h", "--help", "-V", "--version"]
                .map(OsString::from)
                .contains(first)
    });
    let mut misplaced = None;
    if is_for_run {
        let options = words.iter().skip(1).take_while(|word| *word != "--");
        let mut commands = options.filter_map(|word| grammar.find_subcommand(word));
        misplaced = commands.next().map(|command| command.get_name().to_owned());
        words.resize(words.len().max(1), "vmrunner".into());
        words.insert(1, "run".into());
    }
    let command = words.get(1).cloned().unwrap_or_default();
    match (grammar.try_get_matches_from_mut(words), misplaced) {
        (Ok(matches), _) => Ok(Cli::from_arg_matches(&matches)?.command),
        (Err(error), Some(name)) if error.kind() == ErrorKind::UnknownArgument => {
            let text = format!("the command comes before its options: `vmrunner {name} ...`");
            Err(grammar.error(error.kind(), text))
        }
        (Err(mut error), _) => {
            advice::drop_harmful_guesses(&mut error);
            if let Some(tip) = tip(&error, grammar.find_subcommand(command)) {
                error.remove(ContextKind::SuggestedSubcommand);
                let tips = ContextValue::StyledStrs(vec![tip.into()]);
                error.insert(ContextKind::Suggested, tips);
            }
            Err(error)
        }
    }
}

/// For a VM or a spec that was named without its option, as podman and systemctl take them, and
/// for their commands.
fn tip(error: &clap::Error, command: Option<&clap::Command>) -> Option<String> {
    let word = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg)?.to_string(),
        ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand)?.to_string(),
        _ => return None,
    };
    if let Some(advice) = advice::for_foreign_word(&word)
        && error.kind() == ErrorKind::InvalidSubcommand
    {
        return Some(advice.into());
    }
    let takes = |id| command.is_some_and(|c| c.get_arguments().any(|arg| arg.get_id() == id));
    let is_spec = [".yaml", ".yml", ".json"]
        .iter()
        .any(|end| word.ends_with(end));
    if word.starts_with('-') {
        None
    } else if is_spec && (command.is_none() || takes("config")) {
        Some(format!("to name a spec, use '-c {word}'"))
    } else {
        takes("name").then(|| format!("to choose a VM, use '--name {word}'"))
    }
}
