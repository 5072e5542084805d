//! All that a run has taken of the host for its guest.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::survey::Survey;
use crate::host::Settings;
use crate::lifecycle::Word;
use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::qemu::Connection;
use crate::spec::Loaded;
use crate::store::data_dir::DataDir;
use crate::store::disk_list;
use crate::store::handover::holder::Holder;
use crate::store::handover::messages::{Answer, Offer};
use crate::store::handover::quarters::Quarters;
use crate::store::saved::{self, Draft};
use crate::store::scratch::Scratch;
use crate::sys::backstop::Backstop;
use crate::sys::reaper::Process;

const HELPERS_PATIENCE: Duration = Duration::from_secs(30);

/// Released in this order.
pub(super) struct Claim {
    pub backstop: Option<Backstop>,
    pub qemu: Option<(Process, Arc<Connection>)>,
    /// It is closed once the helpers of the last launch have ended.
    pub helpers: mpsc::Receiver<()>,
    /// The spec as it was when the claim was made.
    pub loaded: Loaded,
    pub survey: Survey,
    /// Each disk that was worked on, with its overlay if it got one.
    pub made: BTreeMap<DeviceId, Option<PathBuf>>,
    /// What the record calls this runner, or would.
    pub holder: Option<Holder>,
    /// For a guest that arrives.
    pub quarters: Option<Quarters>,
    /// Our end of the stream of a save.
    pub stream: Option<UnixStream>,
    pub courtship: Option<Courtship>,
    pub outgoing: Option<Outgoing>,
    /// The data directory is no longer this runner's to write.
    pub has_left: bool,
    pub data_dir: DataDir,
    pub scratch: Option<Scratch>,
}

/// A standby's dealings with one offer.
pub(super) struct Courtship {
    pub offer: String,
    pub standby: Holder,
    /// Where it listens, and what it tells the holder, which is without the port.
    pub address: (std::net::SocketAddr, String),
    /// Locks work on this volume, so the holder's goes with the holder.
    pub has_seen_lock: bool,
    pub is_on_holders_host: bool,
    pub lock_free_since: Option<Instant>,
}

pub(super) enum Outgoing {
    State(Draft, Arc<Carried>),
    Offer {
        id: String,
        /// Who has answered last.
        standby: Option<Holder>,
        _key: Quarters,
    },
}

impl Courtship {
    pub fn say(&self, word: Word, settings: &Settings) -> Result<(), String> {
        let answer = Answer {
            offer: self.offer.clone(),
            standby: self.standby.clone(),
            word,
            shares_locks: self.has_seen_lock,
        };
        answer.post(settings)
    }
}

impl Claim {
    pub fn new(loaded: Loaded, survey: Survey, data_dir: DataDir) -> Self {
        Self {
            backstop: None,
            qemu: None,
            helpers: mpsc::channel().1,
            loaded,
            survey,
            made: BTreeMap::new(),
            holder: None,
            quarters: None,
            stream: None,
            courtship: None,
            outgoing: None,
            has_left: false,
            data_dir,
            scratch: None,
        }
    }

    /// They follow their QEMU. Until then a passt has its ports, which the next one would skip.
    pub fn await_helpers(&self) {
        let _ = self.helpers.recv_timeout(HELPERS_PATIENCE);
    }

    pub fn connection(&self) -> Result<Arc<Connection>, String> {
        let qemu = self.qemu.as_ref().ok_or("QEMU has not been started")?;
        Ok(Arc::clone(&qemu.1))
    }

    pub fn hold(&mut self, settings: &Settings) -> Result<Holder, String> {
        if let Some(holder) = &self.holder {
            return Ok(holder.clone());
        }
        let holder = Holder::new(settings);
        // A write that has failed may have left the record all the same.
        let recorded = holder.record(settings);
        recorded.inspect_err(|_| holder.release(settings))?;
        Ok(self.holder.insert(holder).clone())
    }

    pub fn withdraw(&mut self, settings: &Settings) {
        if let Some(Outgoing::Offer { .. }) = self.outgoing.take() {
            Offer::withdraw(settings);
        }
    }

    /// Once its QEMU has ended.
    pub fn leave(&mut self, why: String, settings: &Settings) {
        self.withdraw(settings);
        if let Some(courtship) = self.courtship.take() {
            let is_awaited = Offer::id(settings) == Ok(Some(courtship.offer.clone()));
            let _ = is_awaited.then(|| courtship.say(Word::Refused(why), settings));
        }
        if let Some(holder) = self.holder.take() {
            holder.release(settings);
        }
        self.data_dir.lock.leave();
    }

    /// Removes the state that the guest has come from, and what killed runners have left.
    pub fn tidy(&mut self, settings: &Settings) {
        let survey = &mut self.survey;
        (survey.used_state.drain(..)).for_each(|file| _ = fs::remove_file(file));
        let (name, uuid) = (survey.spec.name.as_str(), survey.facts.uuid);
        if settings.scratch.is_none() {
            saved::remove_all(&settings.save_dir, name, uuid.unwrap_or_default());
        }
        disk_list::note_start(&survey.spec, settings);
        Offer::withdraw(settings);
        Answer::remove(settings);
        Quarters::remove_abandoned(&settings.data_dir, self.quarters.as_ref());
    }
}
