//! The table of fields, against the loader, the schema and the reference.

use serde_json::{Value, json};

use super::{from_text, vm};
use crate::spec::fields::{Kind, join};
use crate::spec::{manifest, runner_config, schema};

/// Puts `value` at `path`, with one item in each list on the way.
fn put(document: &mut Value, path: &str, value: Value) {
    let place = path
        .split('.')
        .fold(document, |map, key| match key.strip_suffix("[]") {
            None => &mut map[key],
            Some(key) => {
                map[key] = json!([{}]);
                &mut map[key][0]
            }
        });
    *place = value;
}

fn bare() -> Value {
    json!({"apiVersion": manifest::API_VERSION, "kind": manifest::KIND, "metadata": {"name": "web"}, "spec": {"vm": {}}})
}

#[test]
fn the_loader_reads_every_field_of_the_schema() {
    for (home, field) in manifest::ROOT.walk("") {
        let path = join(&home, field.name);
        let mut document = bare();
        put(&mut document, &path, json!([[[]]]));
        // An item's settings are read once it is known what the item is.
        match (home.as_str(), field.name) {
            ("spec.vm.networks[]", "name" | "bootindex") => {
                document["spec"]["vm"]["networks"][0]["tap"] = json!({})
            }
            ("spec.resourceClaims[]", "name") => {
                document["spec"]["resourceClaims"][0]["resourceClaimName"] = json!("a")
            }
            ("spec.vm.disks[]", "file" | "hostDevice" | "volumeClaimTemplate" | "cdrom") => {}
            ("spec.vm.disks[]", _) => document["spec"]["vm"]["disks"][0]["file"] = json!("a"),
            _ => {}
        }
        let errors = from_text(&document.to_string()).err();
        let errors = errors.map(|errors| errors.to_string()).unwrap_or_default();
        let is_reported = errors.contains(&format!(" {}", path.replace("[]", "[0]")));
        assert_eq!(
            is_reported,
            !matches!(field.kind, Kind::Ignored),
            "{path}: {errors}"
        );
    }
}

#[test]
fn writing_a_default_of_the_schema_changes_nothing() {
    let schema = schema();
    let fields = schema["properties"]["spec"]["properties"]["vm"]["properties"].as_object();
    let mut document = bare();
    for (name, field) in fields.unwrap() {
        assert!(
            field["description"]
                .as_str()
                .is_some_and(|text| text.ends_with('.')),
            "{name}"
        );
        document["spec"]["vm"][name] = field["default"].clone();
    }
    assert_eq!(document["spec"]["vm"]["maximumCpus"], 4);
    assert_eq!(document["spec"]["vm"]["useTpm"], false);
    let mut written = from_text(&document.to_string()).unwrap().spec;
    // Only an ephemeral run tells the two apart.
    written.has_powerdown_timeout = false;
    assert_eq!(written, vm(""));
}

#[test]
fn the_reference_names_every_field() {
    let page = include_str!("../../../docs/spec.md");
    let code = page.split('`').skip(1).step_by(2);
    let words: Vec<_> = code
        .flat_map(|code| code.split(['.', '[', ']', ':', '"']))
        .collect();
    for (home, field) in [manifest::ROOT.walk(""), runner_config::ROOT.walk("")].concat() {
        for name in field.spellings() {
            assert!(words.contains(&name), "{home}.{name}");
        }
    }
}
