//! What is wrong with a text, and where.

/// Never quotes the text, which may be secret.
#[derive(Debug, PartialEq, Eq)]
pub struct SyntaxError {
    /// A byte offset into the decoded text.
    pub at: usize,
    pub message: String,
    /// The text may well be valid to another parser.
    pub is_over_limit: bool,
}

impl SyntaxError {
    pub fn new(at: usize, message: impl Into<String>) -> Self {
        Self {
            at,
            message: message.into(),
            is_over_limit: false,
        }
    }

    pub fn over_limit(at: usize, message: impl Into<String>) -> Self {
        Self {
            is_over_limit: true,
            ..Self::new(at, message)
        }
    }
}

/// Both count from 1.
pub fn line_and_column(text: &str, at: usize) -> (usize, usize) {
    let before = &text[..text.floor_char_boundary(at)];
    let line = before.rsplit('\n').next().unwrap_or_default();
    (before.matches('\n').count() + 1, line.chars().count() + 1)
}
