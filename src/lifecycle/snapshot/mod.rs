//! A snapshot of a guest that stays.
//!
//! ```text
//! settling ─> connecting ─> preparing ─> freezing ─> stopping ─> (streaming) ─> fixing
//!                                                                                 │
//!                 over <─ clearing <─ copying <─ releasing <─ reading <───────────┘
//! ```
//!
//! The guest stands still from stopping until releasing. A failure at any stage breaks
//! the sockets to the targets, so that QEMU waits for none, and goes on to releasing and clearing.
//! `shot` is this sequence, `freeze` owes the thaw, and `hosting` joins both to the VM.

pub(super) mod freeze;
mod hosting;
pub(super) mod shot;
