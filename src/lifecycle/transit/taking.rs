//! One try to take the guest in, from a file or from its holder.
//!
//! ```text
//! opening ──> loading ──> (promised) ──> adopting ──> owned
//!    └───────────┴────────────┴─────────────┴───────> refused: this copy never runs
//! ```

use super::chore::{Chore, Reply, Sight, Stream};
use super::lanes::Lanes;
use super::timer::Wait;
use crate::api::Way;
use crate::lifecycle::event::Step;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Stage {
    Opening,
    Loading {
        stream: Progress,
        /// A saved state has matched its checksum.
        is_sound: bool,
    },
    /// The holder has been told, and may give up its own copy at any moment.
    Promised,
    Adopting,
    Owned,
    Refused(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    NotBegun,
    Flowing,
    Whole,
}

#[derive(Clone, Debug)]
pub(super) struct Taking {
    way: Way,
    stage: Stage,
}

impl Taking {
    pub fn begin(way: Way, lanes: &mut Lanes, step: &mut Step) -> Self {
        lanes.begin(Chore::Receive, step);
        if way == Way::Save {
            lanes.begin(Chore::Verify, step);
        }
        Self {
            way,
            stage: Stage::Opening,
        }
    }

    pub fn is_owned(&self) -> bool {
        self.stage == Stage::Owned
    }

    pub fn refusal(&self) -> Option<&str> {
        match &self.stage {
            Stage::Refused(why) => Some(why),
            _ => None,
        }
    }

    /// To leave now could lose the guest.
    pub fn is_bound(&self) -> bool {
        matches!(self.stage, Stage::Promised | Stage::Adopting | Stage::Owned)
    }

    pub fn wait(&self) -> Wait {
        let stream = match self.stage {
            Stage::Loading { stream, .. } => Some(stream),
            _ => None,
        };
        match (&self.stage, self.way, stream) {
            (_, Way::Handover, Some(Progress::NotBegun)) => Wait::new("the holder to send", 60),
            // QEMU does not tell how far it is, and the holder gives up on a stream that stalls.
            (_, Way::Handover, Some(_)) => Wait::new("the guest to arrive", 24 * 3600),
            (Stage::Promised, ..) => Wait::new("the holder to let go", 150),
            (_, Way::Save, Some(_)) => Wait::new("the saved state to load", 120),
            _ => Wait::new("QEMU and the storage", 120),
        }
    }

    pub fn poll(&mut self, lanes: &mut Lanes, step: &mut Step) {
        if matches!(self.stage, Stage::Loading { stream, .. } if stream != Progress::Whole) {
            lanes.begin_if_free(Chore::QueryStream, step);
        }
        if self.way == Way::Handover
            && matches!(self.stage, Stage::Loading { .. } | Stage::Promised)
        {
            lanes.begin_if_free(Chore::Look, step);
        }
    }

    pub fn give_up(&mut self, why: String) {
        if !matches!(self.stage, Stage::Owned | Stage::Refused(_)) {
            self.stage = Stage::Refused(why);
        }
    }

    pub fn replied(
        &mut self,
        chore: &Chore,
        result: Result<Reply, String>,
        lanes: &mut Lanes,
        step: &mut Step,
    ) {
        match (&mut self.stage, chore, result) {
            (Stage::Opening, Chore::Receive, Ok(_)) => {
                self.stage = Stage::Loading {
                    stream: Progress::NotBegun,
                    is_sound: self.way == Way::Handover,
                };
            }
            (Stage::Loading { stream, .. }, _, Ok(Reply::Stream(now))) => {
                *stream = match now {
                    Stream::NotBegun => Progress::NotBegun,
                    Stream::Flowing { .. } => Progress::Flowing,
                    Stream::Whole => Progress::Whole,
                };
            }
            (Stage::Loading { is_sound, .. }, Chore::Verify, Ok(_)) => *is_sound = true,
            (Stage::Promised, _, Ok(Reply::Sight(Sight::Yielded))) => {
                lanes.begin(Chore::Adopt, step);
                self.stage = Stage::Adopting;
            }
            (_, _, Ok(Reply::Sight(Sight::Off(why)))) => self.give_up(why.to_owned()),
            (Stage::Adopting, Chore::Adopt, Ok(_)) => self.stage = Stage::Owned,
            // It explains whatever else has gone wrong.
            (Stage::Refused(why), Chore::Verify, Err(damage)) => *why = damage,
            // The holder may have read the answer all the same.
            (_, Chore::Look | Chore::SayLoaded, Err(_)) | (_, _, Ok(_)) => {}
            (_, _, Err(why)) => self.give_up(why),
        }
        if let Stage::Loading {
            stream: Progress::Whole,
            is_sound: true,
        } = self.stage
        {
            let (chore, stage) = match self.way {
                Way::Save => (Chore::Adopt, Stage::Adopting),
                Way::Handover => (Chore::SayLoaded, Stage::Promised),
            };
            lanes.begin(chore, step);
            self.stage = stage;
        }
    }
}
