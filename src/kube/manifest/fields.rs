//! Values as Kubernetes wants them in an object.

use serde_json::Value;

/// The nearest DNS label, which may be empty.
pub fn label_from(text: &str, longest: usize) -> String {
    let plain = |c: char| match c {
        c if c.is_ascii_alphanumeric() => c.to_ascii_lowercase(),
        _ => '-',
    };
    let label: String = text.chars().take(longest).map(plain).collect();
    label.trim_matches('-').into()
}

/// `None` for an empty list or map, which then stays out of the output.
pub fn unless_empty<T: Default + PartialEq>(collection: T) -> Option<T> {
    (collection != T::default()).then_some(collection)
}

/// So that `json!` can leave a field out with a `None`.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
