//! A carried machine from a snapshot, which someone else may have written. All that leads out of
//! the snapshot's folder comes from the user's own spec.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use super::entries::{CarriedLink, CarriedNic};
use super::hardware::is_word;
use super::{Carried, CarriedDisk};
use crate::machine::record::{DeviceId, Record};
use crate::machine::slots::MOST_PORTS;
use crate::machine::{disk, network, recognition, rename_keys};
use crate::spec::{Disk, DiskFormat, DiskKind, Forward, Link, Nic, VmSpec, limits};
use crate::text::printable;

/// Each costs a command at the start.
const MOST_GAPS: u32 = 10_000;

fn shown(text: &str) -> String {
    printable(text.as_bytes())
}

impl CarriedDisk {
    pub fn title(&self) -> String {
        format!(
            "disk `{}`",
            shown(self.name.as_ref().unwrap_or(&self.written_path))
        )
    }
}

impl Carried {
    /// Fails for one that no runner can have written.
    pub fn vetted(mut self) -> Result<Self, String> {
        self.record.set_saved(None);
        Record::parse(self.record.to_json().as_bytes()).map_err(|it| it.to_string())?;
        let is_cpu = |text: &String| {
            let (driver, properties) = text.split_once(',').unwrap_or_default();
            driver.ends_with("-x86_64-cpu")
                && is_word(driver, "")
                && is_word(properties, ",=")
                && !properties.contains("driver")
        };
        let cpus = [self.moment.cpus, self.particulars.leading_cpus];
        let is_plausible = self.hardware.is_plausible()
            && is_word(self.machine_type(), "")
            && self.particulars.other_cpus.iter().all(is_cpu)
            && cpus.iter().all(|it| i64::from(*it) <= limits::CPUS)
            && self.disks.len() + self.nics.len() <= limits::PCI_SLOTS
            && self.cdroms.len() <= limits::CDROMS
            && self.io_windows.len() <= MOST_PORTS.into()
            && self.user_networks_gone <= MOST_GAPS;
        if !is_plausible {
            return Err("it describes a machine that no spec can ask for".into());
        }
        self.particulars.files.clear();
        // The guest is told that it has gone back in time, and so takes fresh randomness.
        self.particulars.generation = None;
        for (index, disk) in self.disks.iter_mut().enumerate() {
            (disk.field, disk.is_raw_argument) = (format!("the snapshot's disk {index}"), false);
        }
        for (index, nic) in self.nics.iter_mut().enumerate() {
            nic.field = format!("the snapshot's NIC {index}");
        }
        Ok(self)
    }

    pub fn writable_disks(&self) -> impl Iterator<Item = &CarriedDisk> {
        self.disks.iter().filter(|it| !it.read_only)
    }

    pub fn own_disk<'a>(&self, id: &DeviceId, own: &'a VmSpec) -> Option<&'a Disk> {
        let former = recognition::recognise(own, Some(self.uuid), &self.record).former;
        own.disks
            .iter()
            .find(|it| former.get(&disk::id(it)) == Some(id))
    }

    /// For each writable disk that has one, the writable disk of `own` that stands for it. Disks
    /// without names are paired in order, if all have other paths and none is left over.
    pub fn places<'a>(&self, own: &'a VmSpec) -> BTreeMap<DeviceId, &'a Disk> {
        let known = |it: &CarriedDisk| Some((it.id.clone(), self.own_disk(&it.id, own)?));
        let mut places = BTreeMap::from_iter(self.writable_disks().filter_map(known));
        let is_open = |it: &&CarriedDisk| it.name.is_none() && !places.contains_key(&it.id);
        let open = Vec::from_iter(self.writable_disks().filter(is_open));
        let is_free = |it: &&Disk| {
            it.name.is_none() && !it.read_only && !places.values().any(|taken| taken == it)
        };
        let free = Vec::from_iter(own.disks.iter().filter(is_free));
        // Beside one that is recognised, another path is another disk.
        let is_all_new = places.values().all(|it| it.name.is_some());
        if is_all_new && open.len() == free.len() {
            places.extend(open.into_iter().map(|it| it.id.clone()).zip(free));
        }
        places.retain(|_, disk| !disk.read_only);
        places
    }

    /// `own`, with these images as its writable disks.
    pub fn with_images(&self, own: &VmSpec, images: &BTreeMap<DeviceId, PathBuf>) -> VmSpec {
        let (places, mut spec) = (self.places(own), own.clone());
        for (disk, image) in self
            .writable_disks()
            .filter_map(|it| Some((it, images.get(&it.id)?)))
        {
            let place = places.get(&disk.id).copied();
            let entry = Disk {
                path: image.clone(),
                format: DiskFormat::Qcow2,
                kind: DiskKind::File,
                source: None,
                ..disk.entry(image, None)
            };
            match (spec.disks.iter_mut()).find(|it| Some(&**it) == place) {
                Some(own) => {
                    let (size, field) = (own.size, own.field.clone());
                    *own = Disk {
                        size,
                        field,
                        ..entry
                    };
                }
                None => spec.disks.push(entry),
            }
        }
        spec
    }

    /// The spec of a copy for which the user has none, made from a `bare` one. It has no disks yet.
    /// Also returns what it goes without.
    pub fn own_spec(&self, bare: &VmSpec) -> (VmSpec, Vec<String>) {
        let mut spec = self.spec(bare, &BTreeMap::new(), |_| false);
        let read_only = self.disks.iter().filter(|it| it.read_only);
        let mut left_out =
            Vec::from_iter(read_only.map(|it| format!("the read-only {}", it.title())));
        if self.cdroms.iter().any(|it| it.image.is_some()) {
            left_out.push("the discs in its CD drives".into());
        }
        if !std::mem::take(&mut spec.extra_args).is_empty() {
            left_out.push("its `extraArgs`".into());
        }
        if spec.kernel.take().is_some() {
            left_out.push("its `kernel`".into());
        }
        spec.networks.clear();
        for nic in &self.nics {
            match nic.harmless() {
                Some(entry) => spec.networks.push(entry),
                None => left_out.push(nic.title()),
            }
        }
        spec.disks.clear();
        spec.cpus.current = self.moment.cpus.clamp(1, spec.cpus.maximum);
        spec.cpus.asked = spec.cpus.current;
        spec.ram.current = spec.ram.current.filter(|it| it.0 > 0);
        spec.ram.asked = spec.ram.current;
        (spec, left_out)
    }

    /// For a guest that is to go on. Fails with what `own` lacks for that.
    pub fn confined(&self, own: &VmSpec) -> Result<Self, String> {
        let mut machine = self.clone();
        machine.hardware.extra_args.clone_from(&own.extra_args);
        if let Some(kernel) = &mut machine.hardware.kernel {
            kernel.clone_from(own.kernel.as_ref().ok_or("a `kernel`")?);
        }
        let (places, mut new_ids) = (self.places(own), BTreeMap::new());
        for disk in &mut machine.disks {
            let known = self
                .own_disk(&disk.id, own)
                .filter(|it| it.read_only == disk.read_only);
            let place = known.or(places.get(&disk.id).copied());
            let kind = if disk.read_only { "read-only " } else { "" };
            let place = place.ok_or_else(|| format!("the {kind}{}", disk.title()))?;
            (disk.path, disk.format) = (place.path.clone(), place.format);
            disk.field.clone_from(&place.field);
            if known.is_none() {
                new_ids.insert(
                    std::mem::replace(&mut disk.id, disk::id(place)),
                    disk::id(place),
                );
                disk.written_path.clone_from(&place.written_path);
            }
        }
        rename_keys(&mut machine.record.slots, &new_ids);
        rename_keys(&mut machine.record.numbers, &new_ids);
        machine.boot.rename(&new_ids);
        for (index, drive) in machine.cdroms.iter_mut().enumerate() {
            let disc = own.cdroms.get(index).and_then(|it| it.image.as_ref());
            drive.image = drive.image.as_ref().and(disc).map(|it| it.expose());
        }
        let former = recognition::recognise(own, Some(self.uuid), &self.record).former;
        let own_nics = network::identified(&own.networks);
        for nic in &mut machine.nics {
            let own = own_nics
                .iter()
                .find(|(id, _)| former.get(id) == Some(&nic.id));
            if !nic.confine(own.map(|(_, nic)| *nic)) {
                return Err(nic.title());
            }
        }
        Ok(machine)
    }

    /// The field of `own` that would give a new VM this one's UUID or one of its MACs.
    pub fn shared_identity(&self, own: &VmSpec) -> Option<String> {
        let is_taken = |nic: &&Nic| {
            (nic.mac).is_some_and(|mac| self.nics.iter().any(|it| it.mac == Some(mac.0)))
        };
        let nic = own.networks.iter().find(is_taken);
        let uuid = (own.machine_uuid == Some(self.uuid)).then(|| "`machineUuid`".to_owned());
        uuid.or(nic.map(|it| format!("the `mac` of {}", it.field)))
    }
}

impl CarriedNic {
    fn title(&self) -> String {
        let device = shown(&self.device);
        match &self.link {
            CarriedLink::Tap { bridge, .. } => {
                format!("the NIC `{device}` on bridge `{}`", shown(bridge))
            }
            CarriedLink::User { .. } => format!("the NIC `{device}`"),
            CarriedLink::Pod => format!("the NIC `{device}` with the pod's address"),
        }
    }

    /// A device's properties can name files. The forwards get free ports on loopback.
    fn harmless(&self) -> Option<Nic> {
        let CarriedLink::User {
            forwards: theirs, ..
        } = &self.link
        else {
            return None;
        };
        let mut entry = Some(self.entry(None)).filter(|_| is_word(&self.device, ""))?;
        if let Link::User { forwards, .. } = &mut entry.link {
            forwards.extend(theirs.iter().take(limits::FORWARDS).map(|it| Forward {
                host_port: 0,
                address: Ipv4Addr::LOCALHOST,
                guest_address: None,
                ..*it
            }));
        }
        Some(entry)
    }

    /// Returns whether its `own` entry allows all that it reaches.
    fn confine(&mut self, own: Option<&Nic>) -> bool {
        match (&mut self.link, own.map(|it| &it.link)) {
            (CarriedLink::Tap { bridge, .. }, Some(Link::Tap { bridge: own, .. })) => {
                bridge.clone_from(own)
            }
            (CarriedLink::User { restrict, .. }, Some(Link::User { restrict: own, .. })) => {
                *restrict = *own
            }
            (CarriedLink::Pod, Some(Link::Pod {})) => {}
            _ => return false,
        }
        is_word(&self.device, "") || own.is_some_and(|it| it.device == self.device)
    }
}
