//! Specs as people save them resolve exactly as a clean one does.

use serde_json::json;

use super::{assert_refused, from_text, spec_of, with_files};

const CLEAN: &str = "\
apiVersion: vmoperator.jdrupes.org/v1
kind: VirtualMachine
metadata:
  name: wéb😀
spec:
  cloudInit:
    userData: |
      #!/bin/sh
  vm:
    useTpm: true
    bootMenu: false
    firmware: secure-4m
    maximumCpus: 8
    maximumRam: 2Gi
    disks: []
    networks:
    - tap: {bridge: lan, mtu: 9000, mac: 52:54:00:ab:cd:ef}
    - tap: {bridge: lan, mtu: 1500}
";

const OTHER: &str =
    "# Source: chart/service.yaml\napiVersion: v1\nkind: Service\nspec: {a: 1, a: 2}\n";

#[track_caller]
fn assert_same(bytes: impl AsRef<[u8]>) {
    let shown = String::from_utf8_lossy(bytes.as_ref());
    assert_eq!(with_files(bytes.as_ref(), &[]), from_text(CLEAN), "{shown}");
}

#[test]
fn encodings_and_line_ends() {
    assert_eq!(spec_of(CLEAN).name.as_str(), "wéb😀");
    for mark in ["", "\u{feff}"] {
        for line_end in ["\n", "\r\n", "\r"] {
            let text = format!("{mark}{}", CLEAN.replace('\n', line_end));
            assert_same(&text);
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
                match mark {
                    "" => assert_refused(with_files(&bytes, &[]), "without a byte order mark"),
                    _ => assert_same(bytes),
                }
            }
        }
    }
}

#[test]
fn spellings_of_values() {
    for (clean, spellings) in [
        ("true", &["yes", "On", "TRUE", "'true'", "Y"][..]),
        ("false", &["no", "OFF", "\" False \"", "null", ""]),
        (
            "secure-4m",
            &[
                "Secure-4M",
                "' secure-4m '",
                "secure-4m   # comment",
                "!!str secure-4m",
            ],
        ),
        (" 8", &[" '8'", " \" 8 \"", " 8.0", " +8", " 08", "\t8"]),
        ("2Gi", &["2 GiB", "2147483648", ">\n      2gi"]),
        ("[]", &["", "null", "~", "{}"]),
        (
            "52:54:00:ab:cd:ef",
            &["52-54-00-AB-CD-EF", "5254.00ab.cdef", "525400ABCDEF"],
        ),
        ("VirtualMachine", &["virtualmachine"]),
    ] {
        for spelling in spellings {
            assert_same(CLEAN.replace(clean, spelling));
        }
    }
}

#[test]
fn anchors_and_merge_keys() {
    let anchored = CLEAN.replacen("tap: {", "tap: &nic {", 1);
    let second = "{bridge: lan, mtu: 1500}";
    assert_same(anchored.replace(second, "{<<: *nic, mtu: 1500, mac: null}"));
    assert_same(anchored.replace(second, "{mac: '', <<: [{mtu: 1500}, *nic]}"));
    assert_same(
        CLEAN
            .replacen("lan", "&lan lan", 1)
            .replace(second, "{bridge: *lan, mtu: 1500}"),
    );
}

#[test]
fn among_other_documents() {
    assert_same(format!("---\n{CLEAN}---\n"));
    assert_same(format!("%YAML 1.1\n---\n{CLEAN}...\n"));
    assert_same(format!(
        "---\n{OTHER}---\n# empty\n---\n{CLEAN}---\n{OTHER}"
    ));
    assert_same(format!("\u{feff}{OTHER}\u{feff}---\n{CLEAN}"));
    let item = CLEAN.trim_end().replace('\n', "\n  ");
    assert_same(format!("kind: List\nitems:\n- kind: Secret\n- {item}\n"));
}

#[test]
fn json() {
    let value = json!({
        "apiVersion": "vmoperator.jdrupes.org/v1", "kind": "VirtualMachine", "metadata": {"name": "wéb😀"},
        "spec": {"cloudInit": {"userData": "#!/bin/sh\n"}, "vm": {
            "useTpm": true, "firmware": "secure-4m", "maximumCpus": 8, "maximumRam": "2Gi",
            "networks": [
                {"tap": {"bridge": "lan", "mtu": 9000, "mac": "52:54:00:ab:cd:ef"}},
                {"tap": {"bridge": "lan", "mtu": 1500}},
            ],
        }},
    });
    assert_same(value.to_string());
    assert_same(format!("{value:#}").replace("  ", "\t"));
    assert_same(
        value
            .to_string()
            .replace('/', "\\/")
            .replace('😀', "\\ud83d\\ude00"),
    );
}

#[test]
fn what_is_ambiguous_is_refused_with_its_cause() {
    for (yaml, words) in [
        (
            CLEAN.replace("  name", "\tname"),
            "4:1: a tab is used as indentation",
        ),
        (
            CLEAN.replace("    bootMenu", "\tbootMenu"),
            "11:1: a tab is used as indentation",
        ),
        (
            CLEAN.replace("bootMenu", "useTpm"),
            "11:5: spec.vm.useTpm: duplicate key, also on line 10",
        ),
        (
            CLEAN.replace("    bootMenu", "    \u{a0}bootMenu"),
            "special space",
        ),
        (
            format!("{CLEAN}---\n{CLEAN}"),
            "20:1: a second spec, after the one on line 1",
        ),
        (String::new(), "the file is empty"),
        (format!("```yaml\n{CLEAN}```\n"), "Markdown code fence"),
        (CLEAN.replace("useTpm: ", "useTpm:\u{a0}"), "no-break space"),
        (
            CLEAN.replace("bootMenu: ", "bootMenu:\u{a0}"),
            "no-break space",
        ),
        ("# nothing\n---\n".into(), "the file is empty"),
        (CLEAN.replace("2Gi", "{{ .Values.ram }}"), "template"),
        (CLEAN.replace("2Gi", "!ref ram"), "tags are not supported"),
        (CLEAN.replace("2Gi", "*ram"), "no anchor"),
        (CLEAN.replace("2Gi", "'2Gi"), "not valid YAML"),
        (CLEAN.replace("mtu: 1500", "<<: 1"), "`<<` takes a map"),
    ] {
        assert_refused(from_text(&yaml), words);
    }
    assert_refused(with_files(b"a: b\n# caf\xe9\n", &[]), "line 2 is not UTF-8");
    assert_refused(with_files(b"\xff\xfea\0b", &[]), "damaged UTF-16");
    assert_refused(with_files(b"\xff\xfe\0\0a\0\0\0", &[]), "UTF-32");
    assert_refused(with_files(b"\0\0\xfe\xff\0\0\0a", &[]), "UTF-32");
}
