//! No secret shows in an error, a warning, `Debug` or the serialized spec.

use super::{from_text, with_spec, with_vm};
use crate::text::without_credentials;

const SECRET: &str = "hunter2";

/// `@@` in `yaml` stands for the secret.
fn assert_hidden(yaml: &str, loads: bool) {
    let result = from_text(&yaml.replace("@@", SECRET));
    assert_eq!(result.is_ok(), loads, "{yaml}\n{result:?}");
    let json = result
        .as_ref()
        .map(|loaded| serde_json::to_string(&loaded.spec));
    let shown = format!("{result:?} {json:?}");
    assert!(!shown.contains(SECRET), "{shown}");
}

#[test]
fn in_a_valid_spec() {
    assert_hidden(
        &with_spec(
            "
        cloudInit: {userData: @@, metaData: {@@: @@}, networkConfig: {a: @@}},
        vm: {display: {spice: {ticket: @@}}, disks: [
            {file: a, source: 'https://@@:@@@h/a?t=@@#@@'}, {cdrom: {image: 'ftp://u:@@@h/a'}}]}",
        ),
        true,
    );
    assert_hidden(
        "/Runner: {vm: {name: a, display: {spice: {password: @@, ticket:@@}}}}",
        true,
    );
}

#[test]
fn in_mistakes() {
    for spice in [
        "ticket:@@",
        "ticket=@@",
        "ticket @@",
        "tiket: @@",
        "ticket: a,@@",
        "ticket: [@@]",
        "ticket: {@@: 1, @@: 2}",
        "ticket: !@@ x",
        "ticket: *@@",
        "ticket: !!int @@",
        "ticket: \"@@\\0\"",
        "ticket: \"@@\\q\"",
        "ticket: '@@",
        "ticket: @@@@@@@@@@@@@@@@@@",
        "ticket: @@, ticket: @@",
    ] {
        assert_hidden(&with_vm(&format!("display: {{spice: {{{spice}}}}}")), false);
    }
    for disk in [
        "file: 'https://u:@@@h/a'",
        "file: a, source: 'ftp://h/a?@@'",
        "file: a, source: 'https://u:@@@/a'",
        "file: a, source: 'https://h/a b?@@'",
        "file: a, size: 'https://h/?@@'",
        "cdrom: 'https://h/?@@'",
        "file: a, source: 'https:/u:@@@h/a'",
    ] {
        assert_hidden(&with_vm(&format!("disks: [{{{disk}}}]")), false);
    }
    for data in [
        "userData: [@@]",
        "userData: {@@: 1, @@: 2}",
        "metaData: @@",
        "userData: {@@: !!int @@}",
        "password: @@",
    ] {
        assert_hidden(
            &with_spec(&format!("vm: {{}}, cloudInit: {{{data}}}")),
            false,
        );
    }
    assert_hidden("@@", false);
}

#[test]
fn a_url_keeps_what_is_not_secret() {
    for (url, shown) in [
        ("https://h:8443/a/b.img", "https://h:8443/a/b.img"),
        ("https://h/a@b", "https://h/a@b"),
        ("https://u:p@h/a?t=1#f", "https://h/a"),
        ("https://u:p@q@h", "https://h"),
        ("https://u:p/q@h/a", "https://<hidden>"),
        ("https://p?q@h/a", "https://<hidden>"),
    ] {
        assert_eq!(without_credentials(url), shown);
    }
}
