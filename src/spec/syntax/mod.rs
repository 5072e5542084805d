//! Bytes to bounded trees with positions. Nothing here knows what a spec is.

mod anchors;
mod encoding;
mod error;
mod guard;
pub mod json;
mod tree;
mod yaml;

pub use encoding::decode;
pub use error::line_and_column;
pub use tree::{Node, Pair, Style, Value};
pub use yaml::parse;
