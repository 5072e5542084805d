//! The validated spec. Both wire formats become this, with every default filled in, every
//! path absolute and every side file (password, user data) already read.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::of_host::{ClaimSource, HostDevice, Share};
use super::quantity::Bytes;
use super::values::{Mac, Secret, Url, VmName, hide};
pub use crate::api::{Forward, Protocol};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VmSpec {
    pub name: VmName,
    pub machine_uuid: Option<Uuid>,
    pub host: Option<String>,
    pub accelerator: AcceleratorChoice,
    pub hyperv: bool,
    pub machine_type: Option<String>,
    pub hardware_revision: Option<u32>,
    /// `None` leaves it to the revision.
    pub iommu: Option<bool>,
    pub firmware: Firmware,
    pub use_tpm: bool,
    pub boot_menu: bool,
    pub kernel: Option<Kernel>,
    /// `None` is a machine without one.
    pub watchdog: Option<Watchdog>,
    /// In seconds.
    pub powerdown_timeout: u32,
    /// `powerdownTimeout` is written.
    #[serde(skip)]
    pub has_powerdown_timeout: bool,
    pub on_termination: OnTermination,
    pub cpus: Cpus,
    pub ram: Ram,
    pub rtc_base: String,
    pub rtc_clock: String,
    pub networks: Vec<Nic>,
    pub disks: Vec<Disk>,
    pub cdroms: Vec<Cdrom>,
    pub shares: Vec<Share>,
    pub devices: Vec<HostDevice>,
    pub display: Display,
    pub cloud_init: Option<CloudInit>,
    pub extra_args: Vec<String>,
    pub reset_counter: i64,
    /// `resetCounter` is written.
    #[serde(skip)]
    pub has_reset_counter: bool,
    pub guest_shutdown_stops: bool,
    /// Where to report. Always `None` for a manifest.
    pub cluster: Option<Cluster>,
    pub directories: Directories,
    /// From `logging.properties`; a flag or variable wins over it.
    pub log_level: Option<LogLevel>,
    /// `updateTemplate: false`: the Java runner would have used its saved template.
    pub keeps_saved_template: bool,
    pub pod: PodWishes,
}

impl VmSpec {
    /// A device may write anywhere in the guest's RAM at any time, so all of that stays in place.
    pub fn has_vfio(&self) -> bool {
        let is_vfio = |pair: &[String]| {
            pair[0].trim_start_matches('-') == "device" && pair[1].contains("vfio-pci")
        };
        self.devices.iter().any(|it| it.usb().is_none()) || self.extra_args.windows(2).any(is_vfio)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum AcceleratorChoice {
    Auto,
    Kvm,
    // Without `-accel`, which the runner config calls `none`, QEMU takes TCG.
    #[serde(alias = "none")]
    Tcg,
}

/// What SIGTERM means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnTermination {
    Powerdown,
    Save,
    Handover,
}

impl OnTermination {
    pub fn name(self) -> &'static str {
        match self {
            Self::Powerdown => "powerdown",
            Self::Save => "save",
            Self::Handover => "handover",
        }
    }
}

/// What the firmware starts in place of a boot loader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernel {
    pub path: PathBuf,
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
}

impl Kernel {
    /// Each with its path in a manifest.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let initrd = self.initrd.iter().map(|it| ("spec.vm.kernel.initrd", it));
        [("spec.vm.kernel.path", &self.path)]
            .into_iter()
            .chain(initrd)
    }
}

/// What happens when the guest stops feeding its watchdog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watchdog {
    Reset,
    Poweroff,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Firmware {
    Bios,
    Uefi,
    #[serde(rename = "uefi-4m")]
    Uefi4m,
    Secure,
    #[serde(rename = "secure-4m")]
    Secure4m,
}

impl Firmware {
    pub fn is_secure(self) -> bool {
        matches!(self, Self::Secure | Self::Secure4m)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bios => "bios",
            Self::Uefi => "uefi",
            Self::Uefi4m => "uefi-4m",
            Self::Secure => "secure",
            Self::Secure4m => "secure-4m",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cpus {
    /// QEMU's `-cpu` value, so it may carry properties (`host,+x`).
    pub model: String,
    /// From 1 to `maximum`.
    pub current: u32,
    pub maximum: u32,
    pub topology: Option<Topology>,
    /// `current` before `maximum` caps it.
    #[serde(skip)]
    pub asked: u32,
}

/// A 0 leaves that property out of `-smp`. At least one is above 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub sockets: u32,
    pub dies: u32,
    pub cores: u32,
    pub threads: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Ram {
    /// Above 0 and at most `maximum`. `None` leaves the balloon as it is.
    pub current: Option<Bytes>,
    /// A whole number of MiB.
    pub maximum: Bytes,
    /// What the guest boots with, at most `maximum`. `None` is all of it.
    pub minimum: Option<Bytes>,
    /// `currentRam` as it is written, before `maximum` caps it.
    #[serde(skip)]
    pub asked: Option<Bytes>,
    /// `maximum` before it is rounded up.
    #[serde(skip)]
    pub exact_maximum: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Nic {
    pub name: Option<String>,
    /// QEMU's `-device` value, so it may carry properties.
    pub device: String,
    pub mac: Option<Mac>,
    pub bootindex: Option<u32>,
    #[serde(flatten)]
    pub link: Link,
    /// Where the file names its bridge or user network, for messages.
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    Tap {
        bridge: String,
        mtu: Option<u32>,
    },
    User {
        net: Option<String>,
        forwards: Vec<Forward>,
        restrict: bool,
        #[serde(rename = "guestAddress")]
        guest_address: Option<Ipv4Addr>,
    },
    Pod {},
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SectorSize {
    #[default]
    Small = 512,
    Large = 4096,
}

impl SectorSize {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub fn bytes(self) -> u32 {
        self as u32
    }
}

impl Serialize for SectorSize {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(self.bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// Also its serial in the guest.
    pub name: Option<String>,
    pub path: PathBuf,
    /// The path as written, which identifies a disk without a name.
    #[serde(skip)]
    pub written_path: String,
    pub kind: DiskKind,
    pub format: DiskFormat,
    pub bus: Bus,
    pub read_only: bool,
    pub sector_size: SectorSize,
    pub bootindex: Option<u32>,
    /// Only with [`DiskKind::File`]; a multiple of 512.
    pub size: Option<Bytes>,
    /// Only with [`DiskKind::File`].
    pub source: Option<Source>,
    /// Where the file names its path, for messages.
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bus {
    #[default]
    Virtio,
    Scsi,
    Sata,
    Nvme,
}

impl Bus {
    pub fn is_virtio(&self) -> bool {
        *self == Self::Virtio
    }

    /// QEMU's NVMe keeps its first size, and Linux drops a SATA disk whose size has changed.
    pub fn grows_live(self) -> bool {
        matches!(self, Self::Virtio | Self::Scsi)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum DiskKind {
    /// A block device or a regular file that must exist.
    HostDevice,
    /// An image file, which `size` or `source` may make.
    File,
    /// A block device from this `volumeClaimTemplate`.
    Claim(serde_json::Value),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskFormat {
    Raw,
    Qcow2,
}

impl DiskFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Source {
    pub location: Location,
    /// 64 hex digits in lower case.
    pub sha256: Option<String>,
    /// 128 of them.
    pub sha512: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Location {
    Path(PathBuf),
    Url(Url),
}

impl Location {
    /// The path, or the whole URL with its secrets.
    pub fn expose(&self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::Url(url) => url.expose().to_owned(),
        }
    }

    pub fn from_exposed(text: &str) -> Self {
        Url::parse(text).map_or_else(|_| Self::Path(text.into()), Self::Url)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
        }
    }
}

/// CD n, in list order, is on `ide.n`. There are six at most.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cdrom {
    /// `None` is an empty drive.
    pub image: Option<Location>,
    pub bootindex: Option<u32>,
    #[serde(skip)]
    pub field: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Display {
    pub outputs: u32,
    pub logged_in_user: Option<User>,
    pub spice: Option<Spice>,
    pub vnc: Option<Vnc>,
    /// Its path in a manifest, which has two ways to write it.
    #[serde(skip)]
    pub field: String,
}

/// Whom the guest's vmop agent is to log in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum User {
    /// Safe to put on one line of the agent's protocol.
    Named(String),
    /// The name is not. The console is still meant for that user, and not for everyone.
    Unusable,
}

impl User {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            Self::Unusable => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spice {
    pub port: u16,
    /// `None` is all addresses.
    pub address: Option<IpAddr>,
    pub password: Option<Password>,
    /// The manifest's field that gives such a password: `ticket` or `passwordFile`.
    #[serde(skip)]
    pub password_field: &'static str,
    pub tls: Option<Tls>,
    pub streaming_video: Option<String>,
    pub usb_redirects: u32,
}

/// In PEM. One file may hold all three, so each counts as a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Tls {
    pub certificate: Secret,
    pub key: Secret,
    pub authority: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Vnc {
    pub port: u16,
    pub address: IpAddr,
    pub password: Option<Secret>,
}

impl Vnc {
    /// QEMU counts its displays from here.
    pub const FIRST_PORT: u16 = 5900;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Password {
    pub secret: Secret,
    /// As QMP's `expire_password` takes it: `now`, `never`, `+N` or epoch seconds.
    pub expiry: Option<String>,
}

/// The files of the seed disk, byte for byte. Any of them may hold secrets.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CloudInit {
    /// Has `local-hostname`. Without an `instance-id`, the plan adds the machine's UUID.
    #[serde(serialize_with = "hide")]
    pub meta_data: serde_json::Map<String, serde_json::Value>,
    pub user_data: Secret<Vec<u8>>,
    pub network_config: Option<Secret<Vec<u8>>>,
}

impl fmt::Debug for CloudInit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CloudInit").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cluster {
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Directories {
    pub data: Option<PathBuf>,
    pub runtime: Option<PathBuf>,
    /// The default data directory is under the home directory for root too, where the Java
    /// runner has it.
    pub data_in_home: bool,
}

/// What `vmrunner manifest` makes the pod from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodWishes {
    pub namespace: Option<String>,
    /// `None` where the spec names no image, or the Java runner's.
    pub image: Option<String>,
    pub pull_policy: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Option<serde_json::Value>,
    pub resources: Option<serde_json::Value>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub priority_class: Option<String>,
    pub pull_secrets: Vec<String>,
    /// By their names in the pod. The runner reads these too.
    pub resource_claims: BTreeMap<String, ClaimSource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
    pub toleration_seconds: Option<u32>,
}
