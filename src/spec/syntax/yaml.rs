//! The only user of serde_yaml.
//!
//! serde_yaml hands a string over as a slice of the source, which gives its position, but it
//! turns `1.10` into a number unless it is asked for a string, and it cannot be asked what comes
//! next. So one visitor reads the text twice: the first pass notes which nodes were turned into
//! something else, and the second asks for those as strings.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, Visitor};

use super::error::SyntaxError;
use super::tree::{Node, Pair, Scalar, Style, Value};
use super::{anchors, guard};
use crate::spec::limits;

/// One tree for each document that is not empty, with aliases and merge keys resolved.
pub fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
    guard::check(text, try_start)?;
    let text = &*anchors::make_unique(text, first_error)?;
    let mut first = Pass::new(text, Vec::new());
    first.run()?;
    let mut documents = Pass::new(text, first.converted).run()?;
    documents.retain(|node| !node.is_null());
    Ok(documents)
}

/// Follows no alias, so it takes no longer than the text is.
fn first_error(document: &str) -> Option<usize> {
    let document = serde_yaml::Deserializer::from_str(document).next()?;
    let error = document.deserialize_ignored_any(de::IgnoredAny).err()?;
    Some(error.location()?.index())
}

/// Bad syntax passes, as the cut may have caused it. serde_yaml reports it only after the visitor
/// has seen all that comes before.
fn try_start(start: &str) -> Result<(), SyntaxError> {
    let mut pass = Pass::new(start, Vec::new());
    match pass.run() {
        Err(error) if pass.refusal.is_some() => Err(error),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Converted {
    No,
    ToNull,
    ToNumberOrBool,
}

struct Pass<'t> {
    text: &'t str,
    /// For each node, in the order of visits.
    converted: Vec<Converted>,
    nodes: usize,
    expanded_bytes: usize,
    /// The first pass does not learn how long a number was, yet each alias parses it anew.
    longest_number: usize,
    depth: usize,
    /// The last position that is known.
    at: usize,
    /// Why the visit ended early, unless for bad syntax.
    refusal: Option<String>,
    is_over_limit: bool,
}

impl<'t> Pass<'t> {
    fn new(text: &'t str, converted: Vec<Converted>) -> Self {
        let digits = text.as_bytes().split(|byte| !byte.is_ascii_digit());
        Self {
            text,
            converted,
            nodes: 0,
            expanded_bytes: 0,
            longest_number: digits.map(<[u8]>::len).max().unwrap_or(0),
            depth: 0,
            at: 0,
            refusal: None,
            is_over_limit: false,
        }
    }

    fn run(&mut self) -> Result<Vec<Node>, SyntaxError> {
        serde_yaml::Deserializer::from_str(self.text)
            .map(|document| {
                let node = (&mut *self).deserialize(document);
                node.map_err(|error| self.explain(&error))
            })
            .collect()
    }

    fn explain(&mut self, error: &serde_yaml::Error) -> SyntaxError {
        let at = error.location().map_or(self.at, |place| place.index());
        let at = self.text.floor_char_boundary(at);
        let words = error.to_string();
        if words.contains("invalid value") || words.contains("invalid type") {
            // serde's own words quote the value.
            let message = "the value does not fit its `!!` tag; remove the tag";
            self.refusal.get_or_insert_with(|| message.into());
        } else if words.contains("repetition limit") {
            self.is_over_limit = true;
            self.refusal.get_or_insert_with(too_many_values);
        }
        let message = if let Some(refusal) = &self.refusal {
            refusal.clone()
        } else if let Some(cause) = unseen_cause(self.text, at) {
            cause.into()
        } else if words.contains("unknown anchor") {
            "this alias has no anchor before it; quote a value that starts with `*`".into()
        } else {
            format!("not valid YAML or JSON: {words}")
        };
        SyntaxError {
            is_over_limit: self.is_over_limit,
            ..SyntaxError::new(at, message)
        }
    }

    fn give_up<T, E: de::Error>(&mut self, limit: String) -> Result<T, E> {
        self.is_over_limit = true;
        self.refuse(limit)
    }

    fn refuse<T, E: de::Error>(&mut self, message: impl Into<String>) -> Result<T, E> {
        self.refusal = Some(message.into());
        Err(E::custom("refused"))
    }

    fn node(&self, value: Value) -> Node {
        Node { at: self.at, value }
    }

    fn spend<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        self.expanded_bytes += bytes;
        if self.expanded_bytes > limits::EXPANDED_BYTES {
            let limit = limits::EXPANDED_BYTES >> 20;
            return self.give_up(format!("aliases expand to more than {limit} MiB of text"));
        }
        Ok(())
    }

    fn note<E: de::Error>(&mut self, converted: Converted) -> Result<Node, E> {
        if converted == Converted::ToNumberOrBool {
            self.spend(self.longest_number)?;
        }
        self.converted[self.nodes - 1] = converted;
        Ok(self.node(Value::Null))
    }

    fn scalar<E: de::Error>(&mut self, text: &str, style: Style) -> Result<Node, E> {
        self.spend(text.len())?;
        let style = match self.converted[self.nodes - 1] {
            Converted::ToNull => return Ok(self.node(Value::Null)),
            Converted::ToNumberOrBool => Style::Plain,
            Converted::No => style,
        };
        let text = text.to_owned();
        Ok(self.node(Value::Scalar(Scalar { text, style })))
    }

    fn descend<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth += 1;
        if self.depth > limits::NESTING {
            let limit = limits::NESTING;
            return self.give_up(format!("nested too deeply: the limit is {limit} levels"));
        }
        Ok(())
    }

    /// serde_yaml drops the standard tags, so they are looked up in the text.
    fn is_tagged_binary(&self, key_end: usize) -> bool {
        let after = self.text.get(key_end..).unwrap_or_default();
        let after = &after[..after.floor_char_boundary(80)];
        let after = after.trim_start_matches(['"', '\'', ':', ' ', '\n']);
        let mut words = after.split_whitespace();
        words.find(|word| !word.starts_with('&')) == Some("!!binary")
    }

    /// Adds what `<<` brings and the map lacks. The first of a list of maps wins, but the
    /// last of several `<<`, as in cloud-init and kubectl.
    fn merge<E: de::Error>(&mut self, pairs: &mut Vec<Pair>, merged: Vec<Node>) -> Result<(), E> {
        let mut known: HashSet<String> = pairs.iter().map(|pair| pair.key.clone()).collect();
        let maps = merged.into_iter().rev().flat_map(|node| match node.value {
            Value::List(maps) => maps,
            _ => vec![node],
        });
        for map in maps {
            match map.value {
                Value::Map(mut more) => {
                    more.retain(|pair| !known.contains(&pair.key));
                    known.extend(more.iter().map(|pair| pair.key.clone()));
                    pairs.append(&mut more);
                }
                Value::Null => {}
                _ => return self.refuse("`<<` takes a map or a list of maps"),
            }
        }
        Ok(())
    }
}

/// The `!!` tag of a value that follows `text` on its line, before or after any anchor.
fn tag_at_end(text: &str) -> Option<&str> {
    let near = &text[text.ceil_char_boundary(text.len().saturating_sub(80))..];
    let line = near
        .strip_suffix(' ')?
        .rsplit(['\n', '[', '{', ','])
        .next()?;
    let word = line.split_whitespace().rfind(|word| !word.starts_with('&'));
    word?.strip_prefix("!!")
}

/// What editors and copying leave behind, and libyaml's words do not name.
fn unseen_cause(text: &str, at: usize) -> Option<&'static str> {
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    // A key that is not followed by a plain space runs on into the next line.
    let previous = text[..start].lines().next_back().unwrap_or_default();
    if line.trim_start_matches(' ').starts_with('\t') {
        Some("a tab is used as indentation; YAML needs spaces")
    } else if line.starts_with("```") {
        Some("this is a Markdown code fence; remove it")
    } else if line.contains('\u{a0}') || previous.contains(":\u{a0}") {
        Some("this line or the one above holds a no-break space; replace it with a plain one")
    } else {
        None
    }
}

fn too_many_values() -> String {
    let limit = limits::VALUES;
    format!("too many values: the limit is {limit}, with aliases expanded")
}

impl<'t> DeserializeSeed<'t> for &mut Pass<'t> {
    type Value = Node;

    fn deserialize<D: Deserializer<'t>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.nodes += 1;
        if self.nodes > limits::VALUES {
            return self.give_up(too_many_values());
        }
        if self.converted.len() < self.nodes {
            self.converted.push(Converted::No);
        }
        match self.converted[self.nodes - 1] {
            Converted::No => deserializer.deserialize_any(self),
            _ => deserializer.deserialize_str(self),
        }
    }
}

macro_rules! note_conversions {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, _: $type) -> Result<Node, E> {
            self.note(Converted::ToNumberOrBool)
        }
    )*};
}

impl<'t> Visitor<'t> for &mut Pass<'t> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("YAML")
    }

    note_conversions!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64)
    );

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.note(Converted::ToNull)
    }

    /// A file without any document.
    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        Ok(self.node(Value::Null))
    }

    /// A string with escapes or several lines.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        self.scalar(text, Style::Text)
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'t str) -> Result<Node, E> {
        let start = text.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        let Some((before, rest)) = self.text.split_at_checked(start) else {
            return self.visit_str(text);
        };
        let after = rest.get(text.len()..).unwrap_or_default();
        let quoted = after.starts_with(['"', '\'']);
        self.at = start.saturating_sub(usize::from(quoted));
        let style = match tag_at_end(before) {
            _ if quoted => Style::Text,
            Some("str") => Style::Text,
            Some("binary") => Style::Binary,
            _ => Style::Plain,
        };
        self.scalar(text, style)
    }

    fn visit_seq<A: SeqAccess<'t>>(self, mut access: A) -> Result<Node, A::Error> {
        self.descend()?;
        let before = self.at;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
        }
        self.depth -= 1;
        Ok(Node {
            at: before,
            value: Value::List(items),
        })
    }

    fn visit_map<A: MapAccess<'t>>(self, mut access: A) -> Result<Node, A::Error> {
        self.descend()?;
        let mut first_key = None;
        let mut pairs = Vec::new();
        let mut merged = Vec::new();
        while let Some(Node { at, value }) = access.next_key_seed(&mut *self)? {
            first_key.get_or_insert(at);
            let (key, style) = match value {
                Value::Scalar(Scalar { text, style }) => (text, style),
                Value::Null => ("null".into(), Style::Plain),
                _ => return self.refuse("a key must be text; is this a template with `{{ }}`?"),
            };
            let mut node = access.next_value_seed(&mut *self)?;
            if let Value::Scalar(scalar) = &mut node.value
                && self.is_tagged_binary(at + key.len() + usize::from(style == Style::Text))
            {
                scalar.style = Style::Binary;
            }
            if key == "<<" && style == Style::Plain {
                merged.push(node);
            } else {
                pairs.push(Pair { key, at, node });
            }
        }
        if !merged.is_empty() {
            self.merge(&mut pairs, merged)?;
        }
        self.depth -= 1;
        Ok(Node {
            at: first_key.unwrap_or(self.at),
            value: Value::Map(pairs),
        })
    }

    fn visit_enum<A: EnumAccess<'t>>(self, _: A) -> Result<Node, A::Error> {
        self.refuse("YAML tags are not supported; quote a value that starts with `!`")
    }
}
