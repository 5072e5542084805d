//! Kubernetes: the reports to a cluster, the devices of claims, and the objects that
//! `vmrunner manifest` prints.

pub mod access;
pub mod claims;
mod client;
pub mod manifest;
mod permissions;
pub mod report;
