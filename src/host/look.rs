//! One look at the host for one spec. It changes nothing.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::findings::Findings;
use super::node::Node;
use crate::machine::DeviceId;
use crate::machine::carried::Carried;
use crate::qemu::arguments::Extras;
use crate::spec::{AcceleratorChoice, Claim, Loaded, OnTermination, Vfio, VmName, VmSpec};
use crate::sys::account::Account;

/// What the command line decides, with its defaults filled in and its paths absolute.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The spec's file.
    pub config: Option<PathBuf>,
    /// In place of the spec's.
    pub name: Option<VmName>,
    pub data_dir: PathBuf,
    /// The spec's file, if nothing but the VM's name has chosen `data_dir`.
    pub default_of: Option<PathBuf>,
    /// Under `--ephemeral`, the directory that was given. `data_dir` starts as a copy of it.
    pub copy_of: Option<PathBuf>,
    /// Under `--from`. `copy_of` is then the snapshot's identity.
    pub fork: Option<Arc<Fork>>,
    pub runtime_dir: PathBuf,
    /// Holds both directories under `--ephemeral`.
    pub scratch: Option<PathBuf>,
    pub accelerator: AcceleratorChoice,
    pub qemu: PathBuf,
    pub swtpm: PathBuf,
    pub passt: PathBuf,
    /// `None` searches for it.
    pub virtiofsd: Option<PathBuf>,
    /// Where the runner itself listens, or may.
    pub own_ports: Vec<u16>,
    /// What Kubernetes has allocated for each claim of the spec, or why that is not known.
    pub claims: BTreeMap<Claim, Result<Vec<Vfio>, String>>,
    pub firmware_dir: Option<PathBuf>,
    pub account: Option<Account>,
    pub extras: Extras,
    pub save_dir: PathBuf,
    /// The id of a saved state that is not to be resumed.
    pub discarded_state: Option<String>,
    /// The id of a holder on another host that need not be waited for.
    pub dead_holder: Option<String>,
    pub node_name: Option<String>,
    /// In place of the spec's.
    pub on_termination: Option<OnTermination>,
}

/// The snapshot that an ephemeral run is a copy of.
#[derive(Debug)]
pub struct Fork {
    pub machine: Carried,
    pub images: BTreeMap<DeviceId, PathBuf>,
    pub memory: Option<Memory>,
}

#[derive(Debug)]
pub struct Memory {
    /// QEMU's stream without the boot RAM.
    pub devices: PathBuf,
    /// That RAM, and its place in the stream.
    pub ram: Option<(PathBuf, u64)>,
    /// QEMU maps the RAM's file, rather than load it.
    pub is_shared: bool,
    /// Those after `--` that the guest has run with.
    pub arguments: Vec<String>,
}

impl Settings {
    pub fn forked_memory(&self) -> Option<&Memory> {
        self.fork.as_ref()?.memory.as_ref()
    }

    /// Whatever the spec's file says, a run keeps its `--name`, and a copy of a snapshot its disks.
    pub fn adapt(&self, mut loaded: Loaded) -> Loaded {
        if let Some(name) = &self.name {
            let own = std::mem::replace(&mut loaded.spec.name, name.clone());
            let seed = loaded.spec.cloud_init.as_mut();
            let host_name = seed.and_then(|it| it.meta_data.get_mut("local-hostname"));
            if let Some(host_name) = host_name.filter(|it| **it == own.as_str()) {
                *host_name = name.as_str().into();
            }
        }
        if let Some(fork) = &self.fork {
            loaded.spec = fork.machine.with_images(&loaded.spec, &fork.images);
        }
        loaded
    }

    pub fn node(&self) -> Node {
        Node::this(self.node_name.as_deref())
    }

    pub fn on_termination(&self, spec: &VmSpec) -> OnTermination {
        match self.scratch {
            Some(_) => OnTermination::Powerdown,
            None => self.on_termination.unwrap_or(spec.on_termination),
        }
    }

    /// Where the VM's identity is to be read: in the original until the copy is made.
    pub fn identity_dir(&self) -> &Path {
        let original = self.copy_of.as_deref().filter(|_| !self.data_dir.exists());
        original.unwrap_or(&self.data_dir)
    }
}

/// What keeps others off each device's disk or ports, until it is dropped.
pub type Leases = BTreeMap<DeviceId, Vec<OwnedFd>>;

pub struct Look<'a> {
    pub spec: &'a VmSpec,
    pub settings: &'a Settings,
    pub findings: Findings,
    pub leases: Leases,
    /// The guest's holder is using the disks.
    pub is_standby: bool,
}

impl<'a> Look<'a> {
    pub fn new(spec: &'a VmSpec, settings: &'a Settings) -> Self {
        Self {
            spec,
            settings,
            findings: Findings::default(),
            leases: Leases::new(),
            is_standby: false,
        }
    }

    pub fn is_ephemeral(&self) -> bool {
        self.settings.scratch.is_some()
    }

    pub(super) fn lease(&mut self, device: &str, held: Option<impl Into<OwnedFd>>) {
        self.leases
            .entry(device.to_owned())
            .or_default()
            .extend(held.map(Into::into));
    }
}
