//! The validated spec. Both wire formats become this, with every default filled in, every
//! path absolute and every side file (password, user data) already read.

mod board;
mod cloud_init;
mod display;
mod network;
mod pod;
mod running;
mod storage;

use serde::Serialize;
use uuid::Uuid;

use super::of_host::{HostDevice, Share};
use super::values::VmName;
pub use board::*;
pub use cloud_init::*;
pub use display::*;
pub use network::*;
pub use pod::*;
pub use running::*;
pub use storage::*;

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
