//! Containers of our image, with the privileges that `docs/containers.md` gives them.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::support::skip::{self, Lack};
use crate::support::{Host, Process, assert_contains, fixtures, run, try_run};

const LEAST_PRIVILEGES: &str = "--cap-drop=all --security-opt=no-new-privileges --read-only";
/// podman's default limits are above the hard limits of some hosts.
const FOR_TESTS: &str = "--pull=never --ulimit=nofile=4096:4096 --ulimit=nproc=4096:4096";

pub fn image() -> Result<String, Lack> {
    skip::program("podman")?;
    let image = std::env::var("VMRUNNER_TEST_IMAGE").unwrap_or("localhost/vmrunner:dev".into());
    match try_run(&["podman", "image", "exists", &image]).code {
        0 => Ok(image),
        _ => Err(format!("needs {image}, which `scripts/image dev` builds")),
    }
}

pub struct Container {
    pub name: String,
    process: Process,
}

impl Container {
    /// The runner, with the serial port attached.
    pub fn boot(host: &Host, options: &[&str]) -> Self {
        let mut container = Self::confined(host, options, &["--console"]);
        container.wait_ready();
        container
    }

    pub fn confined(host: &Host, options: &[&str], args: &[&str]) -> Self {
        let least: Vec<_> = LEAST_PRIVILEGES.split(' ').collect();
        Self::start(host, &[&least, options].concat(), args)
    }

    /// The test's folder is the config folder, and the "host" network is the test's namespace.
    pub fn start(host: &Host, options: &[&str], args: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("vmrunner-test-{}-{number}", std::process::id());
        fs::create_dir_all(host.path("data")).unwrap();
        let mut command = Command::new("podman");
        // conmon leaves a file `oom` in its working directory.
        command
            .current_dir(host.path(""))
            .args([
                "run",
                "--rm",
                "--interactive",
                "--network=host",
                "--name",
                &name,
            ])
            .args(FOR_TESTS.split(' '))
            .arg(format!("--volume={}:/etc/opt/vmrunner", host.path("")))
            .arg(format!("--volume={}:/var/lib/vmrunner", host.path("data")))
            .arg(format!("--env=VMRUNNER_ACCEL={}", fixtures::accelerator()))
            .args((fixtures::accelerator() == "kvm").then_some("--device=/dev/kvm"))
            .args(options)
            .arg(image().unwrap())
            .args(args);
        Self {
            name,
            process: Process::spawn(&mut command),
        }
    }

    pub fn exec(&self, argv: &[&str]) -> String {
        run(&[&["podman", "exec", &self.name], argv].concat())
    }

    #[track_caller]
    pub fn stop(mut self) {
        run(&["podman", "stop", "--time=150", &self.name]);
        assert_eq!(self.wait_exit(), 0);
        assert_contains(&self.output(), "GUEST-SHUTDOWN");
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let remove = ["rm", "--force", "--ignore", "--time=0", &self.name];
        let _ = Command::new("podman").args(remove).output();
    }
}

impl Deref for Container {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Container {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
