//! Whether the host can pass PCI and mediated devices on. It rebinds nothing.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, eaccess};

use super::look::Look;
use crate::lifecycle::remedies::ONE_GROUP;
use crate::machine::facts::Allocations;
use crate::machine::passthrough::{Passed, vfio_devices};
use crate::spec::{Bytes, Vfio};
use crate::sys::account::as_qemu;
use crate::sys::files::{entries, open_device};
use crate::sys::limits::{self, CapabilitySet, Resource};

/// These do no DMA of their own, so the kernel lets them stay in a group that a guest has.
const HARMLESS_DRIVERS: [&str; 2] = ["pcieport", "pci-stub"];
/// Beside the RAM, for the devices' own memory and the firmware.
const LOCKED_BESIDES: u64 = 1 << 30;

pub fn check(look: &mut Look, has_iommu: bool) -> Allocations {
    let (spec, claims) = (look.spec, allocations(look));
    let devices = vfio_devices(spec, &claims);
    let mut groups = BTreeMap::new();
    for (index, Passed { device, field, .. }) in devices.iter().enumerate() {
        let mut fail = |why| (look.findings).fail("device", format!("{device} ({field}) {why}"));
        if let Some(first) = devices[..index].iter().find(|it| it.device == *device) {
            fail(format!("is also that of {}; name it once", first.field));
            continue;
        }
        let group = group_of(device).and_then(|group| {
            let account = look.settings.account.as_ref();
            let opened = as_qemu(account, || Ok(check_access(&group)));
            opened.map_err(|it| it.to_string())?.map(|()| group)
        });
        match group.map(|group| (groups.insert(group.clone(), device), group)) {
            Err(why) => fail(why),
            Ok((Some(other), _)) if has_iommu => fail(format!("is beside {other}: {ONE_GROUP}")),
            Ok((_, group)) => {
                let text = format!("{device}, in IOMMU group {group} ({field})");
                look.findings.fine("device", text);
            }
        }
    }
    if spec.has_vfio() {
        // Behind the guest's IOMMU, each has a mapping of its own, and each mapping counts.
        let mappings = if has_iommu { devices.len().max(1) } else { 1 };
        let ram = spec.ram.maximum.0.saturating_mul(mappings as u64);
        check_memlock(look, Bytes(ram.saturating_add(LOCKED_BESIDES)));
    }
    claims
}

fn allocations(look: &mut Look) -> Allocations {
    let (mut all, settings) = (Allocations::new(), look.settings);
    for device in &look.spec.devices {
        let Some(claim) = device.claim() else {
            continue;
        };
        let unknown = Err("this vmrunner was built without Kubernetes".to_owned());
        match settings.claims.get(claim).unwrap_or(&unknown) {
            Ok(devices) => drop(all.insert(claim.clone(), devices.clone())),
            Err(why) => {
                let text = format!("the claim `{claim}` ({}): {why}", device.field);
                look.findings.fail("claim", text);
            }
        }
    }
    all
}

fn link_name(path: &Path) -> Option<String> {
    Some(path.read_link().ok()?.file_name()?.to_str()?.to_owned())
}

fn group_of(device: &Vfio) -> Result<String, String> {
    let folder = device.in_sysfs();
    if !folder.exists() {
        return Err(match device {
            Vfio::Pci(_) => "is not on this host; `lspci -D` lists those that are".into(),
            Vfio::Mdev(_) => "is not on this host; make it with `mdevctl start`".into(),
        });
    }
    let group = link_name(&folder.join("iommu_group")).ok_or(
        "is in no IOMMU group; switch on VT-d or AMD-Vi in the firmware, and on Intel boot with \
         `intel_iommu=on`",
    )?;
    let Vfio::Pci(address) = device else {
        return Ok(group);
    };
    let driver = link_name(&folder.join("driver"));
    if !driver.as_ref().is_some_and(|it| it.contains("vfio")) {
        let driver = driver.map_or("no driver".into(), |it| format!("the driver `{it}`"));
        return Err(format!(
            "has {driver}; once the host can do without it, bind it to vfio-pci, as with \
             `driverctl set-override {address} vfio-pci`"
        ));
    }
    let in_the_way = |other: PathBuf| {
        let driver = link_name(&other.join("driver"))?;
        let name = other.file_name()?.display();
        let is_harmless = driver.contains("vfio") || HARMLESS_DRIVERS.contains(&driver.as_str());
        (!is_harmless).then(|| format!("{name} (`{driver}`)"))
    };
    let others = entries(&folder.join("iommu_group/devices")).filter_map(in_the_way);
    match Vec::from_iter(others).join(", ") {
        others if others.is_empty() => Ok(group),
        others => Err(format!(
            "shares IOMMU group {group} with what the host uses: {others}; bind those to vfio-pci \
             too, or move the card to another slot"
        )),
    }
}

fn check_access(group: &str) -> Result<(), String> {
    let node = format!("/dev/vfio/{group}");
    // The kernel lets only one process have a group open.
    let opened = open_device(&node).map(drop).map_err(|it| (&*node, it));
    let container = "/dev/vfio/vfio";
    let allowed = eaccess(container, AccessFlags::R_OK | AccessFlags::W_OK);
    let Err((node, error)) = opened.and(allowed.map_err(|it| (container, it.into()))) else {
        return Ok(());
    };
    let remedy = match error.kind() {
        io::ErrorKind::ResourceBusy => "another VM has a device of this IOMMU group; stop it first",
        io::ErrorKind::NotFound => "load the module vfio-pci, or give the container this device",
        _ => "let QEMU's user read and write it, as with a udev rule",
    };
    Err(format!("needs {node}: {error}; {remedy}"))
}

fn check_memlock(look: &mut Look, needed: Bytes) {
    let is_root = look.settings.account.is_none() && nix::unistd::geteuid().is_root();
    if is_root && limits::may(CapabilitySet::IPC_LOCK) {
        return;
    }
    let limit = Bytes(limits::raise(Resource::RLIMIT_MEMLOCK, needed.0));
    let text = format!(
        "QEMU may lock {limit} of memory, and with a PCI device of the host needs up to {needed}; \
         raise `ulimit -l` (LimitMEMLOCK), or run as root with CAP_IPC_LOCK"
    );
    // QEMU may well make do with less than the estimate, but never with less than the RAM.
    let least = look.spec.ram.minimum.unwrap_or(look.spec.ram.maximum);
    if limit <= least && !look.spec.devices.is_empty() {
        look.findings.fail("memory", text);
    } else if limit < needed {
        look.findings.warn("memory", text);
    }
}
