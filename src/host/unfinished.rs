//! Guesses from its text whether a file that was written in place has more to come.
//!
//! A writer may close the file between its steps, as `cat a > f; cat b >> f` does, and the first
//! part of a spec is often valid. A wrong guess of "unfinished" only delays the edit.

use std::collections::HashMap;
use std::time::Duration;

/// For what looks cut short. Taking that may pull a CPU, eject a disc or log a user out.
pub(super) const LONG_QUIET: Duration = Duration::from_secs(2);
/// For what has lost nothing, but does not end as it did.
const SHORT_QUIET: Duration = Duration::from_millis(250);

/// How long `new` must stay as it is before it is taken in the place of `old`.
pub(super) fn quiet_needed(old: &[u8], new: &[u8]) -> Duration {
    if old == new {
        return Duration::ZERO;
    }
    let (old_lines, new_lines) = (lines(old), lines(new));
    let (old_end, new_end) = (old_lines.last(), new_lines.last());
    let ends_in_a_value = !new.ends_with(b"\n") && !new.ends_with(b"}");
    let length = |line: Option<&&[u8]>| line.map(|line| line.len());
    // Items look alike, so one that was added further up would hide the loss of the last.
    let old_item = last_item(&old_lines);
    if lacks_a_key(&old_lines, &new_lines)
        || old_item.is_some_and(|item| !new_lines.contains(&item))
        || ends_in_a_value && (old.ends_with(b"\n") || length(new_end) < length(old_end))
    {
        LONG_QUIET
    } else if ends_in_a_value
        || old_end.map(|line| key(line)) != new_end.map(|line| key(line))
        || old_item != last_item(&new_lines)
    {
        SHORT_QUIET
    } else {
        Duration::ZERO
    }
}

/// Without blank lines and comments.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    let all = text.split(|byte| b"\r\n".contains(byte));
    all.filter(|line| !matches!(line.trim_ascii_start(), [] | [b'#', ..]))
        .collect()
}

/// With its indentation. A line without one, such as a password, has the empty key.
fn key(line: &[u8]) -> &[u8] {
    &line[..line.iter().position(|byte| *byte == b':').unwrap_or(0)]
}

fn lacks_a_key(old: &[&[u8]], new: &[&[u8]]) -> bool {
    let mut surplus = HashMap::<_, i64>::new();
    for (lines, change) in [(old, -1), (new, 1)] {
        for line in lines {
            *surplus.entry(key(line)).or_default() += change;
        }
    }
    surplus.values().any(|count| *count < 0)
}

/// The first line of the last item of any list.
fn last_item<'a>(lines: &[&'a [u8]]) -> Option<&'a [u8]> {
    let mut lines = lines.iter().copied();
    lines.rfind(|line| line.trim_ascii_start().starts_with(b"- "))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: &str = "vm:\n  currentCpus: 12\n  disks:\n  - file: a\n  - cdrom:\n      \
                        image: one\nresetCounter: 10\n";

    fn quiet(old: &str, new: &str) -> Duration {
        quiet_needed(old.as_bytes(), new.as_bytes())
    }

    #[test]
    fn every_cut_waits_long_even_if_the_part_before_it_was_edited() {
        for whole in [SPEC, &SPEC.replace("12", "3\n  useTpm: true")] {
            for length in 0..whole.len() {
                assert_eq!(quiet(SPEC, &whole[..length]), LONG_QUIET, "{length}");
            }
        }
    }

    #[test]
    fn a_changed_or_added_value_does_not_wait() {
        for (from, to) in [
            ("12", "1"),
            ("10", "9"),
            ("one", ""),
            ("vm:", "vm:\n  useTpm: true"),
            ("10\n", "10\n# the end\n"),
        ] {
            assert_eq!(quiet(SPEC, &SPEC.replace(from, to)), Duration::ZERO, "{to}");
        }
        assert_eq!(quiet(r#"{"a": 12}"#, r#"{"a": 1}"#), Duration::ZERO);
    }

    #[test]
    fn lists_and_passwords() {
        for (old, new, wanted) in [
            (
                "- file: a\n- file: b\n",
                "- file: c\n- file: a\n",
                LONG_QUIET,
            ),
            ("- file: a\n", "- file: a\n- file: b\n", SHORT_QUIET),
            ("a: 1\n", "a: 1\nb: 2\n", SHORT_QUIET),
            ("secret\n", "new\n", Duration::ZERO),
            ("secret\n", "another", LONG_QUIET),
            ("secret", "new", LONG_QUIET),
            ("secret", "another", SHORT_QUIET),
        ] {
            assert_eq!(quiet(old, new), wanted, "{new}");
        }
    }
}
