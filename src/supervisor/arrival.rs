//! Makes the host ready for a NIC or disk that joins a running VM, with the checks of a start.
//! All of it blocks.

use std::os::fd::OwnedFd;

use super::survey::{check_disk, check_networks};
use crate::api::Failure;
use crate::host::tap::TapMaker;
use crate::host::{Look, Settings, Verdict};
use crate::lifecycle::Found;
use crate::machine::{Device, Entry};
use crate::spec::{Disk, DiskFormat, Link, Nic, VmSpec};
use crate::store::disk_list;
use crate::store::images::{self, Job};
use crate::store::scratch::DiskFolder;

/// What a device has taken of the host, or is about to.
#[derive(Default)]
pub(super) struct Taken {
    pub leases: Vec<OwnedFd>,
    /// Until QEMU has opened the overlay in it.
    pub folder: Option<DiskFolder>,
    pub tap_maker: Option<TapMaker>,
}

/// Changes nothing.
pub(super) fn check(
    device: &Device,
    spec: &VmSpec,
    settings: &Settings,
) -> Result<(Found, Taken), Failure> {
    match &device.entry {
        Some(Entry::Disk(disk)) => {
            let mut look = Look::new(spec, settings);
            let facts = check_disk(&mut look, disk);
            let (warnings, taken) = outcome(look)?;
            Ok((Found::Disk(facts, warnings), taken))
        }
        Some(Entry::Nic(nic)) => {
            let networks = vec![without_forwards(nic)];
            let alone = VmSpec {
                networks,
                ..spec.clone()
            };
            let mut look = Look::new(&alone, settings);
            let (tap_maker, facts) = check_networks(&mut look);
            let (warnings, taken) = outcome(look)?;
            let facts = facts.into_values().next().unwrap_or_default();
            Ok((
                Found::Network(facts, warnings),
                Taken { tap_maker, ..taken },
            ))
        }
        None => Ok((Found::Done, Taken::default())),
    }
}

pub(super) fn prepare(
    device: &Device,
    spec: &VmSpec,
    settings: &Settings,
    job: &Job,
) -> Result<(Found, Taken), Failure> {
    let (mut found, mut taken) = check(device, spec, settings)?;
    if let Some(disk) = device.disk() {
        disk_list::note_arrival(disk, settings);
    }
    match (device.disk(), &mut found) {
        (Some(disk), Found::Disk(facts, _)) if facts.overlay.is_some() => {
            let (folder, overlay) = make_overlay(disk, settings, job)?;
            facts.size = images::size_of(&overlay, DiskFormat::Qcow2);
            (facts.overlay, taken.folder) = (Some(overlay), Some(folder));
        }
        (Some(disk), _) if images::has_work(disk) => {
            drop(taken);
            disk_list::prepare(disk, job, settings)?;
            return check(device, spec, settings);
        }
        _ => {}
    }
    Ok((found, taken))
}

fn make_overlay(
    disk: &Disk,
    settings: &Settings,
    job: &Job,
) -> Result<(DiskFolder, std::path::PathBuf), Failure> {
    let folder = DiskFolder::create(&settings.scratch.clone().unwrap_or_default())?;
    let overlay = images::overlay(disk, &folder.path, job)?;
    job.account
        .map_or(Ok(()), |account| folder.give_to(account))?;
    Ok((folder, overlay))
}

/// They are opened one by one, once the NIC is there.
fn without_forwards(nic: &Nic) -> Nic {
    let mut nic = nic.clone();
    if let Link::User { forwards, .. } = &mut nic.link {
        forwards.clear();
    }
    nic
}

fn outcome(look: Look) -> Result<(Vec<String>, Taken), Failure> {
    look.findings.check()?;
    let taken = Taken {
        leases: look.leases.into_values().flatten().collect(),
        ..Taken::default()
    };
    Ok((
        look.findings.texts(Verdict::Warning).cloned().collect(),
        taken,
    ))
}
