//! Every decision about a run, as a pure function. It owns every deadline.
//!
//! ```text
//! claim ──> make disks ──> settle ──> launch          `start`
//!                                       │
//!    ┌──────────────────────────────────┘
//! starting ──> running <──> paused                    `vm`
//!    │            │           │
//!    │            └─> stopping <┘     the agent, then the power button, until the deadline
//!    │                   │
//!    └───────────────> ending ──> Finish      SIGTERM, SIGKILL; swtpm after QEMU
//! ```
//!
//! `run` passes each event to one of these two stages. In `vm`, an event only changes what is wanted
//! or what was observed (`inputs`). Each step then compares the two, so a refusal, a timeout or a
//! lost event is made up for by a later step. `transit` has the other ways to start and to end: from
//! and to a saved state, or another runner. `snapshot` copies a guest that stays.

mod children;
mod clock;
mod cpus;
mod crashes;
mod delivery;
mod devices;
mod diagnosis;
mod display;
mod edits;
mod errand;
mod event;
mod execution;
mod guest_agent;
mod health;
mod inputs;
mod login;
mod media;
mod observation;
mod pace;
mod panics;
mod preview;
mod ram;
mod recording;
pub mod remedies;
mod run;
mod snapshot;
mod start;
mod stop;
#[cfg(test)]
mod tests;
mod transit;
mod view;
mod vm;
mod wanted;
mod work;

pub use diagnosis::LastWords;
pub use errand::{Errand, Found};
pub use event::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, CpuSlot, Event, HANDED_OVER,
    Outcome, QemuEvent, SpiceClient,
};
pub use observation::{BusyQueue, Disc, Kept, Sighting};
pub use panics::PanicListener;
pub use preview::Baseline;
pub use run::Lifecycle;
pub use start::FLUSH_PATIENCE;
pub use transit::chore::{Chore, Copies, Reply, Sight, Stream, Word};
pub use vm::Setup;
pub use work::{Done, Incoming, Launch, Occupant, Work, refusal_of_state};
