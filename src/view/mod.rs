//! The guest's screen in a browser: noVNC's files, and a WebSocket that leads to QEMU's VNC.
//!
//! `gate` decides who gets what, and does no I/O.

mod gate;
mod server;

pub use server::Server;
