//! Runs one QEMU virtual machine. `docs/architecture.md` describes the modules.

mod api;
mod cli;
mod control;
mod framing;
mod host;
mod http;
#[cfg(feature = "kubernetes")]
mod kube;
mod lifecycle;
mod machine;
mod qemu;
mod snapshots;
mod spec;
mod store;
mod supervisor;
mod sys;
mod systemd;
mod text;
mod view;

fn main() -> std::process::ExitCode {
    sys::raw::adopt_inherited_descriptors();
    cli::main()
}
