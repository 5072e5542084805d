//! Changes to the file system that only one test sees.

use std::path::Path;
use std::{panic, thread};

use nix::sched::{CloneFlags, unshare};

use super::skip::Lack;
use super::{fixtures, run, try_run};

/// Runs `test` on a thread with its own mount namespace, which ends with it.
pub fn with_private_mounts(test: impl FnOnce() + Send) {
    let private = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        run(&["mount", "--make-rprivate", "/"]);
        test();
    };
    if let Err(failure) = thread::scope(|scope| scope.spawn(private).join()) {
        panic::resume_unwind(failure);
    }
}

pub const KVM_MINOR: &str = "232";

/// In private mounts, lets any user run the tests' guests.
pub fn open_kvm_to_all() {
    if fixtures::under_kvm() {
        let node = "/dev/shm/kvm";
        run(&["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]);
        run(&["mknod", "-m", "666", node, "c", "10", KVM_MINOR]);
        run(&["mount", "--bind", node, "/dev/kvm"]);
    }
}

/// A block device on a file. Loop devices belong to no namespace, so this one detaches itself.
pub struct LoopDevice {
    pub path: String,
}

impl LoopDevice {
    pub fn on(file: &str) -> Result<Self, Lack> {
        if !Path::new("/dev/loop-control").exists() {
            return Err("needs loop devices".to_owned());
        }
        let path = run(&["losetup", "--find", "--show", file]);
        Ok(Self { path })
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        try_run(&["losetup", "--detach", &self.path]);
    }
}
