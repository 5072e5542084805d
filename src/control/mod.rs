//! The control socket: the runner's side, and the client's.

pub mod client;
pub mod protocol;
pub mod server;
mod will;
