//! Bytes, as editors and shells save them, to text that libyaml reads.

use std::fmt::Write;

use encoding_rs::{Encoding, UTF_8};

/// UTF-8, or what a byte order mark names. The error says what is wrong with the encoding.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_damaged) = UTF_8.decode(bytes);
    if text.contains('\0') {
        let causes = "it is UTF-16 without a byte order mark, UTF-32, or not text";
        return Err(format!(
            "the file holds a NUL, so {causes}; save it as UTF-8"
        ));
    }
    if is_damaged && encoding == UTF_8 {
        let valid = &bytes[..Encoding::utf8_valid_up_to(bytes)];
        let line = valid.split(|byte| *byte == b'\n').count();
        return Err(format!("line {line} is not UTF-8; save the file as UTF-8"));
    }
    if is_damaged {
        return Err("the file is damaged UTF-16; save it as UTF-8".into());
    }
    // Files that were joined with `cat` have a byte order mark at the start of each part.
    let text = text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace("\n\u{feff}", "\n");
    let is_json = || serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
    if (text.contains("\\ud") || text.contains("\\uD")) && is_json() {
        return Ok(join_surrogates(&text));
    }
    Ok(text)
}

/// JSON writes an emoji as two `\u` escapes, which libyaml refuses; YAML has `\U` for it.
fn join_surrogates(json: &str) -> String {
    let unit = |escape: &str| u16::from_str_radix(escape.strip_prefix("\\u")?, 16).ok();
    let pair = |text: &str| {
        let units = [unit(text.get(..6)?)?, unit(text.get(6..12)?)?];
        let joined = char::decode_utf16(units).next()?.ok()?;
        (joined.len_utf16() == 2).then_some(joined)
    };
    let mut result = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(start) = rest.find('\\') {
        result.push_str(&rest[..start]);
        rest = &rest[start..];
        if let Some(joined) = pair(rest) {
            let _ = write!(result, "\\U{:08X}", u32::from(joined));
            rest = &rest[12..];
        } else {
            let (escape, after) = rest.split_at(rest.ceil_char_boundary(2));
            result.push_str(escape);
            rest = after;
        }
    }
    result + rest
}
