//! The container image, under podman and on a real Kubernetes node. `scripts/test pod` runs these.

// A failure in a helper is a failed test.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod carry_over;
mod claims;
mod cluster;
mod container;
mod file_server;
mod helpers;
mod managed;
mod moving;
mod operator;
mod podman;
mod reporting;
mod restricted;
mod workload;
