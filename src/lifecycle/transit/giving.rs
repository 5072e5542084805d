//! One try to give the guest away, to a file or to a standby.
//!
//! ```text
//! opening ──> (waiting) ──> streaming ──> committing ──> gone, or unclear
//!    │            │             │              │
//!    └────────────┴─> stayed <─ returning <────┘ the record was not written
//! ```

use super::chore::{Chore, Reply, Stream, Word};
use super::lanes::Lanes;
use super::timer::Wait;
use crate::api::Way;
use crate::lifecycle::event::{Action, Step};

pub(super) const NO_STANDBY: Wait = Wait::new("a standby", 5);

#[derive(Clone, Debug)]
enum Stage {
    Opening,
    Waiting {
        has_heard: bool,
    },
    Streaming {
        standby: Option<String>,
        /// QEMU says so.
        is_sent: bool,
        /// The standby has loaded it, or the file has it.
        is_received: bool,
    },
    Committing,
    Returning(String),
    Over(Given),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Given {
    Gone,
    /// The guest is as it was.
    Stayed(String),
    /// The same, but the standby would resume it.
    OnlySaved(String),
    /// Another copy may run, or be resumed.
    Unclear(String),
}

#[derive(Clone, Debug)]
pub(super) struct Giving {
    way: Way,
    is_paused: bool,
    stage: Stage,
}

impl Giving {
    /// With [`Chore::OpenState`] or [`Chore::Offer`] under way, and no other.
    pub fn new(way: Way, is_paused: bool) -> Self {
        Self {
            way,
            is_paused,
            stage: Stage::Opening,
        }
    }

    pub fn outcome(&self) -> Option<&Given> {
        match &self.stage {
            Stage::Over(given) => Some(given),
            _ => None,
        }
    }

    /// Nothing else may start or stop the guest's CPUs.
    pub fn has_the_guest(&self) -> bool {
        !matches!(self.stage, Stage::Opening | Stage::Waiting { .. })
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.stage, Stage::Streaming { is_sent: true, .. })
    }

    /// There is no guest left to take back.
    pub fn qemu_has_ended(&mut self) {
        if let Stage::Returning(why) = &mut self.stage {
            self.stage = Stage::Over(Given::Stayed(std::mem::take(why)));
        }
    }

    pub fn wait(&self) -> Wait {
        match (&self.stage, self.way) {
            (Stage::Waiting { has_heard: false }, _) => NO_STANDBY,
            (Stage::Waiting { .. }, _) => Wait::new("the standby to get ready", 120),
            (Stage::Streaming { is_sent: false, .. }, _) => Wait::new("QEMU to send the guest", 60),
            (Stage::Streaming { .. }, Way::Handover) => Wait::new("the standby to confirm", 20),
            (Stage::Returning(_), _) => Wait::new("QEMU to go on with the guest", 120),
            _ => Wait::new("the storage", 120),
        }
    }

    pub fn poll(&mut self, lanes: &mut Lanes, step: &mut Step) {
        match &self.stage {
            Stage::Waiting { .. } => lanes.begin_if_free(Chore::ReadAnswer, step),
            Stage::Streaming {
                standby, is_sent, ..
            } => {
                if !is_sent {
                    lanes.begin_if_free(Chore::QueryStream, step);
                }
                if standby.is_some() {
                    lanes.begin_if_free(Chore::ReadAnswer, step);
                }
            }
            // Not before the reply to `Send`, which could otherwise come after this.
            Stage::Returning(_) => {
                let is_paused = self.is_paused;
                lanes.begin_if_free(Chore::TakeBack { is_paused }, step);
            }
            Stage::Opening | Stage::Committing | Stage::Over(_) => {}
        }
    }

    /// It is too late once the record is being written.
    pub fn give_up(&mut self, why: &str, lanes: &mut Lanes, step: &mut Step) {
        match self.stage {
            Stage::Opening | Stage::Waiting { .. } => {
                lanes.begin(Chore::Withdraw, step);
                self.stage = Stage::Over(Given::Stayed(why.to_owned()));
            }
            Stage::Streaming { .. } => self.turn_back(why, lanes, step),
            Stage::Committing | Stage::Returning(_) | Stage::Over(_) => {}
        }
    }

    /// The patience of [`Self::wait`] is used up.
    pub fn expire(&mut self, lanes: &mut Lanes, step: &mut Step) {
        let text = self.wait().in_vain();
        match &self.stage {
            Stage::Committing => self.stage = Stage::Over(Given::Unclear(text)),
            Stage::Returning(why) => {
                self.stage = Stage::Over(Given::Stayed(format!("{why}, and {text}")));
            }
            _ => self.give_up(&text, lanes, step),
        }
    }

    fn turn_back(&mut self, why: &str, lanes: &mut Lanes, step: &mut Step) {
        step.act(Action::CutStream);
        lanes.begin(Chore::Withdraw, step);
        self.stage = Stage::Returning(why.to_owned());
        self.poll(lanes, step);
    }

    pub fn replied(
        &mut self,
        chore: &Chore,
        result: Result<Reply, String>,
        lanes: &mut Lanes,
        step: &mut Step,
    ) {
        match (&mut self.stage, chore, result) {
            (_, _, Ok(Reply::Unclear(why))) => self.stage = Stage::Over(Given::Unclear(why)),
            (Stage::Opening, Chore::Offer(_), Ok(_)) => {
                self.stage = Stage::Waiting { has_heard: false };
            }
            (Stage::Opening, Chore::OpenState(_), Ok(_)) => {
                self.send(None, lanes, step);
                lanes.begin(Chore::WriteState, step);
            }
            (_, Chore::ReadAnswer, Ok(Reply::Answer(Some((standby, word))))) => {
                self.heard(standby, word, lanes, step);
            }
            (Stage::Streaming { is_sent, .. }, _, Ok(Reply::Stream(stream))) => {
                *is_sent |= stream == Stream::Whole;
            }
            (Stage::Streaming { is_received, .. }, Chore::WriteState, Ok(_)) => *is_received = true,
            (Stage::Committing, Chore::CommitState | Chore::Yield(_), result) => match result {
                Ok(_) => self.stage = Stage::Over(Given::Gone),
                Err(why) => self.turn_back(&why, lanes, step),
            },
            (Stage::Returning(why), Chore::TakeBack { .. }, Ok(_)) => {
                self.stage = Stage::Over(Given::Stayed(std::mem::take(why)));
            }
            // It knows why QEMU's stream has broken.
            (Stage::Returning(why), Chore::WriteState, Err(cause)) => *why = cause,
            // A file that cannot be read now may be read the next time.
            (_, Chore::ReadAnswer, Err(_)) | (_, _, Ok(_)) => {}
            (_, _, Err(why)) => self.give_up(&why, lanes, step),
        }
        if let Stage::Streaming {
            standby,
            is_sent: true,
            is_received: true,
        } = &self.stage
        {
            lanes.begin(
                standby.clone().map_or(Chore::CommitState, Chore::Yield),
                step,
            );
            self.stage = Stage::Committing;
        }
    }

    fn heard(&mut self, from: String, word: Word, lanes: &mut Lanes, step: &mut Step) {
        match (&mut self.stage, word) {
            // Where locks do not work, several can answer.
            (Stage::Streaming { standby, .. }, _) if standby.as_ref() != Some(&from) => {}
            (Stage::Streaming { is_received, .. }, Word::Loaded) => *is_received = true,
            (Stage::Waiting { has_heard }, Word::Preparing) => *has_heard = true,
            (Stage::Waiting { .. }, Word::Ready(address)) => {
                step.info(format!("sending the guest to the standby at {address}"));
                self.send(Some((from, address)), lanes, step);
            }
            (Stage::Waiting { .. }, Word::OnlySaved(why)) => {
                lanes.begin(Chore::Withdraw, step);
                self.stage = Stage::Over(Given::OnlySaved(why));
            }
            (_, Word::Refused(why)) => self.give_up(
                &format!("the standby cannot take the guest: {why}"),
                lanes,
                step,
            ),
            _ => {}
        }
    }

    fn send(&mut self, standby: Option<(String, String)>, lanes: &mut Lanes, step: &mut Step) {
        let (standby, address) = standby.unzip();
        lanes.begin(Chore::Send(address), step);
        self.stage = Stage::Streaming {
            standby,
            is_sent: false,
            is_received: false,
        };
    }
}
