//! Root's shell in the test's folder, with default directories that are the test's own.

use std::process::Command;

use crate::support::mounts::with_private_mounts;
use crate::support::{Finished, Host, fixtures, run};

pub struct Shell<'host>(pub &'host Host);

pub fn with_shell(host: &Host, test: impl FnOnce(Shell) + Send) {
    with_private_mounts(|| {
        for folder in ["/run", "/var/cache", "/var/lib", "/var/log"] {
            run(&["mount", "-t", "tmpfs", "tmpfs", folder]);
        }
        test(Shell(host));
    });
}

impl Shell<'_> {
    /// `arguments` may have redirections.
    pub fn vmrunner(&self, arguments: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-c", &format!("exec \"$0\" {arguments}"), &self.0.binary])
            .current_dir(self.0.path(""))
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.0.path("home"))
            .env("TMPDIR", self.0.path(""))
            .env("VMRUNNER_ACCEL", fixtures::accelerator());
        command
    }

    #[track_caller]
    pub fn ask(&self, arguments: &str) -> Finished {
        Finished::of(&mut self.vmrunner(arguments))
    }
}
