//! What the two paths of `cp` mean.

use std::fmt::Display;
use std::path::Path;

use crate::cli::guest::agent::Trouble;
use crate::text::printable;

/// With the path in the guest.
#[derive(Debug, PartialEq, Eq)]
pub enum Direction<'a> {
    ToGuest(&'a str),
    FromGuest(&'a str),
}

impl<'a> Direction<'a> {
    pub fn of(from: &'a Path, to: &'a Path) -> Result<Self, String> {
        match (in_guest(from)?, in_guest(to)?) {
            (None, Some(to)) => Ok(Self::ToGuest(to)),
            (Some(from), None) => Ok(Self::FromGuest(from)),
            _ => Err(
                "exactly one of the two paths must be in the guest, written with a colon \
                      first, as in `vmrunner cp notes.txt :/tmp`; --name chooses the VM"
                    .into(),
            ),
        }
    }
}

fn in_guest(path: &Path) -> Result<Option<&str>, String> {
    if !path.as_os_str().as_encoded_bytes().starts_with(b":") {
        return Ok(None);
    }
    match path.to_str().and_then(|text| text.strip_prefix(':')) {
        Some(text) if text.starts_with('/') || has_drive(text) => Ok(Some(text)),
        _ => Err(format!(
            "`{}`: a path in the guest must be absolute and in UTF-8, as in `:/root/notes.txt`",
            path.display()
        )),
    }
}

fn has_drive(path: &str) -> bool {
    matches!(path.as_bytes(), [letter, b':', b'/' | b'\\', ..] if letter.is_ascii_alphabetic())
}

/// What a copy is called inside a folder. As with `cp`, that of `src/.` is the folder itself.
pub fn name_of(path: &str) -> &str {
    let is_separator = |c| c == '/' || c == '\\' && has_drive(path);
    match path
        .trim_end_matches(is_separator)
        .rsplit(is_separator)
        .next()
    {
        None | Some("" | "..") => ".",
        Some(name) => name,
    }
}

/// Of the folder that holds a copy until it is whole.
pub fn draft_name() -> String {
    format!(".vmrunner-cp-{}", uuid::Uuid::new_v4().simple())
}

/// The path may come from the guest.
pub fn trouble_at(path: &Path, why: impl Display) -> Trouble {
    Trouble::Failed(printable(format!("{}: {why}", path.display()).as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_path_is_in_the_guest() {
        let of = |from, to| Direction::of(Path::new(from), Path::new(to));
        assert_eq!(of("./:a", ":/b"), Ok(Direction::ToGuest("/b")));
        assert_eq!(of(r":C:\a", "b"), Ok(Direction::FromGuest(r"C:\a")));
        for (from, to) in [("a", "web:/b"), (":/a", ":/b"), ("a", ":b"), (":", "b")] {
            assert!(of(from, to).is_err(), "{from} {to}");
        }
    }

    #[test]
    fn a_name_never_leads_out_of_the_target() {
        let paths = ["a/b//", r"/a\b", r"C:\a\b", "a/.", "/a/..", "/"];
        assert_eq!(paths.map(name_of), ["b", r"a\b", "b", ".", ".", "."]);
    }
}
