//! Reads a tree by a table of fields, and collects every problem with its place.
//!
//! Reading never stops at a bad value: it is reported and gives `None`, and the caller carries on
//! with a stand-in. A spec with any error is thrown away, so a stand-in is used only where
//! `tolerance` makes the error a warning.

mod context;
mod entry;
mod keys;
mod section;
pub mod tolerance;

pub use context::{Context, Files, Scope, Sheet, UnknownKeys};
pub use entry::Entry;
pub use section::Section;
