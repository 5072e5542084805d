//! A YAML document. It has no `Debug`, as any scalar may be a secret.

pub struct Node {
    /// A byte offset into the text: of the node itself where known, else of the key before it.
    pub at: usize,
    pub value: Value,
}

pub enum Value {
    Null,
    Scalar(Scalar),
    List(Vec<Node>),
    /// In the order written. Duplicate keys are kept, for the reader to report.
    Map(Vec<Pair>),
}

/// The text as written. What it means is up to the field, so `007` and `no` can be names.
pub struct Scalar {
    pub text: String,
    pub style: Style,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Unquoted, so YAML may take it for a number or a boolean.
    Plain,
    Text,
    /// Base64 behind a `!!binary` tag.
    Binary,
}

pub struct Pair {
    pub key: String,
    pub at: usize,
    pub node: Node,
}

impl Node {
    pub fn pairs(&self) -> &[Pair] {
        match &self.value {
            Value::Map(pairs) => pairs,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        let pair = self.pairs().iter().find(|pair| pair.key == key)?;
        Some(&pair.node)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(scalar) => Some(&scalar.text),
            _ => None,
        }
    }

    pub fn is_plain(&self) -> bool {
        matches!(&self.value, Value::Scalar(scalar) if scalar.style == Style::Plain)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// What this is, for a message that must not show it.
    pub fn describe(&self) -> &'static str {
        match self.value {
            Value::Null => "nothing",
            Value::Scalar(_) => "a single value",
            Value::List(_) => "a list",
            Value::Map(_) => "a map",
        }
    }
}
