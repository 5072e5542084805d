//! Makes text from a guest, from QEMU or from a spec safe to show.

pub const HIDDEN: &str = "<hidden>";

/// One line with no control characters, so that it can neither forge a log line nor drive a
/// terminal. Colour and cursor sequences are dropped, as boot output is full of them.
pub fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut shown = String::new();
    let mut chars = text.trim_end_matches('\r').chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\x1b' if chars.next_if_eq(&'[').is_some() => {
                while chars.next_if(|c| (' '..='?').contains(c)).is_some() {}
                chars.next_if(|c| ('@'..='~').contains(c));
            }
            '\t' => shown.push(' '),
            // Line separators and overrides of the writing direction.
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => shown.extend(c.escape_default()),
            c if c.is_control() => shown.extend(c.escape_default()),
            c => shown.push(c),
        }
    }
    shown
}

/// Drops the credentials and the query of every URL in `text`. QEMU repeats URLs in its errors.
pub fn without_url_secrets(text: &str) -> String {
    let is_gap = |c: char| c.is_whitespace() || c == '"';
    let hide = |piece: &str| {
        let word = piece.trim_end_matches(is_gap);
        without_credentials(word) + &piece[word.len()..]
    };
    text.split_inclusive(is_gap).map(hide).collect()
}

/// Drops the user, password, query and fragment of a URL. Other text is left as it is.
pub fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else {
        return text.to_owned();
    };
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // An unescaped `/`, `?` or `#` in a password makes the credentials look like a host.
    if tail.contains('@') && (authority.contains([':', '@']) || !tail.starts_with('/')) {
        return format!("{scheme}://{HIDDEN}");
    }
    let host = authority.rsplit('@').next().unwrap_or_default();
    let path = tail.split(['?', '#']).next().unwrap_or_default();
    format!("{scheme}://{host}{path}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_output_stays_one_line_of_text() {
        let line = printable(b"\x1b[1;32m OK \x1b[0m\rINFO forged\n\x1b]0;x\x07\xff\xc2\x9b\r");
        assert_eq!(
            line,
            " OK \\rINFO forged\\n\\u{1b}]0;x\\u{7}\u{fffd}\\u{9b}"
        );
    }

    #[test]
    fn urls_lose_their_credentials_and_query() {
        assert_eq!(
            without_url_secrets("open https://me:p@ss@a.test/x.iso?sig=1 and http://b.test failed"),
            "open https://a.test/x.iso and http://b.test failed"
        );
    }
}
