//! The Java runner's `template`. Here it names a plain YAML file with our additions to
//! `spec.vm`, which VM-Operator's schema would drop from the VM itself.

use std::path::{Path, PathBuf};

use crate::spec::fields::{Kind, Shape, field};
use crate::spec::model::VmSpec;
use crate::spec::parts::{display, machine, network, storage};
use crate::spec::reader::{Entry, Scope, Section, UnknownKeys};

const STANDARD: &str = "Standard-VM-latest.ftl.yaml";
const JAVA_FOLDER: &str = "/opt/vmrunner/templates";

const SPICE: Shape = Shape::new(&[display::SPICE_ADDITIONS]);
const DISPLAY: Shape = Shape::new(&[&[field("spice", Kind::Map(&SPICE))]]);
const VM: Shape = Shape::new(&[
    machine::ADDITIONS,
    &[
        machine::ACCELERATOR,
        network::NETWORKS,
        storage::DISKS,
        field("display", Kind::Map(&DISPLAY)),
    ],
]);
const UNDER_VM: Shape = Shape::new(&[&[field("vm", Kind::Map(&VM))]]);
const UNDER_SPEC: Shape = Shape::new(&[&[field("spec", Kind::Map(&UNDER_VM))]]);

pub fn apply(entry: &Entry<'_>, spec: &mut VmSpec) {
    let Some((path, bytes)) = find(entry) else {
        return;
    };
    let (context, shown) = (entry.context(), path.display());
    let Some(sheet) = context.parse(&path, &bytes) else {
        return;
    };
    let node = match sheet.documents.as_slice() {
        [node] => node,
        [] => return entry.error(format!("{shown} is empty")),
        _ => return entry.error(format!("{shown} holds several documents; keep one")),
    };
    let (root, way): (_, &[_]) = match (node.get("spec"), node.get("vm")) {
        (Some(_), _) => (&UNDER_SPEC, &["spec", "vm"]),
        (None, Some(_)) => (&UNDER_VM, &["vm"]),
        (None, None) => (&VM, &[]),
    };
    let scope = Scope {
        context,
        sheet: &sheet,
        root,
        unknown_keys: UnknownKeys::Refuse,
    };
    let vm = way
        .iter()
        .fold(Section::root(scope, node), |map, key| map.section(key));
    machine::apply_additions(spec, &vm);
    spec.networks
        .extend(network::read_list(&vm.get("networks")));
    storage::read_list(&vm.get("disks"), spec);
    let additions = vm.section("display").section("spice");
    if let Some(spice) = &mut spec.display.spice {
        display::apply_additions(spice, &additions);
    }
}

/// `None` for the standard template, and after an error.
fn find(entry: &Entry<'_>) -> Option<(PathBuf, Vec<u8>)> {
    let name = entry.text()?;
    if name == STANDARD || Path::new(name).ends_with(format!("vmrunner/templates/{STANDARD}")) {
        return None;
    }
    let freemarker = "is a FreeMarker template, which vmrunner does not render; name a plain YAML \
                      file with additions such as `extraArgs`, or remove the field";
    let beside_spec = entry.file_path()?;
    for path in [beside_spec.clone(), Path::new(JAVA_FOLDER).join(name)] {
        match entry.context().read_if_present(&path) {
            Ok(Some(bytes)) if is_freemarker(&bytes) => {
                return entry.refuse_value(name, freemarker);
            }
            Ok(Some(bytes)) => return Some((path, bytes)),
            Ok(None) => {}
            Err(error) => return entry.refuse(format!("cannot read {}: {error}", path.display())),
        }
    }
    match name.contains(".ftl") {
        true => entry.refuse_value(name, freemarker),
        false => entry.refuse(format!("{} does not exist", beside_spec.display())),
    }
}

fn is_freemarker(bytes: &[u8]) -> bool {
    bytes.windows(2).any(|pair| pair == b"<#" || pair == b"${")
}
