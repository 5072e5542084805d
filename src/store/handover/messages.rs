//! The holder's offer, and the standby's answer. Neither needs to outlast a crash.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::holder::Holder;
use crate::host::Settings;
use crate::lifecycle::Word;
use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::store::data_dir::unwritable;
use crate::store::marks::Marks;
use crate::store::versioned;
use crate::sys::files::Replacement;

pub const OFFER: &str = "offer.json";
pub const ANSWER: &str = "answer.json";

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// It keeps its name in every format, so that any standby can decline.
    pub id: String,
    pub holder: Holder,
    /// The holder's, from which the standby works out which of its own to name.
    pub addresses: Vec<IpAddr>,
    /// For this one stream.
    pub key: String,
    pub marks: BTreeMap<DeviceId, Marks>,
    /// Those after `--`, which are not part of the machine.
    pub arguments: Vec<String>,
    pub machine: Carried,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub offer: String,
    pub standby: Holder,
    pub word: Word,
    /// It has seen the holder's lock, so its own shows whether it is alive.
    pub shares_locks: bool,
}

fn write(
    settings: &Settings,
    name: &str,
    writer: &str,
    json: io::Result<Vec<u8>>,
) -> Result<(), String> {
    let path = settings.data_dir.join(name);
    let written = json.and_then(|json| Replacement::post(&path, writer, &json));
    written.map_err(|error| unwritable(&path, &error).message)
}

fn read(settings: &Settings, name: &str) -> Result<Option<Vec<u8>>, String> {
    let path = settings.data_dir.join(name);
    versioned::read(&path, settings.account.as_ref())
        .map_err(|why| format!("cannot use {}: {why}", path.display()))
}

impl Offer {
    pub fn post(&self, settings: &Settings) -> Result<(), String> {
        write(
            settings,
            OFFER,
            &self.id,
            versioned::encode_with(&self.machine, self),
        )
    }

    /// Of the one that stands.
    pub fn id(settings: &Settings) -> Result<Option<String>, String> {
        #[derive(Deserialize)]
        struct Header {
            id: String,
        }
        let header = |json: Vec<u8>| serde_json::from_slice::<Header>(&json).ok();
        Ok(read(settings, OFFER)?.and_then(header).map(|it| it.id))
    }

    pub fn read(settings: &Settings) -> Result<Self, String> {
        let json = read(settings, OFFER)?.ok_or("the holder has withdrawn its offer")?;
        versioned::decode_with_machine(&json)
            .map_err(|why| format!("cannot use the holder's offer: {why}"))
    }

    pub fn withdraw(settings: &Settings) {
        let _ = fs::remove_file(settings.data_dir.join(OFFER));
    }
}

impl Answer {
    pub fn post(&self, settings: &Settings) -> Result<(), String> {
        write(settings, ANSWER, &self.standby.id, versioned::encode(self))
    }

    pub fn to(offer: &str, settings: &Settings) -> Result<Option<Self>, String> {
        let answer = read(settings, ANSWER)?
            .as_deref()
            .map(versioned::decode::<Self>);
        Ok(answer.transpose()?.filter(|it| it.offer == offer))
    }

    pub fn remove(settings: &Settings) {
        let _ = fs::remove_file(settings.data_dir.join(ANSWER));
    }
}
