//! What the two agents in the guest say. The guest is not trusted: all of it is bounded, and
//! made printable where it will be shown.

use serde_json::Value;

use crate::framing::{Line, Lines};
use crate::text::printable;

/// Never part of UTF-8. It makes the guest agent drop a half-read message, and precedes the
/// agent's reply to `guest-sync-delimited`.
pub const DELIMITER: u8 = 0xff;
const LONGEST_TEXT: usize = 256;
const MOST_ITEMS: usize = 32;

/// Splits the guest agent's output into replies.
pub struct Replies(pub Lines);

impl Replies {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Result<Value, String>> {
        let mut replies = Vec::new();
        for (index, piece) in bytes.split(|byte| *byte == DELIMITER).enumerate() {
            if index > 0 {
                self.0.take_rest();
            }
            replies.extend(
                self.0
                    .push(piece)
                    .into_iter()
                    .filter_map(|line| match line {
                        Line::Whole(line) => parse_reply(&line),
                        Line::Cut(_) => Some(Err("the guest agent's reply is too long".into())),
                    }),
            );
        }
        replies
    }
}

fn parse_reply(line: &[u8]) -> Option<Result<Value, String>> {
    // A tree of many small values takes many times the memory of its text.
    let is_part = |byte: &&u8| matches!(byte, b',' | b'[' | b'{');
    if line.iter().filter(is_part).count() > 16_384 {
        return Some(Err("the guest agent's reply has too many parts".into()));
    }
    let Ok(Value::Object(mut reply)) = serde_json::from_slice(line) else {
        return None;
    };
    match reply.remove("return") {
        Some(value) => Some(Ok(value)),
        None => Some(Err(short(
            reply.get("error")?["desc"]
                .as_str()
                .unwrap_or("unknown error"),
        ))),
    }
}

fn short(text: &str) -> String {
    printable(
        text.as_bytes()
            .get(..LONGEST_TEXT)
            .unwrap_or(text.as_bytes()),
    )
}

/// The text fields of a reply to `guest-get-osinfo`.
pub fn os_info(reply: &Value) -> Value {
    let fields = reply.as_object().into_iter().flatten();
    let texts =
        fields.filter_map(|(key, value)| Some((short(key), Value::from(short(value.as_str()?)))));
    Value::Object(texts.take(MOST_ITEMS).collect())
}

/// The addresses in a reply to `guest-network-get-interfaces` that others could use.
pub fn addresses(reply: &Value) -> Vec<String> {
    let usable = |address: &std::net::IpAddr| match address {
        std::net::IpAddr::V4(address) => !address.is_loopback(),
        std::net::IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    (reply.as_array().into_iter().flatten())
        .flat_map(|interface| interface["ip-addresses"].as_array().into_iter().flatten())
        .filter_map(|entry| entry["ip-address"].as_str()?.parse().ok().filter(usable))
        .map(|address| address.to_string())
        .take(MOST_ITEMS)
        .collect()
}

/// The code and text of a line from the vmop agent.
pub fn vmop_reply(line: &[u8]) -> Option<(u16, String)> {
    let (code, text) = line.split_first_chunk::<3>()?;
    if !code.iter().all(u8::is_ascii_digit) || text.first().is_some_and(u8::is_ascii_digit) {
        return None;
    }
    let code = code
        .iter()
        .fold(0, |code, digit| code * 10 + u16::from(digit - b'0'));
    Some((code, short(String::from_utf8_lossy(text).trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delimiter_ends_half_a_message_and_a_flood() {
        let mut replies = Replies(Lines::new(64));
        assert_eq!(replies.push(b"{\"return\": {\"ha"), []);
        assert_eq!(replies.push(b"\xff{\"return\": 7}\n"), [Ok(7.into())]);
        assert!(matches!(replies.push(&[b'x'; 1000])[..], [Err(_)]));
        assert_eq!(replies.push(&[b'x'; 1000]), []);
        assert_eq!(replies.push(b"\xff{\"return\": 8}\n"), [Ok(8.into())]);
    }

    #[test]
    fn vmop_lines_start_with_three_digits() {
        assert_eq!(
            vmop_reply(b"451 no \x07such user\r"),
            Some((451, "no \\u{7}such user".into()))
        );
        assert_eq!(vmop_reply(b"220"), Some((220, String::new())));
        for line in ["", "22", "2200 x", "+20 x", "hello"] {
            assert_eq!(vmop_reply(line.as_bytes()), None);
        }
    }
}
