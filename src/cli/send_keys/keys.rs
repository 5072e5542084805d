//! From the names of keys, and from text, to QEMU's key codes.

use qapi::Enum;
use qapi::qmp::QKeyCode;

/// Keys that are pressed in this order, and released in the opposite one.
pub type Chord = Vec<&'static str>;

const ALIASES: &[(&str, &str)] = &[
    ("enter", "ret"),
    ("return", "ret"),
    ("space", "spc"),
    ("escape", "esc"),
    ("del", "delete"),
    ("ins", "insert"),
    ("control", "ctrl"),
    ("altgr", "alt_r"),
    ("win", "meta_l"),
    ("super", "meta_l"),
    ("meta", "meta_l"),
    ("pageup", "pgup"),
    ("pagedown", "pgdn"),
    ("capslock", "caps_lock"),
    ("numlock", "num_lock"),
    ("period", "dot"),
];

/// On a US keyboard: each key, its character, and that with Shift.
const SIGNS: &[(&str, char, char)] = &[
    ("1", '1', '!'),
    ("2", '2', '@'),
    ("3", '3', '#'),
    ("4", '4', '$'),
    ("5", '5', '%'),
    ("6", '6', '^'),
    ("7", '7', '&'),
    ("8", '8', '*'),
    ("9", '9', '('),
    ("0", '0', ')'),
    ("minus", '-', '_'),
    ("equal", '=', '+'),
    ("bracket_left", '[', '{'),
    ("bracket_right", ']', '}'),
    ("backslash", '\\', '|'),
    ("semicolon", ';', ':'),
    ("apostrophe", '\'', '"'),
    ("grave_accent", '`', '~'),
    ("comma", ',', '<'),
    ("dot", '.', '>'),
    ("slash", '/', '?'),
    ("spc", ' ', ' '),
    ("tab", '\t', '\t'),
    ("ret", '\n', '\n'),
];

/// A single character stands for itself, so `A` has Shift; `ctrl-A` does not.
pub fn chord(word: &str) -> Result<Chord, String> {
    let mut characters = word.chars();
    if let (Some(only), None) = (characters.next(), characters.next()) {
        return typing(only);
    }
    let key = |name: &str| key(&name.to_ascii_lowercase()).ok_or_else(|| unknown(name));
    word.split(['-', '+']).map(key).collect()
}

pub fn typing(character: char) -> Result<Chord, String> {
    let with_shift = |key, is_shifted| match is_shifted {
        true => vec!["shift", key],
        false => vec![key],
    };
    let sign = (SIGNS.iter()).find(|(_, plain, shifted)| [*plain, *shifted].contains(&character));
    match (sign, key(&character.to_ascii_lowercase().to_string())) {
        (Some((key, plain, _)), _) => Ok(with_shift(*key, *plain != character)),
        (None, Some(letter)) => Ok(with_shift(letter, character.is_ascii_uppercase())),
        (None, None) => Err(format!(
            "a US keyboard has no key for {character:?}; name the keys that make it in the guest"
        )),
    }
}

fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let own = QKeyCode::NAMES.iter().filter(|name| **name != "unmapped");
    (ALIASES.iter().copied()).chain(own.map(|name| (*name, *name)))
}

fn key(name: &str) -> Option<&'static str> {
    names().find(|(it, _)| *it == name).map(|(_, key)| key)
}

fn unknown(name: &str) -> String {
    let likeness = |other: &str| strsim::jaro(&name.to_ascii_lowercase(), other);
    let nearest = (names().map(|(other, _)| other))
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|other| likeness(other) > 0.8);
    let guess = nearest.map(|other| format!(" (did you mean `{other}`?)"));
    format!(
        "no key is called `{name}`{}; keys are written as in `ret`, `f2` or `ctrl-alt-delete`, \
         and --text types a text",
        guess.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_aliases_and_characters_are_keys() {
        assert_eq!(chord("Ctrl+Alt-Del").unwrap(), ["ctrl", "alt", "delete"]);
        assert_eq!(chord("ctrl-C").unwrap(), ["ctrl", "c"]);
        assert_eq!(chord("C").unwrap(), ["shift", "c"]);
        assert_eq!(chord("-").unwrap(), ["minus"]);
        assert!(chord("entr").unwrap_err().contains("`enter`"));
        for bad in ["", "ctrl-", "unmapped", "ü"] {
            assert!(chord(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn every_printable_character_has_keys_of_its_own_that_qemu_knows() {
        let chords = Vec::from_iter((' '..='~').map(|it| typing(it).unwrap()));
        assert_eq!(std::collections::BTreeSet::from_iter(&chords).len(), 95);
        for key in chords.concat().into_iter().chain(names().map(|it| it.1)) {
            assert!(QKeyCode::from_name(key).is_some(), "{key}");
        }
    }
}
