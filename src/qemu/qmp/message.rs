//! One line of QMP. Whatever is not understood is left out rather than taken for an error, as
//! each QEMU has events and fields that the last one lacked.

use serde::Deserialize;
use serde_json::Value;

use crate::text::{printable, without_url_secrets};

#[derive(Debug, PartialEq)]
pub enum Message {
    Greeting {
        version: (u32, u32, u32),
    },
    Reply {
        id: u64,
        result: Result<Value, String>,
    },
    Event {
        name: String,
        data: Value,
    },
}

impl Message {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let Ok(Value::Object(mut message)) = serde_json::from_slice(line) else {
            return None;
        };
        if let Some(greeting) = message.get("QMP") {
            let part =
                |name: &str| u32::deserialize(&greeting["version"]["qemu"][name]).unwrap_or(0);
            return Some(Self::Greeting {
                version: (part("major"), part("minor"), part("micro")),
            });
        }
        if let Some(Value::String(name)) = message.remove("event") {
            return Some(Self::Event {
                name,
                data: message.remove("data").unwrap_or_default(),
            });
        }
        let id = message.get("id")?.as_u64()?;
        let result = match message.remove("return") {
            Some(value) => Ok(value),
            None => {
                let text = message.get("error")?["desc"]
                    .as_str()
                    .unwrap_or("unknown error");
                Err(printable(without_url_secrets(text).as_bytes()))
            }
        };
        Some(Self::Reply { id, result })
    }
}

/// The line as `--trace-qmp` shows it.
pub fn without_secrets(line: &[u8]) -> String {
    let Ok(mut message) = serde_json::from_slice::<Value>(line) else {
        return format!("({} bytes that are not JSON)", line.len());
    };
    hide_secrets(&mut message);
    printable(message.to_string().as_bytes())
}

fn hide_secrets(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            let is_secret_object = fields.get("qom-type").is_some_and(|kind| kind == "secret");
            for (key, value) in fields {
                let names_secret =
                    |text: &str| ["passw", "secret"].iter().any(|word| text.contains(word));
                let secret = match key.as_str() {
                    "data" => is_secret_object,
                    "command-line" => value.as_str().is_some_and(names_secret),
                    key => names_secret(key) || key == "cookie",
                };
                if secret {
                    *value = "<hidden>".into()
                } else {
                    hide_secrets(value)
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(hide_secrets),
        Value::String(text) => *text = without_url_secrets(text),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trace_hides_secrets() {
        for line in [
            r#"{"execute": "set_password", "arguments": {"password": "hunter2"}}"#,
            r#"{"arguments": {"command-line": "set_password spice hunter2"}}"#,
            r#"{"arguments": {"qom-type": "secret", "data": "hunter2"}}"#,
            r#"{"return": [{"file": "https://me:hunter2@a.test/x.iso?key=hunter2"}]}"#,
            r#"{"password": "hunter2""#,
        ] {
            assert!(
                !without_secrets(line.as_bytes()).contains("hunter2"),
                "{line}"
            );
        }
        assert_eq!(
            without_secrets(br#"{"execute": "cont"}"#),
            r#"{"execute":"cont"}"#
        );
    }
}
