//! Kubernetes: the reports to a cluster, and the objects that `vmrunner manifest` prints.

pub mod manifest;
pub mod report;
