//! The lifecycle against a model of QEMU and a guest, on a clock that the test moves.

mod bus;
mod devices;
mod edits;
mod examples;
mod health;
mod properties;
mod snapshots;
mod start;
mod world;
