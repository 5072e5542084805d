//! A copy in the guest that does not have its real name yet. The agent cannot rename, so the
//! guest's own programs do that.

use std::time::Duration;

use qapi::qga::guest_exec;

use super::paths::draft_name;
use crate::cli::guest::agent::{Agent, Trouble};
use crate::cli::guest::process::{Process, command};
use crate::cli::guest::script::{Script, output_of};

/// `publish.sh` renames the draft too, so only one of the two gets it.
const DISCARD: &str = r#"mv "$draft" "$draft.gone" && rm -rf "$draft.gone""#;

pub struct Place {
    /// The folder in which the copy is made, as `content`.
    pub draft: String,
    pub publish: Vec<guest_exec>,
    pub discard: guest_exec,
}

/// `mode` is that of a file, and `None` stands for a folder.
pub fn prepare(agent: &Agent, to: &str, name: &str, mode: Option<u32>) -> Result<Place, Trouble> {
    let mode = mode.map(|mode| format!("{:o}", mode & 0o777));
    match (with_shell(agent, to, name, mode.as_deref()), mode) {
        (Err(Trouble::Refused(_)), Some(_)) if agent.is_windows => on_windows(agent, to, name),
        (Err(Trouble::Refused(_)), Some(mode)) => without_shell(agent, to, name, &mode),
        (Err(Trouble::Refused(why)), None) => Err(Trouble::Failed(format!(
            "a folder needs /bin/sh and tar in the guest ({why}); copy an archive of it instead"
        ))),
        (place, _) => place,
    }
}

fn with_shell(agent: &Agent, to: &str, name: &str, mode: Option<&str>) -> Result<Place, Trouble> {
    let (draft, kind) = (draft_name(), mode.map_or("folder", |_| "file"));
    let variables = [
        ("to", to),
        ("name", name),
        ("kind", kind),
        ("draft", &draft),
    ];
    let places = Script::new(include_str!("prepare.sh"), &variables).run(agent)?;
    let garbled = || Trouble::Failed("the guest's shell has named no place for the copy".into());
    let (draft, target) = (places.split_once('\0'))
        .filter(|(path, _)| path.ends_with(&draft))
        .ok_or_else(garbled)?;
    let mode = mode.unwrap_or_default();
    let variables = [("draft", draft), ("target", target), ("mode", mode)];
    Ok(Place {
        draft: draft.to_owned(),
        publish: vec![Script::new(include_str!("publish.sh"), &variables).command()],
        discard: Script::new(DISCARD, &variables).command(),
    })
}

fn without_shell(agent: &Agent, to: &str, name: &str, mode: &str) -> Result<Place, Trouble> {
    let is_folder = |path: &str| succeeds(agent, &program(&["test", "-d", path]));
    let (target, draft) = beside(to, name, '/', is_folder)?;
    output_of(agent, &program(&["mkdir", "-m", "700", &draft]))?;
    let (content, discard) = (format!("{draft}/content"), program(&["rm", "-rf", &draft]));
    let publish = vec![
        program(&["chmod", mode, &content]),
        program(&["mv", "-f", &content, &target]),
        discard.clone(),
    ];
    Ok(Place {
        draft,
        publish,
        discard,
    })
}

fn on_windows(agent: &Agent, to: &str, name: &str) -> Result<Place, Trouble> {
    // The agent's way of quoting is not that of cmd.exe.
    const SPECIAL: &str = "&|<>^%!\"*?,;=";
    if let Some(sign) = (to.chars().chain(name.chars())).find(|it| SPECIAL.contains(*it)) {
        return Err(Trouble::Failed(format!(
            "cmd.exe would misread the `{sign}` in that path; choose another name"
        )));
    }
    let cmd = |words: &[&str]| program(&[&["cmd.exe", "/d", "/c"], words].concat());
    let is_folder = |path: &str| succeeds(agent, &cmd(&["cd", "/d", path]));
    let (target, draft) = beside(&to.replace('/', "\\"), name, '\\', is_folder)?;
    output_of(agent, &cmd(&["mkdir", &draft]))?;
    let (content, discard) = (
        format!("{draft}\\content"),
        cmd(&["rmdir", "/s", "/q", &draft]),
    );
    Ok(Place {
        publish: vec![cmd(&["move", "/y", &content, &target]), discard.clone()],
        draft,
        discard,
    })
}

/// A file's real name, and a draft in the same folder.
fn beside(
    to: &str,
    name: &str,
    separator: char,
    is_folder: impl Fn(&str) -> Result<bool, Trouble>,
) -> Result<(String, String), Trouble> {
    let target = match is_folder(to)? {
        true => format!("{}{separator}{name}", to.trim_end_matches(separator)),
        false => to.to_owned(),
    };
    let home = &target[..target.rfind(separator).map_or(0, |at| at + 1)];
    if is_folder(&target)? {
        Err(Trouble::Failed(format!("{target} is a folder")))
    } else if !is_folder(home)? {
        Err(Trouble::Failed(format!("there is no folder {home}")))
    } else {
        Ok((target.clone(), format!("{home}{}", draft_name())))
    }
}

fn program(words: &[&str]) -> guest_exec {
    command(words, None)
}

fn succeeds(agent: &Agent, command: &guest_exec) -> Result<bool, Trouble> {
    Ok(Process::start(agent, command)?.wait(Duration::ZERO)?.code == 0)
}
