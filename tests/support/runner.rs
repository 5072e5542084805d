//! A running `vmrunner run --console`.

use std::ops::{Deref, DerefMut};

use super::{Finished, Host, Process, Signal, Value, assert_contains, json, wait_for};

pub struct Runner<'host> {
    pub(super) host: &'host Host,
    pub(super) process: Process,
}

impl Runner<'_> {
    #[track_caller]
    pub fn status(&self) -> Value {
        self.client(&["status", "--json"]).json()
    }

    /// Runs a command of the binary against this runner.
    #[track_caller]
    pub fn client(&self, args: &[&str]) -> Finished {
        Finished::of(&mut self.host.client(args))
    }

    /// Waits for a status that satisfies `holds`, and returns it.
    #[track_caller]
    pub fn wait_status_that(&mut self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || {
            self.process.assert_alive(what);
            let reply = self.client(&["status", "--json"]);
            match serde_json::from_str(&reply.stdout) {
                Ok(status) if holds(&status) => Ok(status),
                _ => Err(reply.stdout + &reply.stderr),
            }
        })
    }

    /// Waits for a value at a JSON pointer, such as `/cpus/current`, and returns that status.
    #[track_caller]
    pub fn wait_status(&mut self, pointer: &str, wanted: impl Into<Value>) -> Value {
        let wanted = wanted.into();
        self.wait_status_that(&format!("{pointer} to be {wanted}"), |status| {
            status.pointer(pointer) == Some(&wanted)
        })
    }

    /// Replaces the spec, and returns the first status that has taken it in.
    #[track_caller]
    pub fn apply(&mut self, spec: &Value) -> Value {
        let before = self.status()["specsApplied"].as_u64();
        self.host.write_spec(spec);
        self.wait_status_that("the new spec to be applied", |status| {
            status["specsApplied"].as_u64() > before
        })
    }

    /// Whether the host's kernel, and not QEMU, moves the packets of some NIC.
    pub fn uses_vhost(&self) -> bool {
        let devices = self.client(&["qmp", "x-query-virtio"]).json();
        devices.as_array().unwrap().iter().any(|device| {
            let which = json!({"path": device["path"]}).to_string();
            let status = self
                .client(&["qmp", "x-query-virtio-status", &which])
                .json();
            status["vhost-started"] == true
        })
    }

    /// Sends SIGTERM, which the test guest must answer with an orderly power-off.
    #[track_caller]
    pub fn shut_down(&mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.wait_exit(), 0);
        assert_contains(&self.output(), "GUEST-SHUTDOWN");
    }
}

impl Deref for Runner<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Runner<'_> {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
