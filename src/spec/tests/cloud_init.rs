//! What the guest's cloud-init is handed.

use serde_json::json;

use super::{HEADER, assert_refused, assert_warned, from_text, spec_of, with_files, with_spec};
use crate::spec::CloudInit;

fn manifest(fields: &str) -> String {
    with_spec(&format!("vm: {{}}, cloudInit: {{{fields}}}"))
}

fn seed(fields: &str) -> CloudInit {
    spec_of(&manifest(fields)).cloud_init.unwrap()
}

fn user_data(fields: &str) -> String {
    String::from_utf8(seed(fields).user_data.expose().clone()).unwrap()
}

#[test]
fn the_guest_reads_the_values_that_the_user_wrote() {
    for (written, json) in [
        ("52:54:00:12:34:56", "\"52:54:00:12:34:56\""),
        ("no", "false"),
        ("On", "true"),
        ("'no'", "\"no\""),
        ("!!str no", "\"no\""),
        ("n", "\"n\""),
        ("\"0644\"", "\"0644\""),
        ("0644", "420"),
        ("0", "0"),
        ("089", "\"089\""),
        ("0o644", "\"0o644\""),
        ("-0x1F", "-31"),
        ("1_000", "1000"),
        (
            "123456789012345678901234567890",
            "123456789012345678901234567890",
        ),
        ("1.10", "1.10"),
        ("'1.10'", "\"1.10\""),
        (".5", "0.5"),
        ("01.", "1.0"),
        ("1.0e+21", "1.0e+21"),
        ("1e3", "\"1e3\""),
        ("10.0.2.15", "\"10.0.2.15\""),
        ("2030-01-31", "\"2030-01-31\""),
        ("~", "null"),
        ("''", "\"\""),
        (
            r#""\"\\\n\t\x7f\N\Lü""#,
            r#""\"\\\n\u0009\u007f\u0085\u2028ü""#,
        ),
        ("{z: [1, {}], a: []}", r#"{"z": [1, {}], "a": []}"#),
    ] {
        let expected = format!("#cloud-config\n{{\"k\": {json}}}\n");
        assert_eq!(user_data(&format!("userData: {{k: {written} }}")), expected);
    }
}

#[test]
fn defaults_depend_on_the_name_alone() {
    let seed = seed("");
    assert_eq!(json!(seed.meta_data), json!({"local-hostname": "web"}));
    assert_eq!(seed.user_data.expose(), b"#cloud-config\n{}\n");
    assert_eq!(seed.network_config, None);
}

#[test]
fn maps_become_json() {
    let seed =
        seed("metaData: {local-hostname: other, instance-id: i}, networkConfig: {version: 2}");
    assert_eq!(
        json!(seed.meta_data),
        json!({"local-hostname": "other", "instance-id": "i"})
    );
    assert_eq!(seed.network_config.unwrap().expose(), b"{\"version\": 2}\n");
}

#[test]
fn strings_and_files_are_passed_on_byte_for_byte() {
    assert_eq!(
        user_data(r##"userData: "#!/bin/sh\r\n\ttrue  ""##),
        "#!/bin/sh\r\n\ttrue  "
    );
    let gzip = b"\x1f\x8b\0\xff\r\n";
    let yaml = manifest("userDataFile: u, networkConfigFile: n, metaDataFile: m");
    let files: [(&str, &[u8]); 3] = [("u", gzip), ("n", b"version: 2 "), ("m", b"a: 'no'")];
    let loaded = with_files(yaml.as_bytes(), &files).unwrap();
    assert_warned(&loaded, &[]);
    let seed = loaded.spec.cloud_init.unwrap();
    assert_eq!(seed.user_data.expose(), gzip);
    assert_eq!(seed.network_config.unwrap().expose(), b"version: 2 ");
    assert_eq!(
        json!(seed.meta_data),
        json!({"local-hostname": "web", "a": "no"})
    );
}

#[test]
fn data_that_cloud_init_would_ignore_gets_a_warning() {
    let loaded = from_text(&manifest("userData: 'packages: [vim]'")).unwrap();
    assert_warned(&loaded, &["#cloud-config"]);
}

fn warnings_for(field: &str, data: &[u8]) -> Vec<String> {
    let yaml = manifest(&format!("{field}: data"));
    let warnings = with_files(yaml.as_bytes(), &[("data", data)])
        .unwrap()
        .warnings;
    assert!(!warnings.concat().contains("hunter2"), "{warnings:?}");
    warnings
}

#[test]
fn what_the_guest_would_drop_is_named_without_its_content() {
    let user_data: &[(&[u8], &str)] = &[
        (
            b"#cloud-config\na: 1\nhunter2: b: c\n",
            "not valid YAML at its line 3",
        ),
        (
            b"#cloud-config\r\na: !hunter2 x\r\n",
            "not valid YAML at its line 2",
        ),
        (b"#cloud-config\npassword: *hunter2\n", "not valid YAML"),
        (b"#cloud-config\npassword:hunter2\n", "holds a single value"),
        (
            b"#cloud-config\nhunter2: 1\nhunter2: 2\n",
            "line 3 is there twice",
        ),
        (
            b"#cloud-config\na: 1\n---\nb: 2\n",
            "several YAML documents",
        ),
        (b"#cloud-config password: hunter2\n", "so a comment"),
        (b"#cloud-config\n## template: jinja\na: 1", "the first line"),
        (b"#cloud-config-archive\na: 1", "write a list"),
        (b"## template: jinja\na: 1", "second line"),
        (b"## template:jinja\n#cloud-config\n", "does not start with"),
        (b"#cloud-init\na: 1", "does not start with"),
        (b"\xef\xbb\xbf#cloud-config\na: 1", "byte order mark"),
        (b"\xff\xfe#\0!\0", "not UTF-8"),
        (b"#cloud-config\na: caf\xe9", "not UTF-8"),
    ];
    let network: &[(&[u8], &str)] = &[
        (b"version: 2\n hunter2: {", "not valid YAML at its line 2"),
        (b"ethernets: {}", "`version: 2`"),
        (b"- version: 2", "holds a list"),
        (b"## template: jinja\nversion: 2", "renders no template"),
    ];
    for (field, cases) in [("userDataFile", user_data), ("networkConfigFile", network)] {
        for (data, words) in cases {
            let warnings = warnings_for(field, data);
            assert!(
                warnings.len() == 1 && warnings[0].contains(words),
                "{words}: {warnings:?}"
            );
        }
    }
    let inline = from_text(&manifest(r##"userData: "#cloud-config\na: [""##)).unwrap();
    assert_warned(&inline, &["userData: is not valid YAML"]);
}

#[test]
fn what_the_guest_takes_gets_no_warning() {
    let beyond_our_limits = format!("#cloud-config\na: {}{}", "[".repeat(70), "]".repeat(70));
    for data in [
        "## template: jinja\n#cloud-config\n{% if a %}\nb: {{ c }}: d\n{% endif %}",
        "\n#Cloud-Config\r\n---\r\na: !!binary AAAA\r\n",
        "#cloud-config\n",
        "#cloud-config-archive\n- content: a",
        "#include\nhttps://example.test/a",
        "#!/bin/sh\r\na: b: c",
        "Content-Type: multipart/mixed\nMIME-Version: 1.0\n",
        &beyond_our_limits,
    ] {
        assert_eq!(warnings_for("userDataFile", data.as_bytes()), [""; 0]);
    }
    for data in ["network: {version: 1}", "network: {config: disabled}", "{}"] {
        assert_eq!(warnings_for("networkConfigFile", data.as_bytes()), [""; 0]);
    }
}

#[test]
fn a_header_that_is_only_a_comment_gets_a_warning() {
    let load = |lines: &str| {
        let start = format!("{HEADER}metadata: {{name: a}}\nspec:\n vm:\n cloudInit:\n");
        from_text(&(start + lines)).unwrap()
    };
    for (lines, header) in [
        (
            "  userData:\n   ## template: jinja\n   #cloud-config\n\n   a: '{{ b }}'",
            "jinja`",
        ),
        ("  ## template: jinja\n  userData: {a: b}", "jinja`"),
        ("  userData: #cloud-config-archive\n   a: b", "archive`"),
        (
            "  userData:\n   #include\n   #https://example.test/a\n",
            "`#include`",
        ),
    ] {
        assert_warned(&load(lines), &[header]);
    }
    for lines in [
        "  userData:\n   #cloud-config\n   # a note\n   a: b",
        "  userData:\n   a: |\n    #!/bin/sh\n",
        "  userData: |\n   #!/bin/sh\n  networkConfig: {version: 2}",
    ] {
        assert_warned(&load(lines), &[]);
    }
}

#[test]
fn mistakes() {
    let load = |fields| with_files(manifest(fields).as_bytes(), &[("u", b"#!")]);
    assert_refused(load("userData: {}, userDataFile: u"), "keep one");
    assert_refused(load("userDataFile: gone"), "cannot read /vms/gone");
    assert_refused(load("userData: [a]"), "expected a map");
    let binary = format!(
        "{HEADER}metadata: {{name: a}}\nspec:\n  vm:\n  cloudInit:\n    userData:\n      content: !!binary |\n        AAAA\n"
    );
    assert_refused(from_text(&binary), "`!!binary` cannot be passed on");
}
