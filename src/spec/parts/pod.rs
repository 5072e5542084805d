//! What a manifest says of its pod. It is for `vmrunner manifest`.

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::model::{PodWishes, Toleration};
use crate::spec::parts::devices;
use crate::spec::reader::Section;
use crate::spec::syntax::json::Scalars;

const JAVA_IMAGES: &str = "org.jdrupes.vmoperator.runner.qemu";
/// In such annotations kubectl, kapp and Fleet keep a copy of the whole spec, with its secrets.
const COPIES_OF_SPEC: [&str; 3] = ["/last-applied", "/original", "/applied"];

pub const METADATA: &[Field] = &[
    field("namespace", Kind::Text).about("The namespace for `vmrunner manifest`."),
    field("labels", Kind::Ignored).about("For the pod and the objects of `vmrunner manifest`."),
    field("annotations", Kind::Ignored)
        .about("For the pod and the objects of `vmrunner manifest`."),
];

pub const BESIDE_VM: &[Field] = &[
    field("image", Kind::Map(&IMAGE))
        .about("The runner's container image, for `vmrunner manifest`."),
    field("imagePullSecrets", Kind::List(&Kind::Map(&PULL_SECRET), 64))
        .about("The Secrets that give access to the image, for `vmrunner manifest`."),
    field("nodeSelector", Kind::Object).about("The pod's node selector, for `vmrunner manifest`."),
    field("affinity", Kind::Object).about("The pod's affinity, for `vmrunner manifest`."),
    field("tolerations", Kind::List(&Kind::Map(&TOLERATION), 64))
        .about("The taints that the pod tolerates, for `vmrunner manifest`."),
    field("priorityClassName", Kind::Text)
        .about("The pod's priority class, for `vmrunner manifest`."),
    field("resources", Kind::Object).about("The container's resources, for `vmrunner manifest`."),
];

const IMAGE: Shape = Shape::new(&[&[
    field("source", Kind::Text)
        .about("The whole reference, in place of repository, path and version."),
    field("repository", Kind::Text)
        .about("The registry.")
        .or("ghcr.io"),
    field("path", Kind::Text)
        .about("The image in the registry.")
        .or("mnlipp/org.jdrupes.vmoperator.runner.qemu-arch"),
    field("version", Kind::Text)
        .about("The tag or digest.")
        .or("latest"),
    field(
        "pullPolicy",
        Kind::Choice(&["IfNotPresent", "Always", "Never"]),
    )
    .about("When the kubelet pulls the image.")
    .or("IfNotPresent"),
]]);

const PULL_SECRET: Shape = Shape::new(&[&[field("name", Kind::Text)
    .about("A Secret in the pod's namespace.")
    .required()]]);

const TOLERATION: Shape = Shape::new(&[&[
    field("key", Kind::Text).about("The taint's key. Without it, every key matches."),
    field("operator", Kind::Choice(&["Equal", "Exists"]))
        .about("Whether the taint's value must be equal, or may be any."),
    field("value", Kind::Text).about("The taint's value."),
    field(
        "effect",
        Kind::Choice(&["NoSchedule", "PreferNoSchedule", "NoExecute"]),
    )
    .about("The taint's effect. Without it, every effect matches."),
    field("tolerationSeconds", Kind::Int(0, u32::MAX as i64))
        .about("How long the pod stays on a node that gets a NoExecute taint."),
]]);

pub fn read(metadata: &Section<'_>, outer: &Section<'_>) -> PodWishes {
    let image = outer.section("image");
    let [repository, path, version] =
        ["repository", "path", "version"].map(|name| image.get(name).text().unwrap_or_default());
    let separator = if version.contains(':') { '@' } else { ':' };
    let reference = image.get("source").string();
    let reference = reference.unwrap_or_else(|| format!("{repository}/{path}{separator}{version}"));
    let mut annotations = metadata.get("annotations").texts();
    annotations.retain(|key, _| !COPIES_OF_SPEC.iter().any(|it| key.contains(it)));
    let sections = |list| outer.get(list).items().into_iter().map(Section::open);
    PodWishes {
        namespace: metadata.get("namespace").string(),
        image: Some(reference).filter(|reference| !reference.contains(JAVA_IMAGES)),
        pull_policy: image.get("pullPolicy").string(),
        node_selector: outer
            .get("nodeSelector")
            .json(Scalars::Text)
            .unwrap_or_default(),
        affinity: outer.get("affinity").json(Scalars::Typed),
        resources: outer.get("resources").json(Scalars::Text),
        labels: metadata.get("labels").texts(),
        annotations,
        tolerations: sections("tolerations").map(toleration).collect(),
        priority_class: outer.get("priorityClassName").string(),
        pull_secrets: (sections("imagePullSecrets").filter_map(|it| it.get("name").string()))
            .collect(),
        resource_claims: devices::read_resource_claims(&outer.get("resourceClaims")),
    }
}

fn toleration(section: Section<'_>) -> Toleration {
    Toleration {
        key: section.get("key").string(),
        operator: section.get("operator").string(),
        value: section.get("value").string(),
        effect: section.get("effect").string(),
        toleration_seconds: section.get("tolerationSeconds").int(),
    }
}
