//! Notices when the spec, or a file that it refers to, changes, and reports it once its writer is
//! done. It has a thread of its own, as those files may lie on storage that hangs.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::bell::{BellWire, Ring};
use super::spec_file::{Reader, Reading};
use super::unfinished::{LONG_QUIET, quiet_needed};
use super::watches::{Change, Watches};
use crate::lifecycle::Event;
use crate::spec::{self, Loaded, SpecErrors};

/// Editors move a file away just before they write it anew.
const GRACE_FOR_MISSING: Duration = Duration::from_millis(500);
/// A writer that has not closed the file after this long is taken to be done. So is one that has
/// written the same over and over.
const GRACE_FOR_WRITER: Duration = Duration::from_secs(10);
/// Some file systems raise no events.
const BETWEEN_REREADS: Duration = Duration::from_secs(60);

pub struct Follower {
    path: PathBuf,
    /// The last that had a name. One that is removed has none, and may be made again.
    working_dir: PathBuf,
    last: Result<Loaded, SpecErrors>,
    /// What `last` was loaded from. While that stays the same, a reread need not parse it.
    readings: Vec<Reading>,
    /// The same of the last valid spec, against which a file looks cut short.
    valid: Vec<Reading>,
    /// What may be unfinished, and when it was first read.
    held: Option<(Vec<Reading>, Instant)>,
    watches: Option<Watches>,
    due: Option<Instant>,
    last_write: Instant,
    /// Since the last read began.
    was_written: bool,
    /// A rename or the bell has said that the files are whole. That does not cover `in_place`.
    is_vouched_for: bool,
    /// The names of the files that were written in place, and are not taken yet.
    in_place: HashSet<OsString>,
    kept_were_touched: bool,
}

impl Follower {
    /// `loaded` is what the VM was started with. Any edit since is reported too.
    pub fn new(path: &Path, loaded: Loaded) -> Self {
        let lacking = |error: &_| {
            tracing::warn!(
                "edits to the spec may take a while, as inotify is not available: {error}"
            );
        };
        Self {
            path: path.to_owned(),
            working_dir: "/".into(),
            last: Ok(loaded),
            readings: Vec::new(),
            valid: Vec::new(),
            held: None,
            watches: Watches::new().inspect_err(lacking).ok(),
            due: Some(Instant::now()),
            last_write: Instant::now(),
            was_written: false,
            is_vouched_for: false,
            in_place: HashSet::new(),
            kept_were_touched: false,
        }
    }

    /// Reports each content that differs from the last, until the bell is closed.
    pub fn follow(mut self, mut bell: BellWire, mut report: impl FnMut(Event)) {
        let mut is_asked = false;
        // A spec from a pipe can be read only once.
        let is_pipe = !self.path.is_file() && self.path.exists();
        let mut reread_at = Instant::now();
        loop {
            if std::mem::take(&mut self.kept_were_touched) {
                report(Event::FilesTouched);
            }
            if self.due.unwrap_or(reread_at) <= Instant::now() {
                (self.due, reread_at) = (None, Instant::now() + BETWEEN_REREADS);
                if let Some(result) = (!is_pipe).then(|| self.reread(Instant::now())).flatten() {
                    report(Event::Spec(Box::new(result)));
                }
                continue;
            }
            if self.due.is_none() && std::mem::take(&mut is_asked) {
                report(Event::Reread);
            }
            let left = self
                .due
                .unwrap_or(reread_at)
                .saturating_duration_since(Instant::now());
            let sources = [bell.descriptor()]
                .into_iter()
                .chain(self.watches.as_ref().map(Watches::descriptor));
            let mut waits: Vec<_> = sources
                .map(|it| PollFd::new(it, PollFlags::POLLIN))
                .collect();
            let _ = ppoll(&mut waits, Some(left.into()), None);
            let has_rung = waits[0].any() == Some(true);
            // First, as the bell vouches for the writes before it.
            self.take_events(Instant::now());
            let Some(rings) = (if has_rung {
                bell.rings()
            } else {
                Some(Vec::new())
            }) else {
                return;
            };
            for ring in rings {
                match ring {
                    Ring::TakeNow => self.ring(),
                    Ring::Reread => {
                        is_asked = true;
                        self.due.get_or_insert_with(Instant::now);
                    }
                    Ring::Keep(files) => self.watches.iter_mut().for_each(|it| it.keep(&files)),
                }
            }
        }
    }

    fn ring(&mut self) {
        self.in_place.clear();
        self.is_vouched_for = true;
        self.due = Some(Instant::now());
    }

    fn reread(&mut self, now: Instant) -> Option<Result<Loaded, SpecErrors>> {
        self.was_written = false;
        let is_vouched_for = std::mem::take(&mut self.is_vouched_for);
        let (result, readings) = self.read();
        let is_invalid = result.as_ref().unwrap_or(&self.last).is_err();
        let is_awaited = |file: &Reading| is_invalid && file.is_missing();
        // A change between the read and a new watch would go unseen.
        if (self.watches.as_mut()).is_some_and(|it| it.watch(&readings, is_awaited)) {
            self.due.get_or_insert(now);
        }
        self.take_events(now);
        // A spec that is cut short can be valid, and mean something else. A writer that has
        // finished by now may still have been at work during the read; another one is due.
        if self.was_written {
            return None;
        }
        let result = result.filter(|result| *result != self.last);
        if result.is_some() && !(is_vouched_for && self.in_place.is_empty()) {
            let until = self.hold(&readings, is_invalid, now);
            if now < until {
                self.due.get_or_insert(until);
                return None;
            }
        }
        self.held = None;
        self.in_place.clear();
        if !is_invalid {
            self.valid.clone_from(&readings);
        }
        self.readings = readings;
        self.last = result?;
        Some(self.last.clone())
    }

    /// Gives no result if the files are as they were for `last`.
    fn read(&mut self) -> (Option<Result<Loaded, SpecErrors>>, Vec<Reading>) {
        let reader = Reader {
            never_wait: true,
            ..Reader::default()
        };
        let known = std::mem::take(&mut self.readings);
        if !known.is_empty() && known.iter().all(|old| reader.finds_again(old)) {
            return (None, known);
        }
        if let Ok(working_dir) = std::env::current_dir() {
            self.working_dir = working_dir;
        }
        let result = spec::load(&self.path, &self.working_dir, &reader);
        (Some(result), reader.readings.into_inner())
    }

    /// Until when these readings may be those of a writer between two steps.
    fn hold(&mut self, readings: &[Reading], is_invalid: bool, now: Instant) -> Instant {
        let quiet_for = |new: &Reading| {
            let old = self.valid.iter().find(|old| old.path == new.path);
            quiet_needed(old.map(Reading::bytes).unwrap_or_default(), new.bytes())
        };
        let quiet = match readings {
            // It has had its grace.
            [spec] if spec.is_missing() => Duration::ZERO,
            _ if is_invalid => LONG_QUIET,
            _ => readings.iter().map(quiet_for).max().unwrap_or_default(),
        };
        self.held.take_if(|(held, _)| held != readings);
        let since = self.held.get_or_insert_with(|| (readings.to_vec(), now)).1;
        (since.max(self.last_write) + quiet).min(since + GRACE_FOR_WRITER)
    }

    fn take_events(&mut self, now: Instant) {
        for change in self
            .watches
            .as_mut()
            .map(Watches::changes)
            .unwrap_or_default()
        {
            let delay = match change {
                Change::Kept => {
                    self.kept_were_touched = true;
                    continue;
                }
                Change::Writing => {
                    (self.was_written, self.last_write) = (true, now);
                    GRACE_FOR_WRITER
                }
                Change::Written(name) => {
                    self.in_place.insert(name);
                    Duration::ZERO
                }
                Change::Replaced(name) => {
                    self.in_place.remove(&name);
                    self.is_vouched_for = true;
                    Duration::ZERO
                }
                // What is gone may be back soon, and what is new may not be written yet.
                Change::CameOrWent if self.due.is_some() => continue,
                Change::CameOrWent => GRACE_FOR_MISSING,
            };
            self.due = Some(now + delay);
        }
    }
}

#[cfg(test)]
mod tests;
