//! `vmrunner completions` and `vmrunner man`

use std::io;

use clap::{Arg, Command};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::parse::grammar;
use super::{args, commands, output, target};
use crate::api::Failure;

/// Options that many commands take, and the section that describes them once.
const SHARED: [(&str, &str); 2] = [
    (args::HEADING, "HOST OPTIONS"),
    (target::HEADING, "CHOOSING A VM"),
];

pub fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut grammar(), "vmrunner", &mut script);
    output::write(&mut io::stdout(), &script)
}

pub fn man() -> Result<(), Failure> {
    output::write(&mut io::stdout(), &man_page().map_err(Failure::failed)?)
}

/// One page, with a section for each command.
fn man_page() -> io::Result<Vec<u8>> {
    let mut program = grammar().disable_help_subcommand(true);
    program.build();
    let mut page = Vec::new();
    let man = Man::new(program.clone()).manual("User Commands");
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;

    page.extend(b".SH COMMANDS\n");
    for command in program.get_subcommands() {
        describe(command, &mut page)?;
    }
    for (heading, title) in SHARED {
        page.extend(format!(".SH {title}\n").bytes());
        if let Some(command) = program.get_subcommands().find(|c| takes(c, heading)) {
            options(command, |arg| is_under(arg, heading), &mut page)?;
        }
    }
    page.extend(b".SH NOTES\n");
    verbatim(commands::EXAMPLES, &mut page)?;
    Ok(page)
}

fn is_under(arg: &Arg, heading: &str) -> bool {
    arg.get_help_heading() == Some(heading)
}

fn takes(command: &Command, heading: &str) -> bool {
    command.get_arguments().any(|arg| is_under(arg, heading))
}

fn describe(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let usage = command.clone().render_usage().to_string();
    let about = command.get_about().map(ToString::to_string);
    let mut head = Roff::new();
    head.control("SS", [usage.trim_start_matches("Usage: ")]);
    head.text([roman(about.unwrap_or_default() + ".")]);
    for (_, title) in SHARED.iter().filter(|(heading, _)| takes(command, heading)) {
        head.text([roman("See also "), bold(*title), roman(".")]);
    }
    head.to_writer(page)?;
    let is_own = |arg: &Arg| !SHARED.iter().any(|(heading, _)| is_under(arg, heading));
    options(command, |arg| is_own(arg) && arg.get_id() != "help", page)?;
    match command.get_after_help() {
        Some(examples) => verbatim(&examples.to_string(), page),
        None => Ok(()),
    }
}

/// Without the headings, which would end the section.
fn options(command: &Command, shown: impl Fn(&Arg) -> bool, page: &mut Vec<u8>) -> io::Result<()> {
    let chosen = command.clone().mut_args(|arg| {
        let hidden = !shown(&arg);
        arg.hide(hidden)
    });
    let mut section = Vec::new();
    Man::new(chosen).render_options_section(&mut section)?;
    let lines = section.split_inclusive(|byte| *byte == b'\n');
    page.extend(lines.filter(|line| !line.starts_with(b".SH")).flatten());
    Ok(())
}

fn verbatim(text: &str, page: &mut Vec<u8>) -> io::Result<()> {
    let mut block = Roff::new();
    block.control("PP", []).control("nf", []);
    block.text([roman(text)]).control("fi", []).to_writer(page)
}
