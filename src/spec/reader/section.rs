//! A map whose keys have been checked against its [`Shape`].

use super::context::Scope;
use super::entry::Entry;
use super::keys;
use super::tolerance::Tolerance;
use crate::spec::fields::{Field, Kind, Shape, field, join};
use crate::spec::syntax::{Node, Pair, Value};

pub struct Section<'a> {
    /// The map itself.
    pub entry: Entry<'a>,
    shape: &'static Shape,
    pairs: &'a [Pair],
    /// It is not a map, which has been reported; its missing fields are not.
    malformed: bool,
}

impl<'a> Section<'a> {
    pub fn root(scope: Scope<'a>, node: &'a Node) -> Self {
        keys::report_duplicates(scope, node, &mut String::new(), false);
        Self::open(Entry {
            scope,
            node: Some(node),
            kind: Kind::Map(scope.root),
            default: None,
            tolerance: Tolerance::None,
            at: node.at,
            path: String::new(),
        })
    }

    /// A map that is left out reads as an empty one, so its fields give their defaults.
    pub fn open(entry: Entry<'a>) -> Self {
        let shape = match entry.kind {
            Kind::Map(shape) => shape,
            _ => const { &Shape::new(&[]) },
        };
        let node = entry.written();
        let misfit = node.filter(|node| !matches!(node.value, Value::Map(_)));
        if let Some(node) = misfit {
            entry.mismatch::<()>("a map of `key: value`", node);
        }
        let section = Self {
            pairs: node.map(Node::pairs).unwrap_or_default(),
            malformed: misfit.is_some(),
            entry,
            shape,
        };
        if !shape.open {
            keys::report_unknown(&section.entry, shape, section.pairs);
        }
        if section.entry.is_present() && !section.malformed {
            section.report_missing();
        }
        section
    }

    fn report_missing(&self) {
        for field in self.shape.fields().filter(|field| field.required) {
            let entry = self.get(field.name);
            let is_map = matches!(field.kind, Kind::Map(_));
            if !(entry.is_written() || is_map && entry.is_present()) {
                self.entry.error(format!("`{}` is missing", field.name));
            }
        }
    }

    fn field(&self, name: &'static str) -> Field {
        let known = self.shape.fields().find(|field| field.name == name);
        debug_assert!(known.is_some(), "`{name}` is not in the table");
        known.copied().unwrap_or(field(name, Kind::Ignored))
    }

    fn entry_for(&self, field: &Field, pair: Option<&'a Pair>) -> Entry<'a> {
        let at = pair.map_or(self.entry.at, |pair| match pair.node.value {
            Value::Scalar(_) => pair.node.at,
            _ => pair.at,
        });
        Entry {
            scope: self.entry.scope,
            node: pair.map(|pair| &pair.node),
            kind: field.kind,
            default: field.default,
            tolerance: match self.entry.scope.is_tolerant() {
                true => Tolerance::of(field.name),
                false => Tolerance::None,
            },
            at,
            path: join(&self.entry.path, pair.map_or(field.name, |pair| &pair.key)),
        }
    }

    /// Each time that the field is written, in any of its spellings.
    pub fn all(&self, name: &'static str) -> impl Iterator<Item = Entry<'a>> {
        let field = self.field(name);
        let pairs = self.pairs.iter();
        pairs
            .filter(move |pair| field.is_spelled(&pair.key))
            .map(move |pair| self.entry_for(&field, Some(pair)))
    }

    pub fn get(&self, name: &'static str) -> Entry<'a> {
        let is_tolerant = self.entry.scope.is_tolerant();
        let mut written: Vec<_> = self.all(name).filter(Entry::is_written).collect();
        if is_tolerant {
            // The Java runner takes the last, and knows only the first spelling.
            written.reverse();
            written.sort_by_key(|entry| entry.path.rsplit('.').next() != Some(name));
        }
        let mut written = written.into_iter();
        let Some(first) = written.next() else {
            let absent = || self.entry_for(&self.field(name), None);
            return self.all(name).next().unwrap_or_else(absent);
        };
        let text = |entry: &Entry<'a>| entry.node.and_then(Node::text);
        let differs = |other: &Entry<'a>| text(other).is_none() || text(other) != text(&first);
        if let Some(other) = written.find(|other| other.path != first.path && differs(other)) {
            let message = format!("means the same as {}; keep one", first.path);
            match is_tolerant && first.tolerance != Tolerance::None {
                true => other.warn(format!("{message}; this one is ignored")),
                false => other.error(message),
            }
        }
        first
    }

    pub fn section(&self, name: &'static str) -> Self {
        Self::open(self.get(name))
    }

    /// The one of the shape's alternatives that is written.
    pub fn choice(&self) -> Option<(&'static str, Entry<'a>)> {
        let names = self.shape.one_of;
        let mut chosen: Vec<_> = names.iter().map(|name| (*name, self.get(name))).collect();
        if chosen.iter().any(|(_, entry)| entry.is_written()) {
            chosen.retain(|(_, entry)| entry.is_written());
        } else {
            // `- user:` asks for one with all defaults.
            chosen.retain(|(_, entry)| entry.is_present() && matches!(entry.kind, Kind::Map(_)));
        }
        let either = format!("either `{}`", names.join("` or `"));
        match chosen.as_slice() {
            [_] => chosen.pop(),
            [] if self.malformed => None,
            [] => self.entry.refuse(format!("needs {either}")),
            [(first, _), (second, _), ..] => self.entry.refuse(format!(
                "is {either}, but has both `{first}` and `{second}`; give each its own item"
            )),
        }
    }
}
