//! What the outside sees of a VM: its status, the requests that it takes, and why one may fail.

mod ailment;
pub mod board;
mod device;
mod failure;
mod forward;
mod handle;
mod request;
pub mod snapshot;
pub mod status;

pub use ailment::{Ailment, AilmentKind};
pub use device::{DeviceState, DeviceStatus, LiveChange, Preview};
pub use failure::{Exit, Failure};
pub use forward::{Forward, Protocol};
pub use handle::{Handle, Message, Responder};
pub use request::{Change, Question, Refusal, Usage, Way};
