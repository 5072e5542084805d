//! The Kubernetes objects that run a spec without an operator.
//!
//! `storage` and `ports` move the spec from a host into a pod, `config` writes the moved spec as
//! a manifest again, `pod` describes the pod that runs it, and `workload` the objects around that.
//! `mobility` adds what lets the guest outlive the pod, and `security` says what the pod may do.
//! `devices` adds the pod's claims, and the roles for reading them.
//! None of this does I/O.

mod config;
mod devices;
mod fields;
mod findings;
mod mobility;
mod options;
mod pod;
mod ports;
mod security;
mod storage;
#[cfg(test)]
mod tests;
mod workload;
mod yaml;

pub use options::Options;
pub use workload::Workload;
