//! One field or list item, written or not.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::IntErrorKind::{NegOverflow, PosOverflow};
use std::path::PathBuf;

use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::context::{Context, Scope};
use super::tolerance::Tolerance;
use crate::spec::fields::Kind;
use crate::spec::quote::quote;
use crate::spec::syntax::json::{self, Scalars};
use crate::spec::syntax::{Node, Style, Value};
use crate::spec::{limits, values};

#[derive(Clone)]
pub struct Entry<'a> {
    pub(super) scope: Scope<'a>,
    pub(super) node: Option<&'a Node>,
    pub(super) kind: Kind,
    pub(super) default: Option<&'static str>,
    pub(super) tolerance: Tolerance,
    pub(super) at: usize,
    /// As in `spec.vm.disks[0].file`.
    pub path: String,
}

impl<'a> Entry<'a> {
    pub fn context(&self) -> &'a Context<'a> {
        self.scope.context
    }

    pub(super) fn label(&self, message: impl Display) -> String {
        match self.path.as_str() {
            "" => message.to_string(),
            path => format!("{path}: {message}"),
        }
    }

    /// For a field whose name alone does not tell what a bad value costs.
    pub fn tolerating(&self, tolerance: Tolerance) -> Self {
        Self {
            tolerance,
            ..self.clone()
        }
    }

    /// Those that touch its key, or its first key where it is a map.
    pub fn comments(&self) -> Vec<&'a str> {
        let places = [Some(self.at), self.node.map(|node| node.at)];
        let around = |at| self.scope.sheet.comments_around(at);
        places.into_iter().flatten().flat_map(around).collect()
    }

    pub fn error(&self, message: impl Display) {
        if let Tolerance::Costs(consequence) = self.tolerance {
            return self.warn(format!("{message}; until then, {consequence}"));
        }
        let sheet = self.scope.sheet;
        self.context().error(sheet, self.at, || self.label(message));
    }

    pub fn warn(&self, message: impl Display) {
        let sheet = self.scope.sheet;
        self.context().warn(sheet, self.at, || self.label(message));
    }

    pub fn refuse<T>(&self, message: impl Display) -> Option<T> {
        self.error(message);
        None
    }

    /// Refuses with the `value`, followed by what is wrong with it.
    pub fn refuse_value<T>(&self, value: &str, problem: impl Display) -> Option<T> {
        self.refuse(format!("{} {problem}", quote(value)))
    }

    pub fn accept<T>(&self, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.error(message)).ok()
    }

    /// Reports it if another field already has this `value` as its `what`.
    pub fn claim(&self, what: &str, value: impl Display) {
        let value = value.to_string();
        let key = format!("{what} {value}");
        match self.context().holder(&key) {
            Some(first) => self.error(format!(
                "{what} {} is already used by {first}; each needs its own",
                quote(&value)
            )),
            None => self.context().hold(key, &self.path),
        }
    }

    /// The key is there, if only with nothing after it.
    pub fn is_present(&self) -> bool {
        self.node.is_some()
    }

    pub fn is_written(&self) -> bool {
        self.written().is_some()
    }

    pub fn is_scalar(&self) -> bool {
        self.node.and_then(Node::text).is_some()
    }

    pub(super) fn written(&self) -> Option<&'a Node> {
        let is_line = matches!(self.kind, Kind::Text | Kind::Pattern(_) | Kind::Quantity);
        let is_blank = |node: &Node| node.text().is_some_and(|text| text.trim().is_empty());
        self.node
            .filter(|node| !(node.is_null() || is_line && is_blank(node)))
    }

    pub(super) fn mismatch<T>(&self, expected: &str, node: &Node) -> Option<T> {
        self.refuse(format!("expected {expected}, found {}", node.describe()))
    }

    /// Exactly what is written, or the default.
    pub fn verbatim(&self) -> Option<&'a str> {
        let Some(node) = self.written() else {
            return self.default;
        };
        match &node.value {
            Value::Scalar(scalar) if scalar.style == Style::Binary => {
                self.refuse("`!!binary` is not supported; write it as text")
            }
            Value::Scalar(scalar) => Some(&scalar.text),
            _ => self.mismatch("a single value", node),
        }
    }

    pub fn text(&self) -> Option<&'a str> {
        let text = self.verbatim()?.trim();
        if text.len() > limits::LINE_BYTES {
            let limit = limits::LINE_BYTES;
            return self.refuse(format!("too long: the limit is {limit} bytes"));
        }
        if let Some(control) = text.chars().find(|c| c.is_control()) {
            let control = control.escape_default();
            return self.refuse(format!("holds the control character {control}; remove it"));
        }
        let Kind::Choice(choices) = self.kind else {
            return Some(text);
        };
        let choice = choices.iter().find(|c| c.eq_ignore_ascii_case(text));
        let problem = || format!("is not one of: {}", choices.join(", "));
        choice
            .copied()
            .or_else(|| self.refuse_value(text, problem()))
    }

    /// A [`Kind::Choice`], as the variant that serde knows by that name.
    pub fn variant<T: DeserializeOwned>(&self) -> Option<T> {
        let name: value::StrDeserializer<'_, value::Error> = self.text()?.into_deserializer();
        self.accept(T::deserialize(name).map_err(|error| error.to_string()))
    }

    pub fn string(&self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    pub fn parse<T>(&self, parser: impl FnOnce(&'a str) -> Result<T, String>) -> Option<T> {
        self.accept(parser(self.text()?))
    }

    /// `problem` follows the value in the error, where `parser` gives nothing.
    pub fn convert<T>(
        &self,
        parser: impl FnOnce(&'a str) -> Option<T>,
        problem: &str,
    ) -> Option<T> {
        let text = self.text()?;
        parser(text).or_else(|| self.refuse_value(text, problem))
    }

    pub fn string_if(&self, fits: fn(&str) -> bool, problem: &str) -> Option<String> {
        self.convert(|text| fits(text).then(|| text.to_owned()), problem)
    }

    pub fn flag(&self) -> bool {
        let parser = |text: &str| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            // The Java runner takes numbers too.
            number if self.scope.is_tolerant() => number.parse().ok().map(|n: i64| n != 0),
            _ => None,
        };
        self.convert(parser, "is neither true nor false") == Some(true)
    }

    pub fn int<T: TryFrom<i64>>(&self) -> Option<T> {
        let (from, to) = match self.kind {
            Kind::Int(from, to) => (from, to),
            _ => (i64::MIN, i64::MAX),
        };
        let text = self.text()?;
        let out_of_range = || format!("{} is out of range; use {from} to {to}", quote(text));
        let is_plain = self.node.is_some_and(Node::is_plain);
        let is_octal = |number| {
            let differs = i64::from_str_radix(text, 8).is_ok_and(|octal| octal != number);
            is_plain && text.starts_with('0') && differs
        };
        let number = match text.strip_suffix(".0").unwrap_or(text).parse::<i64>() {
            Ok(number) if is_octal(number) => {
                self.odd_number(text, "is octal to kubectl; drop the leading zero")?
            }
            Ok(number) => number,
            Err(error) if matches!(error.kind(), PosOverflow | NegOverflow) => {
                return self.refuse(out_of_range());
            }
            Err(_) => self.odd_number(text, "is not a whole number")?,
        };
        let instead = match self.tolerance {
            _ if (from..=to).contains(&number) => {
                return T::try_from(number)
                    .ok()
                    .or_else(|| self.refuse(out_of_range()));
            }
            Tolerance::Nearest => Some(number.clamp(from, to)),
            Tolerance::OutOfRange => self.default.and_then(|text| text.parse().ok()),
            _ => return self.refuse(out_of_range()),
        };
        let consequence = instead.map_or("it is ignored".into(), |n| format!("{n} is used"));
        self.warn(format!("{}; until then, {consequence}", out_of_range()));
        instead?.try_into().ok()
    }

    /// The Java runner takes every number of YAML 1.1, and drops a fraction.
    fn odd_number(&self, text: &str, problem: &str) -> Option<i64> {
        let literal =
            json::typed(text).filter(|it| self.scope.is_tolerant() && !it.contains(['e', 'E']));
        let Some(number) = literal.and_then(|it| it.split('.').next()?.parse().ok()) else {
            return self.refuse_value(text, problem);
        };
        self.warn(format!("{} {problem}; read as {number}", quote(text)));
        Some(number)
    }

    /// Absolute.
    pub fn file_path(&self) -> Option<PathBuf> {
        let text = self.text()?;
        let url_starts = ["http:", "https:", "http//", "https//"];
        if values::scheme_of(text).is_some() {
            self.refuse_value(text, "is a URL; this needs a path")
        } else if url_starts.iter().any(|start| text.starts_with(start)) {
            // Taken for a path, its credentials would show.
            self.refuse("looks like a URL, but lacks the `://`")
        } else if text == "~" || text.starts_with("~/") {
            match self.context().home() {
                // The Java runner takes it for a folder of that name.
                _ if self.scope.is_tolerant() => {
                    self.refuse("`~` is not expanded in a runner config; write the full path")
                }
                Some(home) => {
                    let below = text.trim_start_matches('~').trim_start_matches('/');
                    Some(self.context().resolve(home.join(below)))
                }
                None => self.refuse("this user has no home directory for `~`; write the full path"),
            }
        } else {
            Some(self.context().resolve(text))
        }
    }

    /// The content of the file that this names.
    pub fn file_content(&self) -> Option<Vec<u8>> {
        let path = self.file_path()?;
        let content = self.context().read(&path);
        self.accept(content.map_err(|error| format!("cannot read {}: {error}", path.display())))
    }

    pub fn json_text(&self, scalars: Scalars) -> Option<String> {
        let node = self.written()?;
        if !matches!(node.value, Value::Map(_)) {
            return self.mismatch("a map", node);
        }
        let place = |at| Self { at, ..self.clone() };
        json::write(node, scalars)
            .map_err(|error| place(error.at).error(error.message))
            .ok()
    }

    pub fn json<T: DeserializeOwned>(&self, scalars: Scalars) -> Option<T> {
        // serde's own words would quote the value.
        let value = serde_json::from_str(&self.json_text(scalars)?).ok();
        value.or_else(|| self.refuse("holds a value that does not fit here"))
    }

    /// The texts in a map that is someone else's, so that nothing in it is a mistake.
    pub fn texts(&self) -> BTreeMap<String, String> {
        let Some(Value::Map(pairs)) = self.node.map(|node| &node.value) else {
            return BTreeMap::new();
        };
        let text = |node: &'a Node| node.text().or(node.is_null().then_some(""));
        (pairs.iter())
            .filter_map(|pair| Some((pair.key.to_string(), text(&pair.node)?.to_owned())))
            .collect()
    }

    /// The first item of a list that is left out, with every field left out too.
    pub fn item_of_defaults(&self) -> Self {
        let mut item = self.clone();
        if let Kind::List(kind, _) = self.kind {
            item.kind = *kind;
            item.path.push_str("[0]");
        }
        item
    }

    pub fn items(&self) -> Vec<Self> {
        let (Kind::List(kind, most), Some(node)) = (self.kind, self.written()) else {
            return Vec::new();
        };
        let items = match &node.value {
            Value::List(items) => items.as_slice(),
            // Templates write an empty list so.
            Value::Map(pairs) if pairs.is_empty() => &[],
            _ => self
                .mismatch("a list, with `-` before each item", node)
                .unwrap_or_default(),
        };
        if items.len() > most {
            let count = items.len();
            self.error(format!("{count} items are too many: the limit is {most}"));
            return Vec::new();
        }
        let item = |(index, node): (usize, &'a Node)| Self {
            scope: self.scope,
            node: Some(node),
            kind: *kind,
            default: None,
            tolerance: Tolerance::None,
            at: node.at,
            path: format!("{}[{index}]", self.path),
        };
        items.iter().enumerate().map(item).collect()
    }
}
