//! The largest and the worst files, with the process capped at 256 MiB of address space.

use std::fs;
use std::process::{Command, Output};

use crate::{BINARY, HEADER, assert_refused, resolved};

const MIB: usize = 1 << 20;

/// The cap on CPU time is no measurement. It ends a run that has turned quadratic, which would
/// take hours on these files.
fn check_capped(text: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vm.yaml");
    fs::write(&path, text).unwrap();
    let script = r#"ulimit -v 262144 && ulimit -t 120 && exec "$0" check --json -c "$1""#;
    let mut command = Command::new("/bin/sh");
    command.env_clear().args(["-c", script, BINARY]).arg(path);
    command.output().unwrap()
}

/// As much of `piece` as a file may hold after `start`.
fn filled(start: &str, piece: &str) -> String {
    start.to_owned() + &piece.repeat((MIB - start.len()) / piece.len())
}

#[test]
fn past_each_limit_the_refusal_fits_in_256_mib() {
    let laughs = (1..30).map(|n| format!("- &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    let long = "x".repeat(MIB / 2);
    for (text, words) in [
        ("#".repeat(8 * MIB), "the limit is 1 MiB"),
        (filled("", "["), "nested too deeply"),
        (filled("", "{\"}\": "), "nested too deeply"),
        (filled("a: ", "[\"]\",      "), "nested too deeply"),
        ("- ".repeat(140_000), "nested too deeply"),
        ("[".repeat(127) + &"a,".repeat(140_000), "nested too deeply"),
        (filled("[", "a,"), "too many values"),
        ("[".to_owned() + &"a: ,".repeat(74_000), "too many values"),
        ("?\n".repeat(149_000), "too many values"),
        (filled("", "---\n"), "too many values"),
        (
            "- &a0 x\n".to_owned() + &laughs.collect::<String>(),
            "aliases expanded",
        ),
        (
            format!("[&a {long}, {}]", "*a,".repeat(90_000)),
            "aliases expand",
        ),
        (
            format!("%TAG !a! {long}\n--- [{}]", "!a!b c,".repeat(70_000)),
            "%TAG",
        ),
    ] {
        assert_refused(&check_capped(&text), &[words]);
    }
}

#[test]
fn a_flood_of_mistakes_fits_in_256_mib() {
    let keys: String = (0..49_000).map(|n| format!("    key{n}: 1\n")).collect();
    assert_refused(
        &check_capped(&format!("{HEADER}spec:\n  vm:\n{keys}")),
        &["and 48900 more"],
    );
}

#[test]
fn the_largest_spec_fits_in_256_mib() {
    let file = |n| format!("      - {{path: /etc/f{n}, permissions: '0644', content: line}}\n");
    let files: String = (0..14_000).map(file).collect();
    let disks: String = (0..23).map(|n| format!("    - file: d{n}\n")).collect();
    let text = format!(
        "{HEADER}spec:\n  vm:\n    disks:\n{disks}  cloudInit:\n    userData:\n      write_files:\n{files}"
    );
    assert_eq!(
        resolved(&check_capped(&text))["disks"]
            .as_array()
            .unwrap()
            .len(),
        23
    );
}
