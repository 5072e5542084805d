//! A guest that outlives its runner: it is saved and resumed, or handed over to a standby.
//!
//! ```text
//! holder (`giving`)                   data directory        standby (`taking`)
//!   describes the machine  ──offer──>                 ──>   builds it, and listens
//!   connects               <──                <──ready──
//!   sends the guest        ═══════ QEMU's stream ═══════>   loads it, into private files
//!   (its copy stands still) <──              <──loaded──
//!   names the standby      ──record──>                ──>   takes the lock, reads the record again
//!   kills its copy, unlocks                                 runs the guest
//! ```
//!
//! Only the holder writes the record, and only after both QEMUs have said that the stream is whole.
//! Until then it may take the guest back; from then on it never does. A save is the same with a
//! file in place of the standby, and a resume takes the state out of the record before the guest
//! runs.
//!
//! `giving` and `taking` know no time, so that their tests can go through every order of events.
//! `departure` and `arrival` hold their timers, and `leaving` and `arriving` join them to the VM.

pub(super) mod arrival;
mod arriving;
pub(super) mod chore;
pub(super) mod departure;
mod giving;
pub(super) mod lanes;
mod leaving;
mod taking;
#[cfg(test)]
mod tests;
pub(super) mod timer;
