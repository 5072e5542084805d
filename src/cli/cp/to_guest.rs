//! Copies from the host to the guest.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::pack::{blame, pack};
use super::paths::{name_of, trouble_at};
use super::{piped, place};
use crate::cli::guest::agent::{Agent, Trouble};
use crate::cli::guest::file::GuestFile;
use crate::cli::guest::script::output_of;
use crate::cli::output;

pub fn copy(agent: &Agent, from: &Path, to: &str) -> Result<(), Trouble> {
    let metadata = fs::metadata(from).map_err(|error| trouble_at(from, error))?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Err(trouble_at(
            from,
            "it is neither a regular file nor a folder",
        ));
    }
    let path = (from.to_str()).ok_or_else(|| trouble_at(from, "its name is not in UTF-8"))?;
    let mode = metadata.is_file().then(|| metadata.mode());
    let place = place::prepare(agent, to, name_of(path), mode)?;
    agent.bequeath(&place.discard);

    let sent = match metadata.is_dir() {
        true => send_folder(agent, from, &place.draft),
        false => send_file(agent, from, &format!("{}/content", place.draft)),
    };
    let publish = |step| {
        let done = output_of(agent, step);
        if let Err(Trouble::Interrupted) = done {
            output::warn("the whole copy has arrived, and the guest goes on putting it in place");
        }
        done.map(drop)
    };
    let published = sent.and_then(|()| place.publish.iter().try_for_each(publish));
    if published.is_err() {
        agent.wind_down();
        let _ = output_of(agent, &place.discard);
    }
    published
}

fn send_folder(agent: &Agent, from: &Path, draft: &str) -> Result<(), Trouble> {
    piped::into(agent, &["tar", "-xpf", "-", "-C", draft], |pipe| {
        let mut pipe = BufWriter::new(pipe);
        pack(from, "content", &mut pipe)?;
        pipe.flush().map_err(|error| blame(from, &error))
    })
}

fn send_file(agent: &Agent, from: &Path, to: &str) -> Result<(), Trouble> {
    let unread = |error| blame(from, &error);
    let mut source = File::open(from).map_err(unread)?;
    if !agent.has_file_calls()? || !GuestFile::can_be_opened(agent)? {
        return piped::into(agent, &["dd", &format!("of={to}")], |mut pipe| {
            io::copy(&mut source, &mut pipe).map(drop).map_err(unread)
        });
    }
    let file = GuestFile::open(agent, to, "wb")?;
    loop {
        agent.may_go_on()?;
        let mut bytes = Vec::with_capacity(agent.portion());
        let mut portion = (&mut source).take(agent.portion() as u64);
        match portion.read_to_end(&mut bytes).map_err(unread)? {
            0 => return file.flush(),
            _ => file.write(bytes)?,
        }
    }
}
