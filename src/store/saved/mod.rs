//! A saved state: QEMU's stream in one file, and its description in another.
//!
//! It counts only while the data directory's record names it, so files that a crash has left are
//! never resumed, and the next start removes them.

mod layout;
mod reading;
mod writing;

pub use layout::{is_part_of_state, remove_all};
pub use reading::State;
pub use writing::Draft;
