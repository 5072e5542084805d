//! Copies from the guest to the host.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::draft::Draft;
use super::paths::{name_of, trouble_at};
use super::piped;
use super::unpack::{Folders, permissions, unpack};
use crate::cli::guest::agent::{Agent, Trouble};
use crate::cli::guest::file::GuestFile;
use crate::cli::guest::script::Script;
use crate::cli::output;

const USUAL_MODE: u32 = 0o644;

pub fn copy(agent: &Agent, from: &str, to: &Path) -> Result<(), Trouble> {
    let kind = match Script::new(include_str!("examine.sh"), &[("path", from)]).run(agent) {
        Err(Trouble::Refused(_)) => String::new(),
        kind => kind?,
    };
    let is_folder = kind.trim() == "folder";
    let draft = Draft::new(to, name_of(from), is_folder)?;
    let content = draft.content();
    if is_folder {
        let tar = ["tar", "-cf", "-", "-C", from, "."];
        let read = |archive| unpack(io::BufReader::new(archive), &content);
        return draft.publish(piped::out_of(agent, &tar, read)?);
    }

    let unwritten = |error| trouble_at(to, error);
    let mut file = File::create_new(content).map_err(unwritten)?;
    if agent.has_file_calls()? && GuestFile::can_be_opened(agent)? {
        let source = GuestFile::open(agent, from, "rb")?;
        loop {
            agent.may_go_on()?;
            match &source.read(agent.portion())?[..] {
                [] => break,
                bytes => file.write_all(bytes).map_err(unwritten)?,
            }
        }
    } else {
        piped::out_of(agent, &["cat", from], |mut source| {
            io::copy(&mut source, &mut file).map_err(unwritten)
        })?;
    }
    let mode = u32::from_str_radix(kind.trim(), 8).unwrap_or_else(|_| {
        if !agent.is_windows {
            output::warn("the guest has no shell to tell the file's mode, so the copy has 644");
        }
        USUAL_MODE
    });
    (file.set_permissions(permissions(mode)))
        .and_then(|()| file.sync_all())
        .map_err(unwritten)?;
    draft.publish(Folders::new())
}
