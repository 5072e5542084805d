//! The host's PCI, mediated and USB devices in the guest.

use super::context::Context;
use super::device::{Device, HOST_DEVICES};
use super::facts::{Allocations, UsbNode};
use super::network;
use super::part::Part;
use super::record::DeviceId;
use super::root_ports::MOST_IO_WINDOWS;
use crate::spec::{HostDevice, HostDeviceKind, UsbId, Vfio, VmSpec};

pub struct Passed<'a> {
    /// A claim's does not depend on which device it has got, so the guest's address stays.
    id: DeviceId,
    pub device: &'a Vfio,
    pub field: &'a str,
}

pub fn vfio_devices<'a>(spec: &'a VmSpec, claims: &'a Allocations) -> Vec<Passed<'a>> {
    let mut all = Vec::new();
    for HostDevice { kind, field } in &spec.devices {
        let mut add = |id, device| all.push(Passed { id, device, field });
        match kind {
            HostDeviceKind::Vfio(device) => add(format!("host {device}"), device),
            HostDeviceKind::Claim(claim) => {
                for (rank, device) in (1..).zip(claims.get(claim).into_iter().flatten()) {
                    add(format!("host claim {claim} #{rank}"), device);
                }
            }
            HostDeviceKind::Usb(_) => {}
        }
    }
    all
}

pub fn usb_ids(spec: &VmSpec) -> Vec<UsbId> {
    spec.devices.iter().filter_map(HostDevice::usb).collect()
}

/// For each that is `wanted`, one that is `present`. One that the guest `had` stays where it is.
pub fn assign_usb(
    wanted: &[UsbId],
    had: &[Option<UsbNode>],
    present: &[UsbNode],
) -> Vec<Option<UsbNode>> {
    let is_free = |node: &&UsbNode| !had.iter().flatten().any(|it| it == *node);
    let mut free = Vec::from_iter(present.iter().filter(is_free));
    let assign = |(index, id): (usize, &UsbId)| {
        let kept = had.get(index).cloned().flatten();
        (kept.filter(|it| present.contains(it)))
            .or_else(|| free.extract_if(.., |it| it.id == *id).next().cloned())
    };
    wanted.iter().enumerate().map(assign).collect()
}

/// The runner finds the device, as QEMU would miss its return wherever no udev tells it.
pub fn usb_device(index: usize, node: &UsbNode) -> Device {
    let part = Part::device("usb-host")
        .set("id", format!("vmr-usb{index}"))
        .set("bus", "usb.0")
        .set("hostdevice", node.path.as_path());
    Device::new(format!("host usb #{index}"), HOST_DEVICES).guest([part])
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let nics = cx.spec.networks.iter().filter(|it| network::needs_io(it));
    // Those that get none lose at most a GPU's legacy registers.
    let io_windows = MOST_IO_WINDOWS.saturating_sub(nics.count());
    let vfio = |(index, passed): (usize, Passed)| {
        let part = Part::device("vfio-pci")
            .set("id", format!("vmr-host{index}"))
            .set("sysfsdev", passed.device.in_sysfs().as_path());
        let mut device = Device::new(passed.id, HOST_DEVICES);
        device.guest.needs_io = index < io_windows;
        device.on_bus(cx, part)
    };
    let passed = vfio_devices(cx.spec, &cx.host.claims).into_iter();
    let usb = cx.host.usb.iter().enumerate();
    let usb = usb.filter_map(|(index, node)| Some(usb_device(index, node.as_ref()?)));
    // An edit may concern a claim or a USB device that this run knows nothing of.
    let list = Device::new("host devices", HOST_DEVICES).wish("", &cx.spec.devices);
    passed
        .enumerate()
        .map(vfio)
        .chain(usb)
        .chain([list])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_twin_that_comes_back_takes_the_empty_place() {
        let id = UsbId::parse("046d:c52b").unwrap();
        let node = |inode| UsbNode {
            id,
            path: "/dev/bus/usb/001/002".into(),
            inode,
        };
        let other = UsbNode {
            id: UsbId::parse("046d:c52c").unwrap(),
            ..node(9)
        };
        let first = assign_usb(&[id, id], &[], &[other.clone(), node(1), node(2)]);
        assert_eq!(first, [Some(node(1)), Some(node(2))]);
        let gone = assign_usb(&[id, id], &first, &[other, node(2)]);
        assert_eq!(gone, [None, Some(node(2))]);
        let back = assign_usb(&[id, id], &gone, &[node(2), node(3)]);
        assert_eq!(back, [Some(node(3)), Some(node(2))]);
    }
}
