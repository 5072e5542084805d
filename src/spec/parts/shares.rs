//! Folders of the host in the guest.

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::limits;
use crate::spec::of_host::Share;
use crate::spec::reader::{Entry, Section};
use crate::spec::syntax::json::Scalars;

/// The room for a tag in a virtio-fs device.
const NAME_BYTES: usize = 36;

const ITEM: Shape = Shape::new(&[&[
    field("name", Kind::Text)
        .about("The tag by which the guest mounts it, as a virtiofs file system.")
        .required(),
    field("path", Kind::Text)
        .about("The folder on the host, or in the pod.")
        .required(),
    field("readOnly", Kind::Bool)
        .about("The host refuses the guest's writes.")
        .or("false"),
    field("volume", Kind::Object).about(
        "For `vmrunner manifest`, the source of the pod's volume, such as configMap or \
         persistentVolumeClaim. The default is the node's folder.",
    ),
]]);

pub const SHARES: Field = field("shares", Kind::List(&Kind::Map(&ITEM), limits::PCI_SLOTS))
    .about("Folders of the host that the guest can mount.");

pub fn read_list(list: &Entry<'_>) -> Vec<Share> {
    list.items().into_iter().filter_map(share).collect()
}

fn share(item: Entry<'_>) -> Option<Share> {
    if !item.is_written() {
        return item.refuse("needs `name` and `path`");
    }
    let section = Section::open(item);
    let entry = section.get("name");
    let problem = format!(
        "cannot be a tag: use at most {NAME_BYTES} letters, digits, `-`, `_` and inner dots"
    );
    let name = entry.string_if(is_tag, &problem);
    let name = name.inspect(|it| entry.claim("the share name", it));
    let path = section.get("path").file_path();
    Some(Share {
        read_only: section.get("readOnly").flag(),
        volume: section.get("volume").json(Scalars::Typed),
        field: section.entry.path.clone(),
        name: name?,
        path: path?,
    })
}

/// It also names a folder in a pod.
fn is_tag(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.len() <= NAME_BYTES && text.chars().all(is_plain) && !text.starts_with('.')
}
