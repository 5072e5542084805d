//! Anchors, aliases and merges mean what YAML says.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::spec::syntax::json::{Scalars, write};
use crate::spec::syntax::parse;

fn read(yaml: &str) -> Result<Value, String> {
    let documents = parse(yaml).map_err(|error| error.message)?;
    let text = write(documents.last().unwrap(), Scalars::Typed).map_err(|error| error.message)?;
    Ok(serde_json::from_str(&text).unwrap())
}

#[test]
fn an_alias_means_the_latest_anchor_of_its_name() {
    for (yaml, expected) in [
        (
            "[&a one, &a two, &b three, *a]",
            json!(["one", "two", "three", "two"]),
        ),
        ("[&a ü,*a,&a two,*a]", json!(["ü", "ü", "two", "two"])),
        (
            "- &m {k: 1}\n- &m\n  k: 2\n- &n {k: 3}\n- <<: *m",
            json!([{"k": 1}, {"k": 2}, {"k": 3}, {"k": 2}]),
        ),
        (
            "{&k a: 1, &k b: 2, &j c: 3, d: *k}",
            json!({"a": 1, "b": 2, "c": 3, "d": "b"}),
        ),
        (
            "- &a 1\n- &a 2\n- *a\n---\n[&a 3, &a 4, &b 5, *a]",
            json!([3, 4, 5, 4]),
        ),
        (
            "- &a 1 # &a\n- |\n  - &a x\n  - &a *a\n- b &a\n- '&a'\n- &b 2\n- *a",
            json!([1, "- &a x\n- &a *a\n", "b &a", "&a", 2, 1]),
        ),
        ("{<<: {a: 1}, <<: {a: 2}}", json!({"a": 2})),
        ("{<<: [{a: 1}, {a: 2}]}", json!({"a": 1})),
        (
            "[!!str &a 5, &b !!str  no, *a, 6]",
            json!(["5", "no", "5", 6]),
        ),
    ] {
        assert_eq!(read(yaml), Ok(expected), "{yaml}");
    }
}

#[test]
fn what_cannot_be_told_is_refused() {
    for (yaml, words) in [
        (format!("[{}*a]", "&a 1, ".repeat(65)), "share a name"),
        (
            format!("[&a 1, &a 2{}]", ", *a".repeat(5000)),
            "share a name",
        ),
        ("[*a, &a 1, &a 2, *a]".into(), "no anchor"),
        ("a: &b !!binary |\n  AAAA".into(), "!!binary"),
        ("[!!binary AAAA]".into(), "!!binary"),
    ] {
        assert!(read(&yaml).unwrap_err().contains(words), "{words}");
    }
}

proptest! {
    #[test]
    fn any_order_of_anchors_and_aliases(steps in prop::collection::vec((0..3_usize, 0..3), 0..24)) {
        let (mut latest, mut items, mut expected) = ([None; 3], Vec::new(), Vec::new());
        for (index, (slot, kind)) in steps.into_iter().enumerate() {
            let name = ["a", "b", "ab"][slot];
            let (item, value) = match (kind, latest[slot]) {
                (0, Some(value)) => (format!("*{name}"), json!(value)),
                (1, _) => (format!("x &{name} *{name}"), json!(format!("x &{name} *{name}"))),
                _ => (format!("&{name} {index}"), json!(latest[slot].insert(index))),
            };
            items.push(item);
            expected.push(value);
        }
        prop_assert_eq!(read(&format!("[{}]", items.join(", "))), Ok(expected.into()));
    }
}
