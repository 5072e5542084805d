//! Small validated values.

use std::fmt;

use serde::{Serialize, Serializer};

use super::quote::quote;
use crate::text::{HIDDEN, without_credentials};

/// Displays in lower case, with colons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Takes colons, dashes, Cisco's dots or no separator, in either case.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let groups: Vec<&str> = text.split([':', '-', '.']).collect();
        let is_even = groups.iter().all(|group| group.len() * groups.len() == 12);
        let digits = groups.concat();
        let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u64::from_str_radix(&digits, 16).ok();
        let shown = quote(text);
        match number.filter(|_| is_even && is_hex).map(u64::to_be_bytes) {
            None => Err(format!("{shown} is not a MAC such as 52:54:00:12:34:56")),
            Some([0, 0, 0, 0, 0, 0, 0, 0]) => Err(format!("{shown} is not a usable MAC")),
            Some([_, _, first, ..]) if first & 1 == 1 => Err(format!(
                "{shown} is a multicast address; the first byte must be even, as in 52:54:00:..."
            )),
            Some([_, _, bytes @ ..]) => Ok(Self(bytes)),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Serialize for Mac {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Safe as one component of a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct VmName(String);

impl VmName {
    /// As for a Kubernetes object; it also fits a file name.
    const LONGEST: usize = 253;

    pub fn parse(text: &str) -> Result<Self, String> {
        let problem = if text.is_empty() {
            "is empty".into()
        } else if text.contains('/') || text == "." || text == ".." {
            "would leave the data directory; use a name without `/`, such as `web-1`".into()
        } else if text.contains(char::is_control) {
            "holds a control character; remove it".into()
        } else if text.len() > Self::LONGEST {
            format!("is too long: the limit is {} bytes", Self::LONGEST)
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(format!("the name {} {problem}", quote(text)))
    }

    /// Lets the rest of a spec be checked after its name was refused.
    pub(super) fn stand_in() -> Self {
        Self("vm".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VmName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Displays and serializes without its credentials and query, which may be secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Url(String);

impl Url {
    /// The scheme is put in lower case, as QEMU knows no other.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let shown = quote(text);
        let scheme = scheme_of(text).ok_or_else(|| format!("{shown} is not a URL"))?;
        let rest = &text[scheme.len() + "://".len()..];
        let scheme = scheme.to_ascii_lowercase();
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        // QEMU's `nbd+unix:///` and the like have no host.
        if !scheme.contains('+') && (authority.is_empty() || authority.ends_with('@')) {
            return Err(format!("{shown} names no host"));
        }
        if rest.contains(char::is_whitespace) {
            return Err(format!("{shown} holds a space; write it as %20"));
        }
        Ok(Self(format!("{scheme}://{rest}")))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_credentials(&self.0))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Url({self})")
    }
}

impl Serialize for Url {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A model name with any properties, which goes to QEMU unescaped.
pub(super) fn qemu_model(text: &str) -> Result<String, String> {
    let model = text.split(',').next().unwrap_or_default();
    let shown = quote(text);
    if !model.starts_with(|c: char| c.is_ascii_alphanumeric()) || !is_word(model) || model == "help"
    {
        Err(format!(
            "{shown} does not start with the name of a QEMU model"
        ))
    } else if text.ends_with(',') {
        // It would escape the comma before the next property.
        Err(format!("{shown} ends in a comma; remove it"))
    } else {
        Ok(text.to_owned())
    }
}

/// Safe in a path and in an option of QEMU's.
pub(super) fn is_word(text: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub(super) fn scheme_of(text: &str) -> Option<&str> {
    let (scheme, _) = text.split_once("://")?;
    let fits = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    (scheme.starts_with(|c: char| c.is_ascii_alphabetic()) && scheme.chars().all(fits))
        .then_some(scheme)
}

/// Never shows its value unless asked with [`Secret::expose`].
#[derive(Clone, PartialEq, Eq)]
pub struct Secret<T = String>(T);

impl<T> Secret<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }

    pub fn expose(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

impl<T> Serialize for Secret<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        hide(self, serializer)
    }
}

pub(super) fn hide<T, S: Serializer>(_: &T, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(HIDDEN)
}
