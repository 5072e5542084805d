//! An alias means the latest anchor of its name. serde_yaml takes another node once a name is used
//! twice, so each anchor gets a name of its own first.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::error::SyntaxError;
use crate::spec::limits;

const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

/// Where a text's first syntax error is.
type FirstError = fn(&str) -> Option<usize>;

/// What may be an anchor or an alias, or only part of a string or a comment.
struct Mark<'t> {
    at: usize,
    is_anchor: bool,
    name: &'t str,
}

/// The new names are as long as the old, so every position stays.
pub fn make_unique(text: &str, first_error: FirstError) -> Result<Cow<'_, str>, SyntaxError> {
    let mut result = Cow::Borrowed(text);
    let mut budget = limits::ANCHOR_SEARCH_BYTES;
    for Range { start, end } in documents(text) {
        let document = &text[start..end];
        let too_many = |at| {
            let message = "too many anchors and aliases share a name; give each anchor its own";
            SyntaxError::over_limit(start + at, message)
        };
        let marks = marks(document);
        let taken: HashSet<_> = marks.iter().map(|mark| mark.name).collect();
        let real = real(document, in_doubt(marks), first_error, &mut budget).map_err(too_many)?;
        let mut latest = HashMap::<&str, String>::new();
        let mut next_number = HashMap::new();
        for Mark {
            at,
            is_anchor,
            name,
        } in real
        {
            if is_anchor {
                let own = match latest.contains_key(name) {
                    true => unused(
                        name.len(),
                        next_number.entry(name.len()).or_default(),
                        &taken,
                    ),
                    false => Some(name.to_owned()),
                };
                latest.insert(name, own.ok_or_else(|| too_many(at))?);
            }
            if let Some(own) = latest.get(name).filter(|own| *own != name) {
                let from = start + at + 1;
                result.to_mut().replace_range(from..from + own.len(), own);
            }
        }
    }
    Ok(result)
}

fn documents(text: &str) -> Vec<Range<usize>> {
    let lines = text.match_indices("\n---").map(|(at, _)| at + 1);
    let starts = lines.filter(|at| text[at + 3..].starts_with([' ', '\t', '\n']));
    let mut start = 0;
    starts
        .chain([text.len()])
        .map(|end| std::mem::replace(&mut start, end)..end)
        .collect()
}

fn marks(text: &str) -> Vec<Mark<'_>> {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    text.match_indices(['&', '*'])
        .map(|(at, sign)| Mark {
            at,
            is_anchor: sign == "&",
            name: text[at + 1..].split(|c| !is_letter(c)).next().unwrap_or(""),
        })
        .filter(|mark| !mark.name.is_empty())
        .collect()
}

/// Those with a name that seems to be defined twice before one of its uses.
fn in_doubt(mut marks: Vec<Mark<'_>>) -> Vec<Mark<'_>> {
    let mut definitions = HashMap::<_, usize>::new();
    let mut names = HashSet::new();
    for mark in &marks {
        let count = definitions.entry(mark.name).or_default();
        *count += usize::from(mark.is_anchor);
        if !mark.is_anchor && *count > 1 {
            names.insert(mark.name);
        }
    }
    marks.retain(|mark| names.contains(mark.name));
    marks
}

/// Only a parser knows which marks are real. `@` may stand wherever `&` and `*` are mere text, and
/// nowhere else, so with `@` in their place the parser stops at each real one in turn.
fn real<'t>(
    text: &str,
    marks: Vec<Mark<'t>>,
    first_error: FirstError,
    budget: &mut usize,
) -> Result<Vec<Mark<'t>>, usize> {
    if marks.is_empty() {
        return Ok(marks);
    }
    let mut masked = text.to_owned();
    for mark in &marks {
        masked.replace_range(mark.at..=mark.at, "@");
    }
    let mut marks = marks.into_iter();
    let mut real = Vec::new();
    while let Some(at) = first_error(&masked)
        && let Some(mark) = marks.find(|mark| mark.at == at)
    {
        *budget = budget.checked_sub(at).ok_or(at)?;
        masked.replace_range(at..=at, &text[at..=at]);
        real.push(mark);
    }
    Ok(real)
}

/// Counts on from `next` through the names of this length.
fn unused(length: usize, next: &mut usize, taken: &HashSet<&str>) -> Option<String> {
    loop {
        let mut rest = *next;
        *next += 1;
        let mut letter = || {
            let digit = rest % LETTERS.len();
            rest /= LETTERS.len();
            char::from(LETTERS[digit])
        };
        let name: String = (0..length).map(|_| letter()).collect();
        if rest > 0 {
            return None;
        }
        if !taken.contains(name.as_str()) {
            return Some(name);
        }
    }
}
