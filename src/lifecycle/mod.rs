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
//! lost event is made up for by a later step.

mod children;
mod clock;
mod cpus;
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
mod preview;
mod ram;
mod recording;
pub mod remedies;
mod run;
mod start;
mod stop;
#[cfg(test)]
mod tests;
mod view;
mod vm;
mod wanted;
mod work;

pub use diagnosis::LastWords;
pub use errand::{Errand, Found};
pub use event::{
    Action, Answer, Call, CallError, Child, ChildEnd, ChildEvent, Event, Outcome, QemuEvent,
    SpiceClient,
};
pub use observation::{BusyQueue, Disc, Kept, Sighting};
pub use preview::Baseline;
pub use run::Lifecycle;
pub use start::FLUSH_PATIENCE;
pub use vm::Setup;
pub use work::{Done, Launch, Occupant, Work};
