//! The manifest's JSON Schema, printed from the table that the loader reads by.

use serde_json::{Map, Value, json};

use super::fields::{Field, Kind, Shape};
use super::manifest;
use super::quantity::{self, Bytes};

/// It describes the usual spelling. The loader also takes `yes`, `"4"` and `UEFI`.
pub fn schema() -> Value {
    let mut schema = of_shape(&manifest::ROOT);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!(manifest::KIND);
    schema["description"] = json!("One virtual machine, as vmrunner runs it.");
    schema["type"] = json!("object");
    schema
}

fn of_shape(shape: &Shape) -> Value {
    let mut properties = Map::new();
    for field in shape.fields() {
        for spelling in field.spellings() {
            properties.insert(spelling.into(), of_field(field, spelling));
        }
    }
    let mut schema = json!({
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": shape.open,
    });
    let required = shape.fields().filter(|field| field.required);
    let required: Vec<_> = required.map(|field| field.name).collect();
    if !required.is_empty() {
        schema["required"] = json!(required);
    }
    if !shape.one_of.is_empty() {
        let alternatives = shape.one_of.iter();
        schema["oneOf"] = alternatives
            .map(|name| json!({"required": [name]}))
            .collect();
    }
    schema
}

fn of_field(field: &Field, spelling: &str) -> Value {
    let mut schema = of_kind(field.kind);
    schema["description"] = match spelling == field.name {
        true => json!(field.description),
        false => json!(format!("Another spelling of {}.", field.name)),
    };
    if let Some(default) = field.default {
        schema["default"] = match field.kind {
            Kind::Bool | Kind::Int(..) => default.parse().unwrap_or_default(),
            _ => json!(default),
        };
    }
    schema
}

fn of_kind(kind: Kind) -> Value {
    // Unquoted, a name or a count of bytes is a number to an editor.
    let text = json!(["string", "number"]);
    match kind {
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Int(i64::MIN, i64::MAX) => json!({"type": "integer"}),
        Kind::Int(from, to) => json!({"type": "integer", "minimum": from, "maximum": to}),
        Kind::Text | Kind::Verbatim => json!({"type": text}),
        Kind::Pattern(pattern) => json!({"type": text, "pattern": pattern}),
        Kind::Quantity => {
            json!({"type": text, "pattern": quantity::PATTERN, "minimum": Bytes::DISK.0})
        }
        Kind::Choice(choices) => json!({"type": "string", "enum": choices}),
        Kind::Map(shape) => of_shape(shape),
        Kind::List(item, most) => {
            json!({"type": ["array", "null"], "items": of_kind(*item), "maxItems": most})
        }
        Kind::Object => json!({"type": ["object", "null"]}),
        Kind::ObjectOrText => json!({"type": ["object", "string", "null"]}),
        Kind::Ignored => json!({}),
    }
}
