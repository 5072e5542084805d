//! Writes YAML that means the same in versions 1.1 and 1.2.
//!
//! kubectl reads 1.1, where `yes`, `0644` and `52:54:00:12:34:56` are not text. serde_yaml
//! writes 1.2 and leaves them unquoted.

use serde_json::Value;

/// These come first, in this order, as people expect them to. Other keys follow by alphabet.
const LEADING_KEYS: [&str; 4] = ["apiVersion", "kind", "metadata", "name"];
const WORDS_WITH_MEANING: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

pub fn document(value: &Value) -> String {
    lines(value).into_iter().map(|line| line + "\n").collect()
}

fn lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) if !map.is_empty() => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|(key, _)| {
                let rank = LEADING_KEYS.iter().position(|leading| leading == key);
                rank.unwrap_or(LEADING_KEYS.len())
            });
            let entry = |(key, value): (&String, _)| entry(&scalar(key), value);
            entries.into_iter().flat_map(entry).collect()
        }
        Value::Array(items) if !items.is_empty() => items.iter().flat_map(item).collect(),
        Value::String(text) => vec![scalar(text)],
        other => vec![other.to_string()],
    }
}

fn entry(key: &str, value: &Value) -> Vec<String> {
    let (head, indent, body) = match value {
        Value::String(text) if fits_a_block(text) => {
            (": |", "  ", text.lines().map(String::from).collect())
        }
        Value::Object(map) if !map.is_empty() => (":", "  ", lines(value)),
        Value::Array(items) if !items.is_empty() => (":", "", lines(value)),
        _ => return vec![format!("{key}: {}", lines(value).concat())],
    };
    let body = body.into_iter().map(|line| format!("{indent}{line}"));
    [format!("{key}{head}")].into_iter().chain(body).collect()
}

fn item(value: &Value) -> Vec<String> {
    let lead = |(index, line)| format!("{} {line}", if index == 0 { '-' } else { ' ' });
    lines(value).into_iter().enumerate().map(lead).collect()
}

fn fits_a_block(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_graphic())
        && text.ends_with('\n')
        && text.split_terminator('\n').all(|line| {
            line.ends_with(|c: char| c.is_ascii_graphic()) && line.chars().all(is_printable)
        })
}

fn is_printable(c: char) -> bool {
    c == ' ' || c.is_ascii_graphic()
}

fn scalar(text: &str) -> String {
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        && !WORDS_WITH_MEANING.contains(&text.to_ascii_lowercase().as_str());
    if plain {
        return text.into();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        c if is_printable(c) => c.into(),
        c if c <= '\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        c => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn quotes_what_yaml_1_1_would_not_read_as_text() {
        for text in [
            "52:54:00:12:34:56",
            "yes",
            "No",
            "y",
            "0644",
            "1e3",
            "~",
            "",
            "<<",
            ".inf",
        ] {
            assert_eq!(scalar(text), format!("\"{text}\""));
        }
    }

    proptest! {
        #[test]
        fn any_text_reads_back(key in "(?s).{0,20}", text in "(?s).{0,20}|([a #:-]{0,4}\n){1,4}") {
            let value = json!({key: [[text], {"a": text, "b": {}}, [], 1, null], "text": text});
            let read: Value = serde_yaml::from_str(&document(&value)).unwrap();
            prop_assert_eq!(read, value);
        }
    }
}
