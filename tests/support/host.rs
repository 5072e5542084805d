//! One test's world: a folder and a network namespace, both gone when it is dropped.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use nix::unistd::Pid;
use tempfile::TempDir;

use super::cores::Core;
use super::network::Network;
use super::skip::{self, Lack};
use super::{Finished, Process, Runner, Value, fixtures, run, try_run};

pub const BOOT_DISK: &str = "boot.raw";
/// These are in the test's folder, like all names that `Host` takes.
pub const SPEC: &str = "config.yaml";
pub const DATA_DIR: &str = "data";
pub const RUNTIME_DIR: &str = "run";
pub const CACHE_DIR: &str = "cache";
const DIRECT_BOOT: &str = ".direct-boot";

pub struct Host {
    // First, so that its processes end before the folder goes.
    pub network: Network,
    folder: TempDir,
    guest: String,
    /// What `vmrunner` starts.
    pub binary: String,
    core: Option<Core>,
}

impl Host {
    /// Waits for a core, and moves this thread into a new network namespace.
    pub fn new() -> Result<Self, Lack> {
        let core = Some(Core::take());
        Ok(Self {
            core,
            ..Self::for_waiting()?
        })
    }

    /// Without a core: for a test that runs no guest, and mostly waits for a timer of the runner.
    pub fn for_waiting() -> Result<Self, Lack> {
        skip::program("qemu-system-x86_64")?;
        let guest = fixtures::guest()?;
        let network = Network::enter()?;
        let folder = TempDir::with_prefix("vmrunner-test-").unwrap();
        // Some tests run the runner or QEMU as another user.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Ok(Self {
            network,
            folder,
            guest,
            binary: fixtures::VMRUNNER.to_owned(),
            core: None,
        })
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn exists(&self, name: &str) -> bool {
        Path::new(&self.path(name)).exists()
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).expect(name)
    }

    /// Replaces the file by a rename, and makes its folder if need be.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let (path, draft) = (self.path(name), self.path(".draft"));
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub fn write_spec(&self, spec: &Value) {
        self.write(SPEC, format!("{spec:#}\n"));
    }

    /// From now on `run_command` boots the test guest's kernel directly, which takes a third of the
    /// time. That needs BIOS, and no other arguments for QEMU.
    pub fn boot_directly(&self) {
        self.write(DIRECT_BOOT, fixtures::direct_boot(self.folder.path()));
    }

    /// A `bootable_disk` where firmware and boot loader are not the subject.
    pub fn guest_disk(&self, name: &str, rc: &str) {
        self.bootable_disk(name, rc);
        self.boot_directly();
    }

    /// A copy of the test guest that sources the shell text `rc` while it boots.
    pub fn bootable_disk(&self, name: &str, rc: &str) {
        run(&["cp", "--sparse=always", &self.guest, &self.path(name)]);
        self.put_on_guest_disk(name, "rc.sh", rc);
    }

    /// Writes a file to the boot partition.
    pub fn put_on_guest_disk(&self, disk: &str, file: &str, content: impl AsRef<[u8]>) {
        self.write(".payload", content);
        let (from, to) = (self.path(".payload"), format!("::{file}"));
        run(&["mcopy", "-o", "-i", &self.boot_partition(disk), &from, &to]);
    }

    /// As mtools names it.
    pub fn boot_partition(&self, disk: &str) -> String {
        format!("{}@@1M", self.path(disk))
    }

    /// `RUNNING` once the guest has booted from this raw disk, then `CLEAN-SHUTDOWN`.
    pub fn disk_mark(&self, disk: &str) -> String {
        let mut sector = [0; 512];
        let file = File::open(self.path(disk)).unwrap();
        file.read_exact_at(&mut sector, 512).unwrap();
        let text = String::from_utf8_lossy(&sector);
        text.trim_end_matches(['\0', '\n']).to_owned()
    }

    /// A CD image on which the file `label` holds `label`.
    pub fn cd_image(&self, name: &str, label: &str) {
        self.write(".cd/label", label);
        let (image, files) = (self.path(name), self.path(".cd"));
        run(&["genisoimage", "-quiet", "-R", "-o", &image, &files]);
    }

    /// The binary, with none of the caller's settings and no way to a real cluster.
    pub fn vmrunner(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.path("home"))
            // Root's does not follow its home.
            .env("VMRUNNER_CACHE_DIR", self.path(CACHE_DIR));
        command
    }

    /// `vmrunner run` with this test's spec and directories, and the tests' accelerator. That one
    /// is set by `VMRUNNER_ACCEL`, so that a test can override or remove it.
    pub fn run_command(&self) -> Command {
        let mut command = self.vmrunner();
        command
            .args(["run", "--console", "--config", &self.path(SPEC)])
            .args(["--data-dir", &self.path(DATA_DIR)])
            .args(["--runtime-dir", &self.path(RUNTIME_DIR)])
            .env("VMRUNNER_ACCEL", fixtures::accelerator());
        if self.exists(DIRECT_BOOT) {
            command.env(
                "VMRUNNER_QEMU_ARGS",
                format!("-readconfig {}", self.path(DIRECT_BOOT)),
            );
        }
        command
    }

    /// A command, `args[0]`, that talks to this test's runner.
    pub fn client(&self, args: &[&str]) -> Command {
        let mut command = self.vmrunner();
        command
            .args([args[0], "--runtime-dir", &self.path(RUNTIME_DIR)])
            .args(&args[1..]);
        command
    }

    /// Starts a `run_command` and waits for nothing.
    #[track_caller]
    pub fn start(&self, command: &mut Command) -> Runner<'_> {
        Runner {
            host: self,
            process: Process::spawn(command),
        }
    }

    /// Starts the runner and waits for the guest's shell.
    #[track_caller]
    pub fn boot(&self) -> Runner<'_> {
        self.boot_with(&[])
    }

    #[track_caller]
    pub fn boot_with(&self, options: &[&str]) -> Runner<'_> {
        let mut runner = self.start(self.run_command().args(options));
        runner.wait_ready();
        runner
    }

    /// For a start that is to fail.
    #[track_caller]
    pub fn run_to_end(&self, options: &[&str]) -> Finished {
        Finished::of(self.run_command().args(options))
    }

    /// `doctor` as the root of a user namespace, once this shell text has prepared that.
    #[track_caller]
    pub fn doctor_after(&self, preparation: &str) -> Finished {
        let script = format!(r#"{preparation} "$0" doctor --accel=tcg -c "$1" --data-dir "$2""#);
        let (spec, data) = (self.path(SPEC), self.path(DATA_DIR));
        try_run(&[
            "unshare",
            "-r",
            "sh",
            "-ec",
            &script,
            &self.binary,
            &spec,
            &data,
        ])
    }

    /// No process and no tap device.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(self.command_lines(), [""; 0], "processes are left");
        assert_eq!(self.network.taps(), [Value::Null; 0], "taps are left");
    }

    /// Those of this test's processes whose program has a name that starts so.
    pub fn processes_of(&self, program: &str) -> Vec<Pid> {
        let name = |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let all = self.network.processes().into_iter();
        all.filter(|it| name(it).starts_with(program)).collect()
    }

    /// Of all processes that descend from this test.
    pub fn command_lines(&self) -> Vec<String> {
        let read = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok();
        let lines = self.network.processes().into_iter().filter_map(read);
        lines.map(|line| line.replace('\0', " ")).collect()
    }
}
