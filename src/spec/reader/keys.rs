//! Keys that are unknown, misplaced or written twice.

use std::collections::HashMap;

use super::context::{Scope, UnknownKeys};
use super::entry::Entry;
use super::tolerance;
use crate::spec::fields::{Kind, Shape};
use crate::spec::syntax::{Node, Pair, Value};

/// Keys below these are the user's data, and are never shown.
const PRIVATE: [&str; 4] = ["userData", "metaData", "networkConfig", "ticket"];

/// The leading word alone: with its space forgotten, `ticket:secret` is all one key.
fn word_of(key: &str) -> &str {
    let is_word = |c: char| c.is_alphanumeric() || "_-./$".contains(c);
    let word = key.split(|c| !is_word(c)).next().unwrap_or_default();
    &word[..word.floor_char_boundary(64)]
}

pub fn report_unknown(map: &Entry<'_>, shape: &Shape, pairs: &[Pair]) {
    let scope = map.scope;
    let has_ticket = pairs.iter().any(|pair| pair.key == "ticket");
    let is_known = |pair: &&Pair| shape.fields().any(|field| field.is_spelled(&pair.key));
    for pair in pairs.iter().filter(|pair| !is_known(pair)) {
        let words = || {
            map.label(match has_ticket && pair.node.is_null() {
                // In `{ticket: a,b}`, the rest of the password is a key.
                true => "unknown field without a value; quote a ticket that holds a comma".into(),
                false => describe_unknown(&pair.key, shape, scope.root),
            })
        };
        match scope.unknown_keys {
            UnknownKeys::Refuse => scope.context.error(scope.sheet, pair.at, words),
            UnknownKeys::Warn => scope.context.warn(scope.sheet, pair.at, words),
        }
    }
}

fn describe_unknown(key: &str, shape: &Shape, root: &Shape) -> String {
    let word = word_of(key);
    if key.starts_with(char::is_whitespace) {
        return "a key starts with a special space; indent with plain spaces".into();
    }
    if word != key && shape.fields().any(|field| field.is_spelled(word)) {
        return format!("unknown field `{word}...`; write `{word}: VALUE`, with the space");
    }
    let cut = if word == key { "" } else { "..." };
    format!("unknown field `{word}{cut}`; {}", advice(word, shape, root))
}

fn advice(word: &str, shape: &Shape, root: &Shape) -> String {
    let squeeze = |name: &str| name.replace(['-', '_'], "").to_lowercase();
    let squeezed = squeeze(word);
    let nearest = shape
        .fields()
        .flat_map(|field| field.spellings())
        .map(|name| (strsim::jaro_winkler(&squeezed, &squeeze(name)), name))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let homes: Vec<String> = root
        .walk("")
        .into_iter()
        .filter(|(_, field)| field.is_spelled(word))
        .map(|(home, _)| match home.as_str() {
            "" => "the top level".into(),
            _ => format!("`{home}`"),
        })
        .collect();
    match nearest {
        Some((likeness, name)) if likeness > 0.95 || likeness > 0.82 && homes.is_empty() => {
            format!("did you mean `{name}`?")
        }
        _ if !homes.is_empty() => format!("it belongs under {}", homes.join(" or ")),
        _ => {
            let read = shape.fields().filter(|f| !matches!(f.kind, Kind::Ignored));
            let names: Vec<_> = read.map(|field| field.name).collect();
            format!("the fields here are: {}", names.join(", "))
        }
    }
}

/// `path` leads to `node`, or to the last key before it that may be shown.
pub fn report_duplicates(scope: Scope<'_>, node: &Node, path: &mut String, private: bool) {
    let length = path.len();
    if let Value::List(items) = &node.value {
        for (index, item) in items.iter().enumerate() {
            if !private {
                path.push_str(&format!("[{index}]"));
            }
            report_duplicates(scope, item, path, private);
            path.truncate(length);
        }
    }
    let mut seen = HashMap::new();
    for pair in node.pairs() {
        if !private {
            path.extend([if length == 0 { "" } else { "." }, word_of(&pair.key)]);
        }
        // Old managers wrote `streamingVideo` as a second `ticket`.
        let excused = scope.is_tolerant() && path.ends_with("spice.ticket");
        if let Some(first) = seen.insert(&pair.key, pair.at).filter(|_| !excused) {
            let words = || {
                let line = scope.sheet.line_of(first);
                format!("{path}: duplicate key, also on line {line}; keep one")
            };
            if scope.is_tolerant() && (private || !tolerance::needs_one_value(&pair.key)) {
                let words = || words() + "; the last counts";
                scope.context.warn(scope.sheet, pair.at, words);
            } else {
                scope.context.error(scope.sheet, pair.at, words);
            }
        }
        let private = private || PRIVATE.contains(&pair.key.as_str());
        report_duplicates(scope, &pair.node, path, private);
        path.truncate(length);
    }
}
