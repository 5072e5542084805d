//! Refuses text that would hurt before our visitor sees any of it: serde_yaml has libyaml parse
//! a whole document into memory first.

use super::error::SyntaxError;
use crate::spec::limits;

/// `try_start` parses the start of the text, and fails if that alone passes a limit.
pub fn check(
    text: &str,
    try_start: fn(&str) -> Result<(), SyntaxError>,
) -> Result<(), SyntaxError> {
    // libyaml would skip it, which hides what follows from the checks below. Those that editors
    // write are gone by now.
    forbid_at_line_start(text, "\u{feff}", "a stray byte order mark; remove it")?;
    // libyaml compares each directive with all before it, and copies its prefix into every tag.
    forbid_at_line_start(text, "%TAG", "`%TAG` is not supported; remove it")?;
    size_and_depth(text, try_start)
}

fn forbid_at_line_start(text: &str, needle: &str, message: &str) -> Result<(), SyntaxError> {
    let mut places = text.match_indices(needle).map(|(at, _)| at);
    let found = places.find(|at| text[..*at].chars().next_back().is_none_or(is_break));
    found.map_or(Ok(()), |at| Err(SyntaxError::new(at, message)))
}

fn is_break(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

fn is_space(c: char) -> bool {
    c == ' ' || c == '\t' || is_break(c)
}

/// libyaml spends time on every open bracket for every value, so deep nesting is quadratic.
///
/// Only a parser knows which brackets are open, as `["]", ["]", ...` shows. So this supposes that
/// none is ever closed, and has the text so far parsed each time that this would become costly.
fn size_and_depth(
    text: &str,
    try_start: fn(&str) -> Result<(), SyntaxError>,
) -> Result<(), SyntaxError> {
    let starts_value = |(at, mark): &(usize, &str)| {
        *mark != "-" || text[at + 1..].chars().next().is_none_or(is_space)
    };
    let marks = text.match_indices([',', ':', '?', '-', '[', '{']);
    let (mut brackets, mut cost) = (0, 0);
    for (count, (at, mark)) in marks.filter(starts_value).enumerate() {
        if count == limits::PUNCTUATION {
            let message = format!(
                "too many values: the limit is {count} of the marks `, : ? - [ {{` in one file"
            );
            return Err(SyntaxError::over_limit(at, message));
        }
        brackets += usize::from(matches!(mark, "[" | "{"));
        cost += brackets;
        if cost > limits::UNCHECKED_NESTING_COST {
            try_start(&text[..=at])?;
            (brackets, cost) = (0, 0);
        }
    }
    Ok(())
}
