//! Carries out one run, and decides nothing. `event_loop` is the only loop, and `site` does the
//! lifecycle's work on the host beside it.

mod arrival;
mod claim;
mod console;
mod desk;
mod errand;
mod errands;
mod event_loop;
mod examination;
mod guest;
mod helper;
mod launch;
mod preview;
mod run;
mod site;
mod sockets;
mod survey;
mod transit;
mod trial;
mod usb;
mod vigil;
mod words;

pub use event_loop::Supervisor;
pub use examination::examine;
pub use run::{Advertised, Listener, Run};
pub use survey::Survey;
