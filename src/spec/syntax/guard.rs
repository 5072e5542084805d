//! Refuses text that would hurt before our visitor sees any of it: serde_yaml has libyaml parse
//! a whole document into memory first.

use std::collections::HashSet;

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
    size_and_depth(text, try_start)?;
    redefined_anchors(text)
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

fn is_anchor(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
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
            return Err(SyntaxError::new(at, message));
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

/// After an anchor is defined again, serde_yaml resolves aliases to the wrong node.
fn redefined_anchors(text: &str) -> Result<(), SyntaxError> {
    let name_after = |at: usize| text[at + 1..].split(|c| !is_anchor(c)).next();
    let aliases: HashSet<_> = text
        .match_indices('*')
        .filter_map(|(at, _)| name_after(at))
        .filter(|name| !name.is_empty())
        .collect();
    let mut defined = HashSet::new();
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        if line.starts_with("---") {
            defined = HashSet::new();
        }
        let is_comment = line.trim_start().starts_with('#');
        for (column, _) in line.match_indices(" &").filter(|_| !is_comment) {
            let at = start + column + 1;
            if line[..column].trim_end().ends_with([':', '-'])
                && let Some(name) = name_after(at).filter(|name| aliases.contains(name))
                && !defined.insert(name)
            {
                let message = "this anchor is defined twice; give each its own name";
                return Err(SyntaxError::new(at, message));
            }
        }
        start += line.len();
    }
    Ok(())
}
