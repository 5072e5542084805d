//! What `run`, `plan` and `doctor` ask of Kubernetes before they look at the host.

#[cfg(feature = "kubernetes")]
pub use crate::kube::{access::review, claims::allocate};

#[cfg(not(feature = "kubernetes"))]
pub use self::without::{allocate, review};

#[cfg(not(feature = "kubernetes"))]
mod without {
    use std::time::Duration;

    use crate::host::{Findings, Settings};
    use crate::spec::VmSpec;

    /// The survey refuses a claim that nothing is known of.
    pub async fn allocate(_: &VmSpec, _: Option<&str>, _: Duration, _: &mut Settings) {}

    pub async fn review(_: &VmSpec, _: Option<&str>, _: &mut Findings) {}
}
