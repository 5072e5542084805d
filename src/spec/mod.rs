//! Text to one bounded tree with positions, then to one validated [`VmSpec`].
//!
//! ```text
//! bytes ─ syntax ─> trees ─ documents ─> manifest or runner_config ─ parts ─> VmSpec
//! ```
//!
//! Each format is a table of `fields`. The `reader` checks a tree against it and collects the
//! problems, and `schema` prints it.

mod documents;
mod fields;
pub mod limits;
mod load;
mod manifest;
mod model;
mod of_host;
mod parts;
mod quantity;
mod quote;
mod reader;
mod runner_config;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;
mod user_net;
mod values;

pub use limits::FILE_BYTES;
pub use load::{Loaded, SpecErrors, Text, load};
pub use model::*;
pub use of_host::*;
pub use quantity::Bytes;
pub use reader::Files;
pub use schema::schema;
#[cfg(test)]
pub use tests::from_text;
pub use user_net::UserNet;
pub use values::*;
