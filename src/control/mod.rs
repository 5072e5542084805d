//! The control socket: the runner's side, and the client's.
//!
//! Each connection has a task of its own, so a stalled client holds up nothing but itself.

pub mod client;
pub mod protocol;
pub mod server;
