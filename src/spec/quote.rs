//! How a message shows a value from a spec.

use crate::text::without_credentials;

/// Short, on one line, and without the secret parts of a URL.
pub fn quote(text: &str) -> String {
    let text = without_credentials(text);
    let mut chars = text.chars();
    let mut shown = String::new();
    for c in chars.by_ref().take(120) {
        match c.is_control() {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    format!("`{shown}{}`", chars.next().map_or("", |_| "..."))
}
