//! What a runner must be allowed in its cluster. `manifest` grants this, and `doctor` asks for it.

use std::fmt;

use crate::spec::{Claim, ClaimSource, VmSpec};

const DRA: &str = "resource.k8s.io";
const VM_OPERATOR: &str = "vmoperator.jdrupes.org";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub group: &'static str,
    /// With a slash before its subresource.
    pub resource: &'static str,
    pub verb: &'static str,
    /// `None` is any.
    pub name: Option<String>,
}

fn permission(
    verb: &'static str,
    group: &'static str,
    resource: &'static str,
    name: Option<&str>,
) -> Permission {
    Permission {
        group,
        resource,
        verb,
        name: name.map(str::to_owned),
    }
}

impl Permission {
    pub fn is_cluster_wide(&self) -> bool {
        self.resource == "resourceslices"
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.name.iter().try_for_each(|it| write!(f, " `{it}`"))
    }
}

/// In order, and each once.
pub fn for_claims<'a>(
    claims: impl Iterator<Item = &'a Claim>,
    spec: &VmSpec,
    pod: &str,
) -> Vec<Permission> {
    let mut all = Vec::new();
    for claim in claims {
        let name = match spec.pod.resource_claims.get(&claim.name) {
            Some(ClaimSource::Named(name)) => Some(name.as_str()),
            // Only the pod knows the name, which is made up for each pod.
            Some(ClaimSource::Template(_)) | None => None,
        };
        all.extend(
            name.is_none()
                .then(|| permission("get", "", "pods", Some(pod))),
        );
        all.push(permission("get", DRA, "resourceclaims", name));
        all.push(permission("list", DRA, "resourceslices", None));
    }
    all.sort();
    all.dedup();
    all
}

pub fn for_reports(spec: &VmSpec) -> Vec<Permission> {
    let vm = Some(spec.name.as_str());
    let mut all = vec![
        permission("get", VM_OPERATOR, "vms", vm),
        permission("patch", VM_OPERATOR, "vms/status", vm),
        permission("create", "events.k8s.io", "events", None),
    ];
    all.extend((spec.guest_shutdown_stops).then(|| permission("patch", VM_OPERATOR, "vms", vm)));
    all
}
