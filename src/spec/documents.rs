//! Finds the one spec among a file's documents, and tells its format.

use super::model::VmSpec;
use super::reader::{Context, Scope, Section, Sheet, UnknownKeys};
use super::syntax::{Node, Value};
use super::{manifest, runner_config};

pub fn read<'a>(context: &'a Context<'a>, sheet: &'a Sheet) -> Option<VmSpec> {
    let node = find(sheet)
        .map_err(|(at, message)| context.error(sheet, at, || message))
        .ok()?;
    let scope = |root, unknown_keys| Scope {
        context,
        sheet,
        root,
        unknown_keys,
    };
    Some(if is_runner_config(node) {
        // A newer manager must not stop VMs from starting.
        let scope = scope(&runner_config::ROOT, UnknownKeys::Warn);
        runner_config::read(&Section::root(scope, node))
    } else {
        // A typo must not boot a VM without its TPM.
        let scope = scope(&manifest::ROOT, UnknownKeys::Refuse);
        manifest::read(&Section::root(scope, node))
    })
}

fn find(sheet: &Sheet) -> Result<&Node, (usize, String)> {
    let objects: Vec<&Node> = sheet.documents.iter().flat_map(objects_in).collect();
    let mut specs = objects
        .iter()
        .filter(|node| is_runner_config(node) || is_manifest(node));
    match (specs.next(), specs.next()) {
        (Some(only), None) => return Ok(only),
        (Some(first), Some(second)) => {
            let line = sheet.line_of(first.at);
            let message =
                format!("a second spec, after the one on line {line}; give each VM its own file");
            return Err((second.at, message));
        }
        _ => {}
    }
    let ours = format!(
        "`apiVersion: {}` and `kind: {}`",
        manifest::API_VERSION,
        manifest::KIND
    );
    if let Some(node) = objects
        .iter()
        .find(|node| group(node).ends_with("kubevirt.io"))
    {
        let message = format!(
            "apiVersion: this is KubeVirt's VirtualMachine, not ours; vmrunner reads {ours}"
        );
        return Err((node.at, message));
    }
    // With a mistake in its header, reading it as a manifest says best what is wrong.
    let resembles = |node: &&&Node| {
        has_our_kind(node)
            || node
                .get("spec")
                .is_some_and(|spec| spec.get("vm").is_some())
    };
    if let Some(node) = objects.iter().find(resembles) {
        return Ok(node);
    }
    Err(match sheet.documents.first().map(|node| node.at) {
        None => (0, format!("the file is empty; a spec starts with {ours}")),
        Some(at) => (
            at,
            format!("no spec found; expected {ours}, or the key \"/Runner\""),
        ),
    })
}

/// The items of a `List` from kubectl, or the document itself.
fn objects_in(document: &Node) -> &[Node] {
    match document.get("items").map(|items| &items.value) {
        Some(Value::List(items)) if header(document, "kind").ends_with("list") => items,
        _ => std::slice::from_ref(document),
    }
}

fn header(node: &Node, key: &str) -> String {
    let text = node.get(key).and_then(Node::text).unwrap_or_default();
    text.trim().to_ascii_lowercase()
}

fn group(node: &Node) -> String {
    let version = header(node, "apiVersion");
    version.split('/').next().unwrap_or_default().to_owned()
}

fn has_our_kind(node: &Node) -> bool {
    header(node, "kind").eq_ignore_ascii_case(manifest::KIND)
}

fn is_manifest(node: &Node) -> bool {
    has_our_kind(node) && manifest::API_VERSION.split('/').next() == Some(&group(node))
}

fn is_runner_config(node: &Node) -> bool {
    runner_config::KEYS
        .iter()
        .any(|key| node.get(key).is_some())
}
