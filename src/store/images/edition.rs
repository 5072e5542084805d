//! What tells the file at a URL from the one that it had before.

use reqwest::header::{CONTENT_LENGTH, DATE, ETAG, HeaderMap, LAST_MODIFIED};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition {
    tag: Option<String>,
    modified: Option<String>,
    length: Option<String>,
}

impl Edition {
    pub fn of(headers: &HeaderMap) -> Self {
        let text = |name| Some(headers.get(name)?.to_str().ok()?.to_owned());
        Self {
            tag: text(ETAG),
            // Within its second, the file may change again and keep its date.
            modified: text(LAST_MODIFIED).filter(|date| Some(date) != text(DATE).as_ref()),
            length: text(CONTENT_LENGTH),
        }
    }

    /// Whether a change would show. A weak tag allows for other bytes.
    pub fn is_telling(&self) -> bool {
        self.modified.is_some() || self.tag.as_ref().is_some_and(|tag| !tag.starts_with("W/"))
    }

    /// Some servers say less in answer to a HEAD.
    pub fn is_comparable(&self, now: &Self) -> bool {
        let known = |it: &Self| [&it.tag, &it.modified, &it.length].map(Option::is_some);
        known(self) == known(now)
    }

    /// Compared for equality, as `If-Modified-Since` would miss a return to an older file.
    pub fn is_still(&self, now: &Self) -> bool {
        self.is_telling() && self == now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edition(lines: &str) -> Edition {
        let pairs = lines.lines().filter_map(|line| line.split_once(": "));
        let headers = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Edition::of(&headers.collect())
    }

    #[test]
    fn only_a_tag_or_a_past_date_vouches_for_a_file() {
        for (headers, vouches) in [
            ("ETag: \"1\"", true),
            ("Last-Modified: Monday\nDate: Tuesday", true),
            ("Last-Modified: Monday\nDate: Monday", false),
            ("ETag: W/\"1\"", false),
            ("Content-Length: 5", false),
        ] {
            let it = edition(headers);
            assert_eq!(it.is_still(&it), vouches, "{headers}");
        }
    }

    #[test]
    fn any_difference_is_another_file() {
        let headers = "ETag: \"1\"\nLast-Modified: 2\nContent-Length: 3";
        for part in ["1", "2", "3"] {
            assert!(!edition(headers).is_still(&edition(&headers.replace(part, "0"))));
        }
    }
}
