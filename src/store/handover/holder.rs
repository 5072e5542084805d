//! The record of who owns the guest. A lock on a network file system proves too little.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::Settings;
use crate::host::node::Node;
use crate::store::data_dir::unwritable;
use crate::store::versioned;
use crate::sys::files::{Replacement, sync_parent};
use crate::text::printable;

pub const FILE: &str = "holder.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// New for each start, and for each try of a standby.
    pub id: String,
    pub node: Node,
}

fn path(settings: &Settings) -> PathBuf {
    settings.data_dir.join(FILE)
}

fn unusable(settings: &Settings, why: &str) -> String {
    format!("cannot use {}: {why}", path(settings).display())
}

fn content(settings: &Settings) -> Result<Option<Vec<u8>>, String> {
    let json = versioned::read(&path(settings), settings.account.as_ref());
    json.map_err(|why| unusable(settings, &why))
}

pub fn read(settings: &Settings) -> Result<Option<Holder>, String> {
    let holder = content(settings)?
        .as_deref()
        .map(versioned::decode)
        .transpose();
    holder.map_err(|why| unusable(settings, &why))
}

/// Says so if the guest may be running on another host, whatever the lock says.
pub fn objection(settings: &Settings) -> Result<Option<String>, String> {
    Ok(content(settings)?.and_then(|json| objection_to(&json, settings)))
}

fn objection_to(json: &[u8], settings: &Settings) -> Option<String> {
    let (id, problem) = match versioned::decode::<Holder>(json) {
        Ok(holder) if holder.node.is(&settings.node()) => return None,
        Ok(holder) => {
            let problem = format!(
                "a runner on host {} has not released {}, so the guest may still be running there",
                holder.node.title(),
                settings.data_dir.display()
            );
            (printable(holder.id.as_bytes()), problem)
        }
        Err(why) => (
            format!("{:08x}", crc32fast::hash(json)),
            unusable(settings, &why),
        ),
    };
    (settings.dead_holder.as_ref() != Some(&id)).then(|| {
        format!(
            "{problem}\n  once you are sure that the guest runs nowhere, start with `vmrunner run \
             --holder-is-dead {id}` and your other options, or set VMRUNNER_HOLDER_IS_DEAD={id}"
        )
    })
}

/// Under the lock. Fails for a holder that is not known to be dead.
pub fn remove_dead(settings: &Settings) -> Result<(), String> {
    let Some(json) = content(settings)? else {
        return Ok(());
    };
    objection_to(&json, settings).map_or(Ok(()), Err)?;
    fs::remove_file(path(settings)).map_err(|error| unwritable(&path(settings), &error).message)
}

impl Holder {
    pub fn new(settings: &Settings) -> Self {
        Self {
            id: versioned::new_id(),
            node: settings.node(),
        }
    }

    fn draft(&self, settings: &Settings) -> io::Result<Replacement> {
        Replacement::write(&path(settings), &self.id, &versioned::encode(self)?)
    }

    /// Where there is no record. Of two hosts that start at once without locks, one fails.
    pub fn record(&self, settings: &Settings) -> Result<(), String> {
        let written = self.draft(settings).and_then(Replacement::publish_new);
        written.map_err(|error| match (error.kind(), objection(settings)) {
            (ErrorKind::AlreadyExists, Ok(Some(other))) => other,
            _ => unwritable(&path(settings), &error).message,
        })
    }

    pub fn is_recorded(&self, settings: &Settings) -> Result<bool, String> {
        read(settings).map(|holder| holder.is_some_and(|it| it.id == self.id))
    }

    /// Before the guest is saved or offered. Returns who has taken it, if another runner has.
    pub fn usurper(&self, settings: &Settings) -> Result<Option<String>, String> {
        let file = path(settings);
        let holder = read(settings)?.ok_or_else(|| {
            format!(
                "{} is gone, so another host may have run the guest",
                file.display()
            )
        })?;
        let host = holder.node.title();
        Ok((holder.id != self.id).then(|| format!("it names a runner on host {host}")))
    }

    /// An error means that the record names this holder still. Otherwise it returns any doubt.
    pub fn yield_to(&self, heir: &Self, settings: &Settings) -> Result<Option<String>, String> {
        let failed = |error| unwritable(&path(settings), &error).message;
        let draft = heir.draft(settings).map_err(failed);
        Ok(match self.is_recorded(settings) {
            Ok(true) => draft?.publish().err().map(failed),
            Ok(false) => Some(format!(
                "{} no longer names this runner",
                path(settings).display()
            )),
            Err(why) => Some(why),
        })
    }

    /// Once no copy of its own can run.
    pub fn release(&self, settings: &Settings) {
        let path = path(settings);
        if self.is_recorded(settings) == Ok(true)
            && let Err(error) = fs::remove_file(&path).and_then(|()| sync_parent(&path))
        {
            tracing::warn!(
                "cannot remove {}: {error}; another host will need --holder-is-dead {}",
                path.display(),
                self.id
            );
        }
    }
}
