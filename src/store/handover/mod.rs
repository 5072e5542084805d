//! The files through which a holder and a standby find each other, and agree on who has the guest.
//!
//! Each has one writer, is replaced as a whole, and is polled, as the two may be on different hosts.

pub mod holder;
pub mod messages;
pub mod quarters;
