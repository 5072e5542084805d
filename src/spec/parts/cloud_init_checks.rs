//! What cloud-init would drop, with no more than a line in the guest's log. The data may be secret,
//! so nothing here quotes it.

use std::collections::HashSet;

use crate::spec::syntax::{self, Node, Value};

const JINJA: &str = "## template: jinja";
const CONFIG: &str = "#cloud-config";
const ARCHIVE: &str = "#cloud-config-archive";
/// cloud-init takes the longest that fits, so none is listed after its own start.
const HEADERS: [&str; 8] = [
    JINJA,
    ARCHIVE,
    "#cloud-config-jsonp",
    CONFIG,
    "#cloud-boothook",
    "#include",
    "#part-handler",
    "#!",
];

fn header(text: &str) -> Option<&'static str> {
    let text = text.trim_start();
    let fits = |header: &&str| {
        let start = text.get(..header.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(header))
    };
    HEADERS.into_iter().find(fits)
}

/// To YAML a header is a comment, so a map loses it.
pub fn lost_header(comments: &[&str]) -> Option<String> {
    let mut headers = comments.iter().filter_map(|comment| header(comment));
    let lost = headers.find(|header| *header != CONFIG)?;
    Some(format!(
        "`{lost}` is only a comment here, and cloud-init never sees it; write the data as a \
         string, with `|` after the key"
    ))
}

pub fn user_data(data: &[u8]) -> Option<String> {
    let head = String::from_utf8_lossy(&data[..data.len().min(4096)]).to_lowercase();
    let is_gzip = data.starts_with(&[0x1f, 0x8b]);
    if data.trim_ascii().is_empty() || is_gzip {
        return None;
    }
    if data.starts_with("\u{feff}".as_bytes()) {
        let problem = "starts with a byte order mark, so cloud-init ignores it; save it without";
        return Some(problem.into());
    }
    let Ok(text) = str::from_utf8(data) else {
        return Some(NOT_UTF_8.into());
    };
    let text_from_header = text.trim_start();
    let (first_line, rest) = text_from_header.split_once('\n').unwrap_or((text, ""));
    let problem = match header(text) {
        None if head.contains("mime-version:") => return None,
        None => "cloud-init ignores data that does not start with `#cloud-config` or `#!`",
        // A template's first statement may print the header.
        Some(JINJA) if header(rest).is_none() && !rest.trim_start().starts_with('{') => {
            "cloud-init ignores a template whose second line is not `#cloud-config` or `#!`"
        }
        Some(CONFIG) if header(rest) == Some(JINJA) => {
            "cloud-init renders a template only if `## template: jinja` is the first line"
        }
        Some(CONFIG) if first_line.contains(": ") && rest.trim().is_empty() => {
            "is all on the line of `#cloud-config`, and so a comment; write `|` after the key"
        }
        Some(CONFIG) => return yaml(data, |node| misfit(node, "a map")),
        Some(ARCHIVE) => return yaml(data, |node| misfit(node, "a list")),
        Some(_) => return None,
    };
    Some(problem.into())
}

const NOT_UTF_8: &str = "is not UTF-8, so cloud-init ignores it; save it as UTF-8";

pub fn network_config(data: &[u8]) -> Option<String> {
    let Ok(text) = str::from_utf8(data) else {
        return Some(NOT_UTF_8.into());
    };
    if header(text) == Some(JINJA) {
        return Some("cloud-init renders no template here; write the values out".into());
    }
    yaml(data, |node| {
        let config = node.get("network").unwrap_or(node);
        let value = |key| config.get(key).and_then(Node::text);
        let is_usable =
            matches!(value("version"), Some("1" | "2")) || value("config") == Some("disabled");
        let problem = "cloud-init cannot use it without `version: 1` or `version: 2`";
        misfit(node, "a map").or_else(|| (!is_usable).then(|| problem.into()))
    })
}

fn misfit(node: &Node, expected: &str) -> Option<String> {
    let found = node.describe();
    (found != expected)
        .then(|| format!("holds {found}, so cloud-init ignores it; write {expected}"))
}

fn yaml(data: &[u8], check: impl FnOnce(&Node) -> Option<String>) -> Option<String> {
    let Ok(text) = syntax::decode(data) else {
        return Some(NOT_UTF_8.into());
    };
    let line = |at| syntax::line_and_column(&text, at).0;
    let documents = match syntax::parse(&text) {
        Ok(documents) => documents,
        Err(error) if error.is_over_limit => return None,
        Err(error) => {
            return Some(format!(
                "is not valid YAML at its line {}, so cloud-init ignores all of it",
                line(error.at)
            ));
        }
    };
    match documents.as_slice() {
        [] => None,
        [node] => check(node).or_else(|| {
            Some(format!(
                "the key on its line {} is there twice, and cloud-init drops the first; keep one",
                line(repeated_key(node)?)
            ))
        }),
        _ => Some("holds several YAML documents, so cloud-init ignores it; remove `---`".into()),
    }
}

fn repeated_key(node: &Node) -> Option<usize> {
    if let Value::List(items) = &node.value {
        return items.iter().find_map(repeated_key);
    }
    let mut seen = HashSet::new();
    node.pairs()
        .iter()
        .find_map(|pair| match seen.insert(&pair.key) {
            true => repeated_key(&pair.node),
            false => Some(pair.at),
        })
}
