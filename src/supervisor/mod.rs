//! Carries out one run, and decides nothing. `event_loop` is the only loop, and `site` does the
//! lifecycle's work on the host beside it.

mod arrival;
mod console;
mod errand;
mod errands;
mod event_loop;
mod examination;
mod launch;
mod preview;
mod run;
mod site;
mod survey;
mod trial;
mod vigil;

pub use event_loop::Supervisor;
pub use examination::examine;
pub use run::{Listeners, Run};
pub use survey::Survey;
