//! The machine as it travels with a saved or moving guest.
//!
//! It holds all that the guest can see, and nothing that a host works out for itself. The runner
//! that receives it lays it over its own spec, builds that machine, and then takes the spec for an
//! edit. It is written to files, so within a format keys are only added, and have defaults.
//! One that an older release would misread has a higher [`Carried::format`].

mod entries;
mod foreign;
mod hardware;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::entries::CarriedDisk;
use self::entries::{CarriedCdrom, CarriedNic};
use self::hardware::Hardware;
use super::board::Board;
use super::boot::Boot;
use super::device::Setting;
use super::facts::{Accelerator, HostFacts};
use super::firmware::VARIABLES_FILE;
use super::record::{DeviceId, Record};
use super::{Machine, cpus, disk, memory, network, recognition};
use crate::spec::{Bytes, Location, VmSpec};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Carried {
    pub uuid: Uuid,
    pub accelerator: Accelerator,
    /// With the machine type that runs.
    pub record: Record,
    pub particulars: Particulars,
    pub moment: Moment,
    pub disks: Vec<CarriedDisk>,
    nics: Vec<CarriedNic>,
    cdroms: Vec<CarriedCdrom>,
    hardware: Hardware,
    boot: Boot,
    io_windows: Vec<bool>,
    /// What the spec said last. A `resize` lasts until that changes.
    written_cpus: Option<u32>,
    written_ram: Option<(Option<Bytes>, bool)>,
    /// QEMU numbers user networks as they come, so each that has gone may have left a gap.
    pub user_networks_gone: u32,
}

/// What only QEMU knows of the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Particulars {
    pub cpu_vendor: String,
    pub cpu_features: BTreeSet<String>,
    /// How many of the lowest slots have a CPU.
    pub leading_cpus: u32,
    /// Each CPU behind a gap, as `-device` takes it.
    pub other_cpus: Vec<String>,
    /// The value of `vmgenid`, which must stay, as the guest is not copied.
    pub generation: Option<Uuid>,
    /// Those that it has open for writing.
    pub files: BTreeSet<PathBuf>,
}

/// What the runner was doing with the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moment {
    pub is_paused: bool,
    pub cpus: u32,
    pub ram: u64,
    pub reset_counter: i64,
    pub has_vmop_agent: bool,
    pub logged_in_user: Option<String>,
    /// A snapshot has frozen its file systems, and the agent has not confirmed their thaw.
    #[serde(default)]
    pub may_be_frozen: bool,
}

/// All that a [`Carried`] is made from.
pub struct Origin<'a> {
    /// The one that the machine was built from.
    pub spec: &'a VmSpec,
    pub machine: &'a Machine,
    pub host: &'a HostFacts,
    pub machine_type: &'a str,
    /// What is in each CD drive.
    pub discs: Vec<Option<Location>>,
    pub particulars: Particulars,
    pub moment: Moment,
}

impl Carried {
    pub const NEWEST_FORMAT: u32 = 2;

    /// Fails for a machine that could not be built from the result.
    pub fn new(origin: Origin) -> Result<Self, String> {
        let Origin { machine, host, .. } = origin;
        let mut record = machine.record.clone();
        record.machine_type = Some(origin.machine_type.to_owned());
        let settings = || machine.devices.iter().filter_map(|it| it.setting.as_ref());
        let cdroms = origin.spec.cdroms.iter().zip(&origin.discs);
        let devices = machine.devices.iter();
        let carried = Self {
            uuid: host.uuid.unwrap_or_default(),
            accelerator: host.accelerator,
            record,
            particulars: origin.particulars,
            moment: origin.moment,
            disks: Vec::from_iter(devices.clone().filter_map(CarriedDisk::of)),
            nics: Vec::from_iter(devices.filter_map(|it| CarriedNic::of(it, host))),
            cdroms: Vec::from_iter(cdroms.map(|(drive, disc)| CarriedCdrom::of(drive, disc))),
            hardware: Hardware::of(origin.spec),
            boot: machine.boot.clone(),
            io_windows: machine.board.io_windows.clone(),
            written_cpus: settings().find_map(|it| match it {
                Setting::Cpus(count) => Some(*count),
                _ => None,
            }),
            written_ram: settings().find_map(|it| match it {
                Setting::Ram { target, is_default } => Some((*target, *is_default)),
                _ => None,
            }),
            user_networks_gone: machine.user_networks_gone,
        };
        let spec = carried.spec(origin.spec, &BTreeMap::new(), |_| true);
        let again = carried.machine(&spec, host);
        let ids = |it: &Machine| {
            let travelling = it.devices.iter().filter(|it| !it.is_of_host());
            BTreeSet::from_iter(travelling.map(|it| it.id.clone()))
        };
        match ids(machine).symmetric_difference(&ids(&again)).next() {
            None => Ok(carried),
            Some(id) => Err(format!(
                "`{id}` has been replaced in the spec, but is still in the machine; wait until it \
                 has gone, or restart the VM"
            )),
        }
    }

    /// With those of the raw arguments.
    pub fn all_disks(&self) -> Vec<CarriedDisk> {
        let is_ours = |path: &&PathBuf| {
            let is_listed = self.disks.iter().any(|it| it.path == **path);
            is_listed || path.ends_with(VARIABLES_FILE) || path.starts_with("/proc/self/fd")
        };
        let raw = self.particulars.files.iter().filter(|it| !is_ours(it));
        let raw = raw.map(|path| CarriedDisk::of_raw_argument(path));
        self.disks.iter().cloned().chain(raw).collect()
    }

    /// Where `spec` has each of the disks, if it still has it.
    pub fn new_paths(&self, spec: &VmSpec) -> BTreeMap<DeviceId, PathBuf> {
        let former = recognition::recognise(spec, Some(self.uuid), &self.record).former;
        let path = |it| Some((former.get(&disk::id(it))?.clone(), it.path.clone()));
        spec.disks.iter().filter_map(path).collect()
    }

    /// This hardware, with what `own` says of the host and of all else. A disk is at its old place
    /// unless it is among `paths`. A disc that does not `exist` any more is taken out, and a kernel
    /// gives way to that of `own`.
    pub fn spec(
        &self,
        own: &VmSpec,
        paths: &BTreeMap<DeviceId, PathBuf>,
        exists: impl Fn(&Location) -> bool,
    ) -> VmSpec {
        let former = recognition::recognise(own, Some(self.uuid), &self.record).former;
        let is = |new: &DeviceId, old: &DeviceId| former.get(new) == Some(old);
        let own_nics = network::identified(&own.networks);
        let nic = |it: &CarriedNic| {
            let own = own_nics.iter().find(|(id, _)| is(id, &it.id));
            it.entry(own.map(|(_, nic)| *nic))
        };
        let disk = |it: &CarriedDisk| {
            let own = own.disks.iter().find(|own| is(&disk::id(own), &it.id));
            it.entry(paths.get(&it.id).unwrap_or(&it.path), own)
        };
        let mut spec = VmSpec {
            networks: self.nics.iter().map(nic).collect(),
            disks: self.disks.iter().map(disk).collect(),
            cdroms: self.cdroms.iter().map(|it| it.entry(&exists)).collect(),
            shares: Vec::new(),
            devices: Vec::new(),
            reset_counter: self.moment.reset_counter,
            has_reset_counter: true,
            ..own.clone()
        };
        self.hardware.put_into(&mut spec);
        let is_gone = |(_, path): (_, &PathBuf)| !exists(&Location::Path(path.clone()));
        if let (Some(kernel), Some(own)) = (&mut spec.kernel, &own.kernel)
            && kernel.files().any(is_gone)
        {
            kernel.clone_from(own);
        }
        spec.cpus.current = self.particulars.leading_cpus;
        spec.ram.current = Some(Bytes(self.moment.ram).min(spec.ram.maximum));
        spec
    }

    /// For each NIC and disk of a [`Self::spec`], the id that it has in the machine.
    pub fn own_ids(&self, spec: &VmSpec) -> BTreeMap<DeviceId, DeviceId> {
        let nics = network::identified(&spec.networks).into_iter();
        let nics = nics.zip(&self.nics).map(|((id, _), it)| (id, &it.id));
        let disks = spec.disks.iter().zip(&self.disks);
        let all = nics.chain(disks.map(|(disk, it)| (disk::id(disk), &it.id)));
        all.map(|(id, own)| (id, own.clone())).collect()
    }

    /// Puts back those facts that the guest has been told. Fails if this host cannot live up to one.
    pub fn correct(&self, host: &mut HostFacts) -> Result<(), String> {
        host.uuid = Some(self.uuid);
        let mut nics = self.nics.iter();
        nics.try_for_each(|nic| nic.correct(host.networks.entry(nic.id.clone()).or_default()))
    }

    /// `spec` is from [`Self::spec`], and `host` has the machine's own ids.
    pub fn machine(&self, spec: &VmSpec, host: &HostFacts) -> Machine {
        let record = self.record.clone();
        let mut board = Board::new(spec, &record);
        board.io_windows.clone_from(&self.io_windows);
        let mut devices = super::devices(spec, &board, host, &record, &self.own_ids(spec));
        self.boot.tell(&mut devices);
        let mut machine = Machine {
            board,
            devices,
            record,
            boot: self.boot.clone(),
            user_networks_gone: 0,
        };
        if let Some(count) = self.written_cpus {
            machine.set(&cpus::CPUS.into(), &Setting::Cpus(count));
        }
        if let Some((target, is_default)) = self.written_ram {
            let ram = Setting::Ram { target, is_default };
            machine.set(&memory::BALLOON.into(), &ram);
        }
        machine
    }

    /// Of the file that holds it. Releases that know only format 1 would build another machine.
    pub fn format(&self) -> u32 {
        let has_later_keys = self.hardware.kernel.is_some()
            || self.hardware.watchdog.is_some()
            || self.disks.iter().any(|it| !it.bus.is_virtio())
            || self.nics.iter().any(|it| it.bootindex.is_some());
        if has_later_keys {
            Self::NEWEST_FORMAT
        } else {
            1
        }
    }

    pub fn machine_type(&self) -> &str {
        self.record.machine_type.as_deref().unwrap_or_default()
    }

    pub fn maximum_ram(&self) -> Bytes {
        self.hardware.maximum_ram
    }
}
