//! The NICs and disks of the world's QEMU, and what the host holds for them. It panics at any
//! errand that would harm a real one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::api::Failure;
use crate::lifecycle::{Errand, Found};
use crate::machine::facts::{DiskFacts, NetworkFacts};
use crate::machine::record::Record;
use crate::machine::{Device, DeviceId, Machine};
use crate::spec::Forward;

pub struct Bus {
    pub errands: VecDeque<(Device, Errand)>,
    pub plugged: Vec<Device>,
    pub backends: BTreeSet<String>,
    pub held: BTreeSet<DeviceId>,
    pub asked_to_leave: Vec<DeviceId>,
    /// By the labels of the disks.
    pub mounted: BTreeSet<String>,
    pub sizes: BTreeMap<DeviceId, u64>,
    pub forwards: Vec<(DeviceId, Forward)>,
    /// As the data directory has it.
    pub record: Record,
}

fn backend(device: &Device) -> String {
    device.backend_name().unwrap().to_owned()
}

impl Bus {
    pub fn new(machine: &Machine) -> Self {
        let plugged = machine.devices.iter().filter(|it| it.entry.is_some());
        let plugged: Vec<_> = plugged.cloned().collect();
        let forwards =
            |it: &Device| Vec::from_iter(it.forwards().iter().map(|rule| (it.id.clone(), *rule)));
        let size = |it: &Device| Some((it.id.clone(), it.disk()?.size?.0));
        Self {
            sizes: plugged.iter().filter_map(size).collect(),
            errands: VecDeque::new(),
            backends: plugged.iter().map(backend).collect(),
            held: plugged.iter().map(|it| it.id.clone()).collect(),
            forwards: plugged.iter().flat_map(forwards).collect(),
            plugged,
            asked_to_leave: Vec::new(),
            mounted: BTreeSet::new(),
            record: machine.record.clone(),
        }
    }

    pub fn titles(&self) -> Vec<String> {
        self.plugged.iter().map(Device::title).collect()
    }

    fn has(&self, id: &DeviceId) -> bool {
        self.plugged.iter().any(|it| it.id == *id)
    }

    pub fn begin(&mut self, device: Device, errand: Errand) {
        assert!(self.errands.iter().all(|(other, _)| other.id != device.id));
        self.errands.push_back((device, errand));
    }

    pub fn let_go(&mut self, id: &DeviceId) {
        assert!(!self.has(id), "{id} is still in use");
        self.held.remove(id);
    }

    /// Returns its id in QEMU.
    pub fn eject(&mut self, id: &DeviceId) -> Option<String> {
        let device = self.plugged.extract_if(.., |it| it.id == *id).next()?;
        device.qemu_id().map(str::to_owned)
    }

    /// Only what QEMU does without an answer is done all the same.
    pub fn fail(&mut self, device: &Device, errand: &Errand, is_late: bool) -> Failure {
        match errand {
            Errand::Prepare(_) | Errand::OpenForward(_) => {}
            Errand::Plug if !is_late => assert!(self.backends.insert(backend(device))),
            _ if is_late => drop(self.serve(device, errand)),
            _ => {}
        }
        Failure::failed("no")
    }

    pub fn serve(&mut self, device: &Device, errand: &Errand) -> Result<Found, Failure> {
        let id = device.id.clone();
        match errand {
            Errand::Prepare(_) => {
                assert!(self.held.insert(id.clone()), "{id} is held twice");
                return Ok(match device.disk() {
                    Some(disk) => {
                        let size = disk.size.map_or(0, |it| it.0);
                        let known = self.sizes.entry(id).or_default();
                        *known = size.max(*known);
                        Found::Disk(
                            DiskFacts {
                                size: *known,
                                direct: true,
                                ..DiskFacts::default()
                            },
                            Vec::new(),
                        )
                    }
                    None => Found::Network(
                        NetworkFacts {
                            own_tap: true,
                            ..NetworkFacts::default()
                        },
                        Vec::new(),
                    ),
                });
            }
            Errand::Plug => {
                let record: serde_json::Value = self.record.to_json().parse().unwrap();
                assert_eq!(record["slots"][&id], device.guest.slot.unwrap());
                let is_apart =
                    |it: &Device| it.guest.slot != device.guest.slot && !it.clashes_with(device);
                assert!(self.plugged.iter().all(is_apart) && self.held.contains(&id));
                assert!(self.backends.insert(backend(device)));
                self.plugged.push(device.clone());
            }
            Errand::FindMount => {
                let is_mounted = self.mounted.contains(device.label.as_ref().unwrap());
                return Ok(Found::Mount(is_mounted.then(|| "/mnt".into())));
            }
            Errand::AskToLeave => self.asked_to_leave.push(id),
            Errand::Release if self.has(&id) => return Ok(Found::StillThere),
            Errand::Release => {
                self.backends.remove(&backend(device));
                self.forwards.retain(|(nic, _)| *nic != id);
                self.asked_to_leave.retain(|other| *other != id);
            }
            Errand::Grow(size, _) => {
                let known = self.sizes.entry(id).or_default();
                *known = size.map_or(0, |it| it.0).max(*known);
                return Ok(Found::Size(*known));
            }
            Errand::OpenForward(rule)
                if self
                    .forwards
                    .iter()
                    .any(|it| it.1.host_port == rule.host_port) =>
            {
                return Err(Failure::host("the port is taken"));
            }
            Errand::OpenForward(rule) => {
                self.forwards.push((id, *rule));
                return Ok(Found::Forward(*rule));
            }
            Errand::CloseForward(rule) => self.forwards.retain(|it| *it != (id.clone(), *rule)),
        }
        Ok(Found::Done)
    }
}
