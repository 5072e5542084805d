//! A tree as JSON that means the same to a JSON parser and to cloud-init's YAML 1.1 parser.

use std::fmt::Write;

use super::error::SyntaxError;
use super::tree::{Node, Scalar, Style, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Scalars {
    /// As PyYAML types them: `no` is false and `0644` is 420. But `52:54:00:12:34:56` stays
    /// text, as nobody means a number in base 60.
    Typed,
    /// For Kubernetes objects that hold only strings and quantities.
    Text,
}

pub fn write(node: &Node, scalars: Scalars) -> Result<String, SyntaxError> {
    let mut json = String::new();
    write_node(&mut json, node, scalars)?;
    Ok(json)
}

fn write_node(json: &mut String, node: &Node, scalars: Scalars) -> Result<(), SyntaxError> {
    match &node.value {
        Value::Null => json.push_str("null"),
        Value::Scalar(Scalar { text, style }) => match style {
            Style::Binary => {
                let message = "`!!binary` cannot be passed on in a map; write the whole of the \
                               data as one string, or use base64 text with `encoding: b64`";
                return Err(SyntaxError::new(node.at, message));
            }
            Style::Plain if scalars == Scalars::Typed => match typed(text) {
                Some(literal) => json.push_str(&literal),
                None => write_string(json, text),
            },
            _ => write_string(json, text),
        },
        Value::List(items) => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { ", " });
                write_node(json, item, scalars)?;
            }
            json.push(']');
        }
        Value::Map(pairs) => {
            json.push('{');
            for (index, pair) in pairs.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { ", " });
                write_string(json, &pair.key);
                json.push_str(": ");
                write_node(json, &pair.node, scalars)?;
            }
            json.push('}');
        }
    }
    Ok(())
}

/// Escapes more than JSON asks for: YAML refuses or folds the other controls and line breaks.
fn write_string(json: &mut String, text: &str) {
    json.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => json.extend(['\\', c]),
            '\n' => json.push_str("\\n"),
            '\0'..' '
            | '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                let _ = write!(json, "\\u{:04x}", u32::from(c));
            }
            _ => json.push(c),
        }
    }
    json.push('"');
}

/// The JSON of a plain scalar that is not text.
pub fn typed(text: &str) -> Option<String> {
    match text {
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
            Some("true".into())
        }
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            Some("false".into())
        }
        _ => {
            let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
            let sign = if text.starts_with('-') { "-" } else { "" };
            let may_be_float = unsigned == text || !unsigned.starts_with('.');
            let number = integer(unsigned).or_else(|| float(unsigned).filter(|_| may_be_float))?;
            Some(format!("{sign}{number}"))
        }
    }
}

fn integer(text: &str) -> Option<String> {
    let (radix, digits) = match text.as_bytes() {
        [b'0', b'x', ..] => (16, &text[2..]),
        [b'0', b'b', ..] => (2, &text[2..]),
        [b'0', ..] => (8, text),
        [b'1'..=b'9', ..] => (10, text),
        _ => return None,
    };
    let digits = digits.replace('_', "");
    if !digits.chars().all(|c| c.is_digit(radix)) {
        return None;
    }
    match radix {
        10 => Some(digits),
        _ => Some(u128::from_str_radix(&digits, radix).ok()?.to_string()),
    }
}

/// YAML 1.1 wants a point, and a sign on the exponent; JSON wants digits around the point.
fn float(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (whole, fraction) = mantissa.split_once('.')?;
    let all_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let exponent_fits = exponent.is_empty()
        || exponent[1..]
            .strip_prefix(['-', '+'])
            .is_some_and(|digits| !digits.is_empty() && all_digits(digits));
    let first = whole.chars().chain(fraction.chars()).next()?;
    let (whole, fraction) = (whole.replace('_', ""), fraction.replace('_', ""));
    (first.is_ascii_digit() && all_digits(&whole) && all_digits(&fraction) && exponent_fits).then(
        || {
            format!(
                "{:0>1}.{fraction:0>1}{exponent}",
                whole.trim_start_matches('0')
            )
        },
    )
}
