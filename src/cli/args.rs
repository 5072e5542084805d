//! Arguments that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use crate::api::Failure;
use crate::host::{Settings, runtime_dir, spec_file};
use crate::qemu::arguments::Extras;
use crate::spec::{AcceleratorChoice, Loaded, OnTermination, VmName, VmSpec};
use crate::store::scratch::Scratch;
use crate::store::{extra_drives, homes};
use crate::sys::account::Account;

pub const DEFAULT_CONFIG: &str = "/etc/opt/vmrunner/config.yaml";
pub const HEADING: &str = "Host";

#[derive(Args)]
pub struct SpecArgs {
    /// The spec: a VirtualMachine manifest or a runner config, in YAML or JSON [default:
    /// /etc/opt/vmrunner/config.yaml]
    #[arg(short, long, value_name = "FILE", env = "VMRUNNER_CONFIG")]
    pub config: Option<PathBuf>,
}

impl SpecArgs {
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))
    }

    pub fn load(&self) -> Result<Loaded, Failure> {
        spec_file::load(self.path()).map_err(|errors| {
            let mut failure = Failure::from(errors);
            if self.path() == Path::new(DEFAULT_CONFIG) && !self.path().exists() {
                failure.message += "\n  name a spec with `-c FILE`; `vmrunner --help` has examples";
            }
            failure
        })
    }
}

/// Where a VM is kept, and for whom.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = HEADING)]
pub struct PlaceArgs {
    /// Where this VM keeps its UUID, firmware variables and TPM [default: /var/lib/vmrunner/NAME for root, else
    /// ~/.local/share/vmrunner/NAME]
    #[arg(long, value_name = "DIR", env = "VMRUNNER_DATA_DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where a saved guest is kept [default: saved/ in the data directory]
    #[arg(long, value_name = "DIR", env = "VMRUNNER_SAVE_DIR")]
    save_dir: Option<PathBuf>,
    /// What this host is called among those that share the data directory
    #[arg(long, value_name = "NAME", env = "VMRUNNER_NODE_NAME")]
    node_name: Option<String>,
    /// Start though this holder on another host has not let go; with any other, it does nothing
    #[arg(long, value_name = "ID", env = "VMRUNNER_HOLDER_IS_DEAD")]
    holder_is_dead: Option<String>,
    /// As root, start QEMU and swtpm as this user
    #[arg(long, value_name = "USER", env = "VMRUNNER_RUN_AS")]
    run_as: Option<String>,
}

impl PlaceArgs {
    /// For a command that starts no guest.
    pub fn settings(&self, spec: &VmSpec, config: &Path) -> Result<Settings, Failure> {
        let host = HostArgs {
            place: self.clone(),
            ..HostArgs::default()
        };
        host.settings(spec, Some(config))
    }
}

/// All that shapes the machine, besides the spec.
#[derive(Args, Default)]
#[command(next_help_heading = HEADING)]
pub struct HostArgs {
    #[command(flatten)]
    pub place: PlaceArgs,
    /// Where its control socket is [default: /run/vmrunner/NAME for root, else
    /// $XDG_RUNTIME_DIR/vmrunner/NAME]
    #[arg(long, value_name = "DIR", env = "VMRUNNER_RUNTIME_DIR")]
    pub runtime_dir: Option<PathBuf>,
    /// Use temporary directories, and discard the guest's writes; with --data-dir, start from a copy of it
    #[arg(long, env = "VMRUNNER_EPHEMERAL")]
    pub ephemeral: bool,
    /// Drop this saved state and boot; with any other, it does nothing
    #[arg(long, value_name = "ID", env = "VMRUNNER_DISCARD_SAVED")]
    discard_saved: Option<String>,
    /// Override what the spec says that SIGTERM means
    #[arg(
        long,
        value_name = "WAY",
        env = "VMRUNNER_ON_TERMINATION",
        ignore_case = true
    )]
    on_termination: Option<OnTermination>,
    /// Override the spec's accelerator
    #[arg(long, env = "VMRUNNER_ACCEL", ignore_case = true)]
    accel: Option<AcceleratorChoice>,
    /// The QEMU to run
    #[arg(
        long,
        value_name = "PATH",
        env = "VMRUNNER_QEMU",
        default_value = "qemu-system-x86_64"
    )]
    qemu: PathBuf,
    /// The swtpm to run
    #[arg(
        long,
        value_name = "PATH",
        env = "VMRUNNER_SWTPM",
        default_value = "swtpm"
    )]
    swtpm: PathBuf,
    /// The passt to run, for a `pod` network
    #[arg(
        long,
        value_name = "PATH",
        env = "VMRUNNER_PASST",
        default_value = "passt"
    )]
    passt: PathBuf,
    /// The virtiofsd to run, for shares [default: where distributions have it]
    #[arg(long, value_name = "PATH", env = "VMRUNNER_VIRTIOFSD")]
    virtiofsd: Option<PathBuf>,
    /// The pod whose claims spec.vm.devices names [default: this host's name]
    #[arg(long, value_name = "NAME", env = "VMRUNNER_POD_NAME")]
    pub pod_name: Option<String>,
    /// Look for UEFI firmware only in this folder
    #[arg(long, value_name = "DIR", env = "VMRUNNER_FIRMWARE_DIR")]
    firmware_dir: Option<PathBuf>,
    /// Run QEMU without its seccomp sandbox
    #[arg(long, env = "VMRUNNER_NO_SANDBOX")]
    no_sandbox: bool,
    /// Open QEMU's gdb stub on this port of 127.0.0.1
    #[arg(long, value_name = "PORT", env = "VMRUNNER_GDB", value_parser = clap::value_parser!(u16).range(1..))]
    gdb: Option<u16>,
    /// Appended to QEMU's arguments [env: VMRUNNER_QEMU_ARGS, split at blanks]
    #[arg(last = true, value_name = "QEMU_ARGS")]
    arguments: Vec<String>,
}

impl HostArgs {
    /// `config` is the file that `spec` was read from.
    pub fn settings(&self, spec: &VmSpec, config: Option<&Path>) -> Result<Settings, Failure> {
        self.settings_as(None, spec, config)
    }

    /// For a VM that may go by another name than its spec's.
    pub fn settings_as(
        &self,
        other_name: Option<&VmName>,
        spec: &VmSpec,
        config: Option<&Path>,
    ) -> Result<Settings, Failure> {
        let name = other_name.unwrap_or(&spec.name).as_str();
        let scratch = self.ephemeral.then(Scratch::new_path);
        let given = self
            .place
            .data_dir
            .as_ref()
            .or(spec.directories.data.as_ref());
        let data_dir = match (&scratch, given) {
            (Some(scratch), _) => scratch.join("data"),
            (None, Some(given)) => given.clone(),
            (None, None) => homes::data_root(spec.directories.data_in_home)?.join(name),
        };
        let runtime_dir = (self.runtime_dir.clone())
            .or_else(|| Some(scratch.as_ref()?.join("run")))
            .or_else(|| spec.directories.runtime.clone())
            .unwrap_or_else(|| runtime_dir::default_root().join(name));
        let mut arguments = self.arguments.clone();
        if let (true, Ok(variable)) = (arguments.is_empty(), std::env::var("VMRUNNER_QEMU_ARGS")) {
            arguments.extend(variable.split_whitespace().map(str::to_owned));
        }
        if self.ephemeral && extra_drives::need_snapshot([&spec.extra_args, &arguments]) {
            arguments.push("-snapshot".into());
        }
        let is_default = given.is_none() && !self.ephemeral;
        let copy_of = given.filter(|_| self.ephemeral);
        Ok(Settings {
            config: config.and_then(|it| std::path::absolute(it).ok()),
            name: other_name.cloned(),
            data_dir: absolute(&data_dir)?,
            save_dir: absolute(
                self.place
                    .save_dir
                    .as_ref()
                    .unwrap_or(&data_dir.join("saved")),
            )?,
            discarded_state: self.discard_saved.clone(),
            dead_holder: self.place.holder_is_dead.clone(),
            node_name: self.place.node_name.clone(),
            on_termination: self.on_termination,
            default_of: config.filter(|_| is_default).map(Path::to_owned),
            copy_of: copy_of.map(|path| absolute(path)).transpose()?,
            fork: None,
            runtime_dir: absolute(&runtime_dir)?,
            scratch,
            accelerator: self.accel.unwrap_or(spec.accelerator),
            qemu: self.qemu.clone(),
            swtpm: self.swtpm.clone(),
            passt: self.passt.clone(),
            virtiofsd: self.virtiofsd.clone(),
            own_ports: Vec::new(),
            claims: Default::default(),
            firmware_dir: self.firmware_dir.as_deref().map(absolute).transpose()?,
            account: self
                .place
                .run_as
                .as_deref()
                .map(Account::find)
                .transpose()?,
            extras: Extras {
                gdb_port: self.gdb,
                no_sandbox: self.no_sandbox,
                arguments,
            },
        })
    }
}

/// QEMU's arguments are text, so a path that is not would name another file.
fn absolute(path: &Path) -> Result<PathBuf, Failure> {
    match std::path::absolute(path) {
        Ok(absolute) if absolute.to_str().is_some() => Ok(absolute),
        _ => Err(Failure::bad_input(format!(
            "`{}` is not a path in UTF-8; rename it",
            path.display()
        ))),
    }
}

/// Seconds, or a number with `s`, `m` or `h`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86400.0;
    let units = [
        ("ms", 0.001),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("", 1.0),
    ];
    let seconds = units
        .iter()
        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor));
    let seconds = seconds.filter(|seconds| (0.0..=YEAR).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected seconds, such as 90, or 90s, 5m, 1h".into())
}
