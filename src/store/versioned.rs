//! Small JSON files that another release may read, each with the version of its format.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::data_dir::read_if_present;
use crate::machine::carried::Carried;
use crate::sys::account::Account;

const FORMAT: u32 = 1;
const ID_LENGTH: usize = 12;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Of a state, a holder or an offer. People type these.
pub fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()[..ID_LENGTH].to_owned()
}

pub fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    encode_as(FORMAT, content)
}

/// For `content` that holds this machine.
pub fn encode_with(machine: &Carried, content: &impl Serialize) -> io::Result<Vec<u8>> {
    encode_as(machine.format(), content)
}

fn encode_as(format: u32, content: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut json = serde_json::to_vec(&Versioned { format, content })?;
    json.push(b'\n');
    Ok(json)
}

/// For one that people read too.
pub fn encode_readably(content: &impl Serialize) -> io::Result<Vec<u8>> {
    let format = FORMAT;
    Ok((serde_json::to_string_pretty(&Versioned { format, content })? + "\n").into())
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    decode_up_to(FORMAT, json)
}

pub fn decode_with_machine<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    decode_up_to(Carried::NEWEST_FORMAT, json)
}

fn decode_up_to<T: DeserializeOwned>(newest: u32, json: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    match serde_json::from_slice(json) {
        Ok(Header { format }) if format > newest => Err(format!(
            "it has format {format}, which is newer than this vmrunner knows; run a newer vmrunner"
        )),
        _ => serde_json::from_slice(json).map_err(|error| format!("it is damaged ({error})")),
    }
}

/// As it is now, even if another host has just changed it. The user of `--run-as` can put files
/// into the data directory, and must not tell the runner what to do.
pub fn read(path: &Path, account: Option<&Account>) -> Result<Option<Vec<u8>>, String> {
    // Opening its folder makes an NFS client ask the server.
    let _ = path.parent().map(std::fs::File::open);
    let content = read_if_present(path).map_err(|error| error.to_string())?;
    let owner = path.symlink_metadata().ok().map(|about| about.uid());
    match account.filter(|account| owner.is_some_and(|uid| account.is(uid))) {
        Some(account) if content.is_some() => Err(format!(
            "it belongs to user `{}` (--run-as), who may not be trusted with it; if it is sound, \
             give it to root",
            account.name
        )),
        _ => Ok(content),
    }
}
